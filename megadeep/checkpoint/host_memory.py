"""How much more host memory this job may take."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2 and v1: the folder, its limit and usage files, and the line of memory.stat that can be freed.
_CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def available_bytes() -> int:
    """Returns how much more host memory this job may take.

    Slurm and containers limit a job by cgroup, far below what the machine has free.
    """
    return min(
        [psutil.virtual_memory().available, *cgroup_room(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))]
    )


def cgroup_room(membership: Path, root: Path) -> Iterator[int]:
    """The room under the limit of the process's cgroup, and of each one above it."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controller, group in (line.split(":", 2) for line in lines):
        if controller not in _CGROUP_FILES:
            continue
        mount, limit, usage, reclaimable = _CGROUP_FILES[controller]
        own = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            try:
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics[reclaimable])
                yield int((folder / limit).read_text()) - used
            except (OSError, ValueError, KeyError):  # No such level here, or its limit is "max".
                continue
