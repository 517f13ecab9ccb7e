"""The compiled half of the stand-in, and its counters."""

import ctypes
import functools
from collections import Counter, defaultdict
from contextlib import contextmanager

from tests.standin import build

Launch = ctypes.CFUNCTYPE(ctypes.c_int)  # says whether it failed
_NUMBER, _TEXT, _ADDRESS = ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p
_SIGNATURES = {
    **dict.fromkeys(("live_bytes", "peak_bytes", "reserved_bytes", "peak_reserved_bytes"), (_NUMBER,)),
    "counts": (_TEXT,),
    "count": (None, _TEXT, _TEXT, _NUMBER),
    "stream": (_NUMBER,),
    "set_stream": (None, _NUMBER),
    "is_capturing": (ctypes.c_int, _NUMBER),
    "new_event": (_ADDRESS,),
    "delete_event": (None, _ADDRESS),
    "record": (None, _ADDRESS, _NUMBER),
    "wait": (_TEXT, _ADDRESS, _NUMBER),
    "query": (_TEXT, _ADDRESS),
    "synchronise": (_TEXT, _TEXT, _ADDRESS),
    "use": (_TEXT, _TEXT, _ADDRESS, ctypes.c_int, _NUMBER),
    "record_stream": (None, _ADDRESS, _NUMBER),
    "resize": (_TEXT, _ADDRESS, _NUMBER),
    "pin": (_TEXT, _ADDRESS, _NUMBER),
    "unpin": (_TEXT, _ADDRESS),
    "new_graph": (_ADDRESS,),
    "delete_graph": (None, _ADDRESS),
    "graph_size": (_NUMBER, _ADDRESS),
    "touch": (None, _ADDRESS),
    "add_launch": (None, _TEXT, _NUMBER, Launch),
    "begin_capture": (_TEXT, _ADDRESS, _NUMBER, ctypes.c_int),
    "end_capture": (_TEXT, _ADDRESS),
    "replay": (_TEXT, _ADDRESS),
}


@functools.cache
def loaded():
    library = ctypes.CDLL(str(build.built() / build.LIBRARY))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"standin_{name}")
        function.restype, function.argtypes = result, arguments
    return library


def checked(error):
    """Raises the message that a C function has returned, if any."""
    if error:
        raise RuntimeError(error.decode())


def count(kind, name, amount=1):
    loaded().standin_count(kind.encode(), name.encode(), amount)


@contextmanager
def counted():
    """What this process asks of its GPU inside the block, as `counts[kind][name]`, filled in at its end.

    The kinds are launch, sync (the host waits), transfer (it does not), attention (calls, by back end),
    nccl and gloo (calls), connect (first uses of a peer, or of a kind and size of collective, in an NCCL
    group), max_ctas (sends and receives, by their group's cap), and sent (bytes that leave this rank over
    NCCL, with ring algorithms). A graph's replay is one launch, and its kernels are of the kind replayed.
    """
    counts, before = defaultdict(Counter), _totals()
    yield counts
    for (kind, name), amount in (_totals() - before).items():
        counts[kind][name] = amount


def _totals():
    rows = (line.split("\t") for line in loaded().standin_counts().decode().splitlines())
    return Counter({(kind, name): int(amount) for kind, name, amount in rows})
