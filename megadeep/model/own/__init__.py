"""A user's classes in the model: how they are built, tried, traced and run."""
