"""Argument parsing and printing. Each command imports what it needs only when it runs."""
