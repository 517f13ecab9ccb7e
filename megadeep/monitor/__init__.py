"""Observers of a run. They work on plain numbers, so they decide alike on every layout."""
