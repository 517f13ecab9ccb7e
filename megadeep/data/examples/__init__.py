"""Turns fine-tuning records into tokens, and finds which of those count in the loss."""
