"""The part that times each speed feature on and off."""

from collections.abc import Mapping
from statistics import median
from typing import NamedTuple

from benchmarks.gpu_check.part import Failed, Part, Skipped
from benchmarks.gpu_check.sizes import Model, Sizes
from benchmarks.gpu_check.speed import ENDLESS, ONE_GPU, timed_steps
from benchmarks.runs import Settings, events


class Switch(NamedTuple):
    model: Model  # with the feature off
    on: Settings
    gpus: int = 1
    off_variables: Mapping[str, str] = {}


def switches_of(sizes: Sizes) -> dict[str, Switch]:
    def block(settings: Settings) -> Model:
        return Model(sizes.block.config, sizes.block.settings | settings)

    formulas, kernels = {"run.kernels": "torch"}, {"run.kernels": "native"}
    stages = block({"parallel.pipeline": 2})
    return {
        "cuda-graphs": Switch(sizes.narrow, {"train.cuda_graphs": True}),
        "overlap": Switch(
            block({"parallel.data": 2, "parallel.overlap": False}), {"parallel.overlap": True}, 2
        ),
        "kernels": Switch(block(formulas), kernels),
        "zero-bubble": Switch(stages, {"parallel.schedule": "zero-bubble"}, 2),
        "interleaved": Switch(stages, {"parallel.schedule": "interleaved"}, 2),
        "packed-documents": Switch(block(formulas | {"model.attend_across_documents": False}), kernels),
        "host-ahead": Switch(block({}), {}, off_variables={"CUDA_LAUNCH_BLOCKING": "1"}),
        "muon": Switch(block({}), {"optimizer.name": "muon"}),
    }


def settings_of(switch: Switch, on: bool) -> Settings:
    plain = ONE_GPU | ENDLESS | {"parallel.schedule": "1f1b", "parallel.chunks": 2}
    return plain | switch.model.settings | (switch.on if on else {})


def switches(part: Part) -> None:
    """It comes last, and takes the time that the other parts have left."""
    sizes, gpus = part.options.sizes, part.options.host.gpus
    for name, switch in list(switches_of(sizes).items())[: sizes.most_switches]:
        if switch.gpus > gpus:
            part.figures[name] = f"needs {switch.gpus} GPUs"
            continue
        try:
            off, on = (_tokens_per_second(part, name, switch, on) for on in (False, True))
        except Failed:
            if part.is_late:
                raise Skipped(f"out of time at {name}; run this part alone for the rest") from None
            raise
        part.figures |= {
            f"{name} off: tokens/s": off,
            f"{name} on: tokens/s": on,
            f"{name}: on / off": on / off,
        }


def _tokens_per_second(part: Part, name: str, switch: Switch, on: bool) -> float:
    run, variables = f"{name}-{'on' if on else 'off'}", {} if on else switch.off_variables
    job = part.train(run, settings_of(switch, on), switch.model.config, environment=variables)
    lines = timed_steps(part, job)
    if not all(event["used"] for event in events(part.scratch / run, "cuda_graphs")):
        raise Failed(f"{run}: the CUDA graphs failed their check at start-up")
    return float(median(line["tokens_per_second"] for line in lines))
