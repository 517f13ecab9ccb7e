"""The parts that time features on and off."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from benchmarks.gpu_check.part import Failed, Part, Skipped
from benchmarks.gpu_check.sizes import Model, Sizes
from benchmarks.gpu_check.speed import ENDLESS, ONE_GPU, figures_of, timed_steps
from benchmarks.runs import Settings, events


class Switch(NamedTuple):
    model: Model  # with the feature off
    on: Settings
    gpus: int = 1
    off_variables: Mapping[str, str] = {}
    architecture: float = 0  # the oldest that has the feature


def _block(sizes: Sizes, settings: Settings) -> Model:
    return Model(sizes.block.config, sizes.block.settings | settings)


def fp8_and_zero_of(sizes: Sizes) -> dict[str, Switch]:
    return {
        "fp8": Switch(_block(sizes, sizes.wide), {"train.precision": "fp8"}, architecture=8.9),
        "zero-3": Switch(_block(sizes, {"parallel.data": 2}), {"parallel.zero": 3}, 2),
        "offload": Switch(_block(sizes, {}), {"parallel.offload": True}),
    }


def switches_of(sizes: Sizes) -> dict[str, Switch]:
    block = partial(_block, sizes)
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


def fp8_and_zero(part: Part) -> None:
    """This part and the next come last, and take the time that the others have left."""
    _time(part, fp8_and_zero_of(part.options.sizes))


def switches(part: Part) -> None:
    sizes = part.options.sizes
    _time(part, dict(list(switches_of(sizes).items())[: sizes.most_switches]))


def _time(part: Part, chosen: dict[str, Switch]) -> None:
    host = part.options.host
    for name, switch in chosen.items():
        if switch.gpus > host.gpus:
            part.figures[name] = f"needs {switch.gpus} GPUs"
            continue
        if switch.architecture > float(host.architecture):
            part.figures[name] = f"needs sm_{10 * switch.architecture:.0f} or newer"
            continue
        try:
            off, on = (_tokens_per_second(part, name, switch, on) for on in (False, True))
        except Failed:
            if part.is_late:
                raise Skipped(f"out of time at {name}; run this part alone for the rest") from None
            raise
        part.figures[f"{name}: on / off"] = on / off


def _tokens_per_second(part: Part, name: str, switch: Switch, on: bool) -> float:
    state, variables = ("on", {}) if on else ("off", switch.off_variables)
    job = part.train(f"{name}-{state}", settings_of(switch, on), switch.model.config, environment=variables)
    lines = timed_steps(part, job)
    if not all(event["used"] for event in events(part.scratch / job.name, "cuda_graphs")):
        raise Failed(f"{job.name}: the CUDA graphs failed their check at start-up")
    part.figures |= figures_of(f"{name} {state}", lines)
    return float(part.figures[f"{name} {state}: tokens/s"])
