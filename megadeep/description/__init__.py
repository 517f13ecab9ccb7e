"""What each part of the model holds and costs, without torch. Everything else reads it from here."""
