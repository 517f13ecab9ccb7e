"""Ports for the jobs that benchmarks and tests start."""

from collections import deque
from contextlib import ExitStack

from megadeep.runtime.ports import reserved_port

_MOST_HELD = 32
_held: deque[ExitStack] = deque()


def free_port() -> int:
    """It stays reserved until long after the job that asked for it."""
    if len(_held) == _MOST_HELD:
        _held.popleft().close()
    _held.append(reservation := ExitStack())
    return reservation.enter_context(reserved_port())
