"""Finds a free port for the rendezvous of the ranks on this machine."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yields a free port, and keeps other programs from getting it while rank 0 starts.

    The socket that holds the port never listens, so torch's store, which also sets SO_REUSEADDR, can bind it.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]
