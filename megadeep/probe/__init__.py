"""A few steps at a config's real depth, in one process."""
