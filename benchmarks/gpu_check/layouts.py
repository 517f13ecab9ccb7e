"""The part that trains over NCCL: on several GPUs, or with two ranks that share the only one."""

import math

from benchmarks.gpu_check.correctness import ON_CPU, compare_with_cpu
from benchmarks.gpu_check.part import Failed, Part, Skipped
from benchmarks.ports import free_port
from benchmarks.runs import Settings

_TENSOR = {"parallel.tensor": 2, "parallel.sequence": True}
_PIPELINE = {"parallel.pipeline": 2, "parallel.schedule": "dualpipev"}
_BF16 = {"train.precision": "bf16"}
LAYOUTS: dict[str, Settings] = {
    "pipeline-2": _PIPELINE,
    "tensor-2": _TENSOR,
    "data-2": {"parallel.data": 2},
    "2x2x2": {"parallel.tensor": 2, "parallel.pipeline": 2, "parallel.data": 2} | _BF16,
    "2x2x1": {"parallel.tensor": 2, "parallel.pipeline": 2} | _BF16,
    "1f1b-2": {"parallel.pipeline": 2} | _BF16,  # For hosts too small for the two above.
}


def layouts(part: Part) -> None:
    """Each layout's losses match one CPU process's."""
    sizes, gpus = part.options.sizes, part.options.host.gpus
    compare_layouts(part, {}, {name: LAYOUTS[name] for name in fitting(gpus)[: sizes.most_layouts]})


def compare_layouts(part: Part, model: Settings, chosen: dict[str, Settings]) -> None:
    sizes, gpus = part.options.sizes, part.options.host.gpus
    shared = sizes.compared | sizes.split | model | {"train.precision": "fp32"}
    runs = {name: shared | layout for name, layout in chosen.items()}
    on_cpu = part.train("cpu", shared | ON_CPU)
    if all(ranks_of(layout) <= gpus for layout in chosen.values()):
        part.wait(*(part.train(name, settings) for name, settings in runs.items()))
    else:
        _try_sharing(part)
        jobs = [
            part.train(run, settings, name=name, environment=variables)
            for run, settings in runs.items()
            for name, variables in _sharing_ranks(run).items()
        ]
        part.wait(*jobs)
        part.figures["ranks"] = "two that share the GPU, so no link between GPUs was tried"
    part.wait(on_cpu)
    for name, settings in runs.items():
        compare_with_cpu(part, name, settings["train.precision"])


def fitting(gpus: int) -> list[str]:
    return [name for name, layout in LAYOUTS.items() if ranks_of(layout) <= max(gpus, 2)]


def ranks_of(layout: Settings) -> int:
    return math.prod(layout.get(f"parallel.{kind}", 1) for kind in ("tensor", "context", "pipeline", "data"))


def _try_sharing(part: Part) -> None:
    """Only this may skip the part. Whatever fails after it is megadeep's fault."""
    trial, ranks = ("-m", "benchmarks.gpu_check.nccl_trial"), _sharing_ranks("nccl-trial")
    try:
        part.wait(*(part.start(name, *trial, environment=variables) for name, variables in ranks.items()))
    except Failed as failure:
        raise Skipped(f"there is one GPU, and two ranks could not share it: {failure}") from None


def _sharing_ranks(run: str) -> dict[str, dict[str, str]]:
    """Each one's name and variables. NCCL refuses two ranks on one GPU of one host, so each claims a host."""
    shared = {"WORLD_SIZE": "2", "LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "NCCL_DEBUG": "WARN"}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    ranks = [shared | {"RANK": str(rank), "NCCL_HOSTID": f"{run}-{rank}"} for rank in range(2)]
    return {rank["NCCL_HOSTID"]: rank for rank in ranks}
