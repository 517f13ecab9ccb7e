"""What all ranks must have in common. A mismatch names the host."""

import json
import time
import uuid
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from megadeep.checkpoint.files import checksum, named_failure
from megadeep.config.layout import Layout
from megadeep.config.whole import Config
from megadeep.data import Data
from megadeep.errors import RunError, UserError
from megadeep.version import __version__
from megadeep.world import World

_SHARED_DISK_PATIENCE_SECONDS = 10


def versions() -> dict[str, Any]:
    others = {f"the version of {name}": metadata.version(name) for name in ("torch", "deepspeed")}
    return {"the version of megadeep": __version__} | others


def settings(config: Config) -> dict[str, Any]:
    keys = {f"{name}.{key}": value for name, own in config.sections().items() for key, value in own.items()}
    return keys | config.model_dump(mode="json", include={"phases"})


def contents(data: Data) -> dict[str, Any]:
    described = {
        f"the content of data.{part}": checksum(json.dumps(sources, sort_keys=True).encode())
        for part, sources in data.identity.items()
    }
    return {"the content of data.tokenizer": data.tokenizer.fingerprint} | described


def check_same(facts: dict[str, Any], world: World, hosts: Sequence[str]) -> None:
    def compare(everyone: list[dict[str, Any]]) -> None:
        for rank, theirs in enumerate(everyone):
            for name in (name for name in facts if theirs.get(name) != facts[name]):
                raise UserError(
                    f"the ranks disagree on {name}: rank {rank} on {hosts[rank]} has "
                    f"{json.dumps(theirs.get(name))}, but rank 0 on {hosts[0]} has {json.dumps(facts[name])}"
                )

    everyone = world.gather(facts)
    world.on_leader(lambda: compare(everyone))


def check_tensor_groups(layout: Layout, hosts: Sequence[str]) -> None:
    for ranks in layout.groups("tensor"):
        if len(spanned := dict.fromkeys(hosts[rank] for rank in ranks)) > 1:
            raise UserError(
                f"parallel.tensor={len(ranks)} would split layers between the hosts {' and '.join(spanned)}; "
                f"each host must run a multiple of {len(ranks)} consecutive ranks"
            )


def check_shared(folder: Path, world: World) -> None:
    """The leader writes a file there, and every rank must find it."""
    if world.size == 1:
        return

    def write() -> Path:
        path = folder / f".shared-{uuid.uuid4().hex}"
        with named_failure("write", path):
            path.touch()
        return path

    def find() -> None:
        deadline = time.monotonic() + _SHARED_DISK_PATIENCE_SECONDS
        while not path.exists():
            if time.monotonic() > deadline:
                raise RunError(f"run.dir={folder} must be on a disk that all hosts share, but is not seen")
            time.sleep(0.2)

    path = world.on_leader(write)
    try:
        world.together(find)
    finally:
        if world.leads:
            path.unlink(missing_ok=True)
