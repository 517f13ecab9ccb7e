"""The compiled half of the stand-in, and its counters."""

import ctypes
import functools
from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.standin import build


@functools.cache
def loaded():
    library = ctypes.CDLL(str(build.built() / build.LIBRARY))
    library.standin_live_bytes.restype = library.standin_peak_bytes.restype = ctypes.c_int64
    library.standin_counts.restype = ctypes.c_char_p
    library.standin_count.argtypes = ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64
    return library


def count(kind, name, amount=1):
    loaded().standin_count(kind.encode(), name.encode(), amount)


@contextmanager
def counted():
    """What this process asks of its GPU inside the block, as `counts[kind][name]`, filled in at its end.

    The kinds are launch, sync (the host waits), transfer (it does not), attention (calls, by back end),
    nccl and gloo (calls), and sent (bytes that leave this rank over NCCL, with ring algorithms).
    """
    counts, before = defaultdict(Counter), _totals()
    yield counts
    for (kind, name), amount in (_totals() - before).items():
        counts[kind][name] = amount


def _totals():
    rows = (line.split("\t") for line in loaded().standin_counts().decode().splitlines())
    return Counter({(kind, name): int(amount) for kind, name, amount in rows})
