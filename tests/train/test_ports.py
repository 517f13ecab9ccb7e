import socket

import pytest
import torch.distributed as dist

from megadeep.runtime.ports import reserved_port


def test_a_reserved_port_goes_to_rank_0_and_to_no_one_else():
    with reserved_port() as port:
        with socket.socket() as other, pytest.raises(OSError, match="in use"):
            other.bind(("127.0.0.1", port))
        for _ in range(50_000):  # Unreserved, one port of the 14,000 that it draws from comes up 3 times.
            with socket.socket() as other:
                other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                other.bind(("127.0.0.1", 0))
                assert other.getsockname()[1] != port
        server = dist.TCPStore("127.0.0.1", port, None, True, wait_for_workers=False)
        server.set("key", "value")
        assert dist.TCPStore("127.0.0.1", port).get("key") == b"value"
