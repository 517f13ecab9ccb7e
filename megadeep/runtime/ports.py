"""A port at which ranks on this machine can meet."""

import socket
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def reserved_port() -> Iterator[int]:
    """A free port that the kernel gives to no other socket, while rank 0 takes seconds to start.

    This socket never listens, so torch's store, which also sets SO_REUSEADDR, can.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]
