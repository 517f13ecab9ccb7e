"""What this installation can do on this machine."""

import functools
import math
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict
from importlib import metadata
from typing import Any

import psutil
import torch
import torch.distributed as dist

from megadeep import ops
from megadeep.config.layout import Layout
from megadeep.config.training import RunConfig
from megadeep.config.whole import Config
from megadeep.doctor.links import measure_links
from megadeep.errors import RunError, UserError
from megadeep.optim.adam import describe_adam
from megadeep.runtime.device import choose_device
from megadeep.runtime.launch import Launch, usable_cores
from megadeep.runtime.session import session
from megadeep.version import __version__

_PACKAGES = ("deepspeed", "numpy", "safetensors", "tokenizers")
_CHECKED_WIDTHS = (33, 1024, 12288)  # the kernels' paths for odd, narrow and wide rows


def diagnose(gpus: list[torch.device] | None = None) -> dict[str, Any]:
    """Reports what this installation can do. It checks the given `gpus`, or by default all of them."""
    versions = {"megadeep": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: _installed_version(name) for name in _PACKAGES}
    usable, reason = ops.apex_status()
    return {
        "versions": versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {}),
        "backends": [name for name in ("gloo", "nccl") if dist.is_backend_available(name)],
        "build": ops.build_info(),
        "apex": {"usable": usable, "reason": reason},
        "devices": [_device(torch.device("cpu")), *(_all_gpus() if gpus is None else map(_device, gpus))],
    }


def diagnose_job(load_config: Callable[[], Config | None], launch: Launch) -> dict[str, Any]:
    """Returns the report of `diagnose`, with each rank's device and each link. All ranks must call it."""
    load_config = functools.cache(load_config)

    def run_settings() -> RunConfig:
        return config.run if (config := load_config()) else RunConfig.by_default()

    with session(launch, run_settings) as (world, hosts, *_):
        config = world.together(load_config)
        device = world.together(lambda: choose_device(run_settings().device, launch))
        layout = world.together(lambda: _layout(config, hosts))
        report = diagnose([device] if device.type == "cuda" else [])
        ranks = world.all_gather(report["devices"][-1] | {"host": hosts[world.rank]})
        links = measure_links(layout, device, world)
    return report | {"layout": asdict(layout), "ranks": ranks, "links": links}


def _layout(config: Config | None, hosts: list[str]) -> Layout:
    """Returns the layout whose links are measured, which is the config's if there is one.

    Otherwise each host is one tensor group and one stage, so that both kinds of link are measured.
    """
    if config is not None:
        return config.layout(len(hosts))
    on_each = math.gcd(*Counter(hosts).values())
    return Layout(on_each, len(hosts) // on_each)


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _all_gpus() -> Iterator[dict[str, Any]]:
    """Each is started as a rank would start it. A driver that shows no GPU counts as one that fails."""
    count = torch.cuda.device_count()
    for index in range(max(count, 1)):
        try:
            device = choose_device("cuda" if count else "auto", Launch(rank=index, local_rank=index))
        except (RunError, UserError) as error:
            yield {
                "device": f"cuda:{index}",
                "name": "unusable",
                "memory": 0,
                "kernels": "none",
                "kernels_reason": "the GPU does not start",
                "self_check": f"failed: {error}",
                "optimizer": "none",
            }
        else:
            if device.type == "cuda":
                yield _device(device)


def _device(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        name, memory = f"{properties.name} (sm_{properties.major}{properties.minor})", properties.total_memory
    else:
        name, memory = f"{platform.machine()}, {usable_cores()} cores", psutil.virtual_memory().total
    checks = [
        ops.check_kernels(device, width, dtype, "auto", norm, streams=2, experts=8)
        for width in _CHECKED_WIDTHS
        for dtype, norm in (
            (torch.float32, "layernorm"),
            (torch.bfloat16, "layernorm"),
            (torch.bfloat16, "rmsnorm"),
        )
    ]
    status = next((check for check in checks if check.backend != "native"), checks[0])
    return {
        "device": str(device),
        "name": name,
        "memory": memory,
        "kernels": status.backend,
        "kernels_reason": status.reason,
        "self_check": status.self_check,
        "optimizer": describe_adam(device),
    }
