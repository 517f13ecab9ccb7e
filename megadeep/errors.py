"""Failures that are reported as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class ReportedError(Exception):
    exit_status = 1
    known_to_all_ranks = False  # Then one rank speaks for all.


class UserError(ReportedError):
    """Raised for a mistake in the user's input. The message names the key, or the file and line."""

    exit_status = 2


class RunError(ReportedError):
    """Raised when a run fails for a cause outside the program, such as a full disk."""


class MirrorUnavailable(RunError):
    """The mirror's store is slow or down. Nothing is lost, and the same command is worth another try."""

    exit_status = 75  # EX_TEMPFAIL, on which launch/slurm.sh requeues


@contextmanager
def blaming(key: str) -> Iterator[None]:
    """Starts the message of a mistake inside it with the setting that it lies in."""
    try:
        yield
    except UserError as error:
        error.args = (f"{key}: {error}",)
        raise
