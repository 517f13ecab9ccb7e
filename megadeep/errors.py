"""Failures that are reported as one message, without a traceback."""


class UserError(Exception):
    """A mistake in the user's input. The message names the key, or the file and line. Exit status 2."""


class RunError(Exception):
    """A run failed for a cause outside the program, such as a full disk. Exit status 1."""
