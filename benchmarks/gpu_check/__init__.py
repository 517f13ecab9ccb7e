"""Accepts a GPU host. It starts on Python's standard library alone, as its first part installs the rest."""
