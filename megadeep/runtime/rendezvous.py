"""Sets up the key-value store through which a job's ranks find each other."""

import functools
import os
import time
import uuid
from datetime import timedelta

import torch.distributed as dist

from megadeep.runtime.launch import Launch

_POLL_SECONDS = 0.02
_MOST_NAMED = 16


def fresh_store(launch: Launch, patience: float) -> dist.Store:
    """Connects to the job's store, under a prefix that is new at each start.

    torchrun keeps one store across its restarts, so the store may still hold dead ranks' addresses.
    """
    store = _connect(launch, patience)
    store.set_timeout(timedelta(seconds=patience))
    token = uuid.uuid4().hex
    if launch.rank == 0:
        _welcome_all(store, token, launch.size, time.monotonic() + patience)
        return dist.PrefixStore(token, store)
    store.set(f"megadeep/hello/{launch.rank}", token)
    prefix = store.get(f"megadeep/welcome/{token}").decode()
    store.set(f"{prefix}/here/{launch.rank}", "")
    return dist.PrefixStore(prefix, store)


@functools.cache
def _server(address: str, port: int) -> dist.TCPStore:
    """Starts the store's server, once for the life of the process.

    If a script trains twice, another rank may connect before rank 0 has begun the second run.
    """
    return dist.TCPStore(address, port, None, True, wait_for_workers=False)


def _connect(launch: Launch, patience: float) -> dist.TCPStore:
    address = str(launch.address)
    if launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return _server(address, launch.port)
    return dist.TCPStore(
        address, launch.port, None, False, timedelta(seconds=patience), wait_for_workers=False
    )


def _welcome_all(store: dist.Store, prefix: str, size: int, deadline: float) -> None:
    missing = list(range(1, size))
    while missing := [rank for rank in missing if not store.check([f"{prefix}/here/{rank}"])]:
        if time.monotonic() > deadline:
            more = ", …" if len(missing) > _MOST_NAMED else ""
            raise TimeoutError(f"rank(s) {', '.join(map(str, missing[:_MOST_NAMED]))}{more} never came")
        for rank in missing:
            if store.check([hello := f"megadeep/hello/{rank}"]):
                store.set(f"megadeep/welcome/{store.get(hello).decode()}", prefix)
        time.sleep(_POLL_SECONDS)
