"""The parts that measure, each alone on one GPU: the fused op, two models, and a profile."""

import gzip
import json
import math
from statistics import median
from typing import Any

from benchmarks.gpu_check.part import Failed, Job, Part, Skipped
from benchmarks.gpu_check.sizes import Model
from benchmarks.runs import Settings, events, logged

_WARM_UP_STEPS = 2
# A run is ended once it has logged enough steps, so that no time goes into its checkpoint.
ENDLESS = {"train.steps": 10**6, "optimizer.warmup_steps": 1000, "checkpoint.every": 0}
TOO_LARGE = "by plan's estimate, the model does not fit this GPU"
ONE_GPU = {"parallel.tensor": 1, "parallel.pipeline": 1, "parallel.data": 1, "train.precision": "bf16"}


def fused_op(part: Part) -> None:
    arguments = "--device=cuda", "--json", *part.options.sizes.op_arguments
    for timing in json.loads(part.run("fused-op", "-m", "benchmarks.fused_op", *arguments))["timings"]:
        for contender, seconds in timing["seconds"].items():
            part.figures[f"{timing['rows']} × {timing['width']}, {contender}: µs"] = 1e6 * seconds
    arguments = "--device=cuda", "--json", "--no-compile", *part.options.sizes.kernel_arguments
    timings = json.loads(part.run("elementwise", "-m", "benchmarks.elementwise", *arguments))["seconds"]
    for kernel, contenders in timings.items():
        part.figures |= {f"{kernel}, {name}: µs": 1e6 * seconds for name, seconds in contenders.items()}
    arguments = "--device=cuda", "--json", "--no-compile", "--shapes", *part.options.sizes.streams_arguments
    timings = json.loads(part.run("streams", "-m", "benchmarks.streams", *arguments))["op_seconds"]
    for width, contenders in timings.items():
        part.figures |= {f"4 streams × {width}, {name}: µs": 1e6 * time for name, time in contenders.items()}


def large_model(part: Part) -> None:
    _measure(part, part.options.sizes.large)


def narrow_model(part: Part) -> None:
    _measure(part, part.options.sizes.narrow)


def _measure(part: Part, model: Model) -> None:
    """Beside `plan`'s estimate, and beside the same model in compiled PyTorch."""
    settings, figures = model.settings | ONE_GPU | ENDLESS, part.figures
    if not fits_by_plan(part, model.config, settings):
        raise Skipped(TOO_LARGE)

    ours = timed_steps(part, part.train("megadeep", settings, model.config))
    figures |= figures_of("megadeep", ours)
    if "mfu" in ours[0]:  # Only for GPUs whose peak megadeep knows.
        figures["megadeep: MFU, %"] = 100 * median(line["mfu"] for line in ours)

    arguments = "-m", "benchmarks.gpu_check.compiled", model.config, *part.overrides("compiled", settings)
    figures |= figures_of("compiled PyTorch", timed_steps(part, part.start("compiled", *arguments)))
    figures["speed-up"] = figures["megadeep: tokens/s"] / figures["compiled PyTorch: tokens/s"]


def fits_by_plan(part: Part, config: str, settings: Settings) -> bool:
    options = "--json", "--device-memory=1000TB"  # A model that is too large is skipped, not failed.
    words = "-m", "megadeep", "plan", config, *part.overrides("plan", settings), *options
    plan = json.loads(part.run("plan", *words))
    estimate = plan["estimated_peak_memory"]
    part.figures |= {"parameters": plan["parameters"], "plan: estimated peak memory, GB": estimate / 1e9}
    return bool(estimate <= 0.9 * part.options.host.gpu_memory)


def timed_steps(part: Part, job: Job) -> list[dict[str, Any]]:
    steps = _WARM_UP_STEPS + part.options.sizes.timed_steps
    _end_after(part, job, steps)
    lines = logged(part.scratch / job.name)[_WARM_UP_STEPS:steps]
    if not all(line["loss"] is not None and math.isfinite(line["loss"]) for line in lines):
        raise Failed(f"{job.name}: a loss is not finite")
    return lines


def _end_after(part: Part, job: Job, steps: int) -> None:
    metrics = part.scratch / job.name / "metrics.jsonl"
    part.wait(job, until=lambda: metrics.exists() and metrics.read_bytes().count(b"\n") >= steps)


def figures_of(name: str, lines: list[dict[str, Any]]) -> dict[str, float]:
    return {
        f"{name}: tokens/s": median(line["tokens_per_second"] for line in lines),
        f"{name}: peak memory, GB": max(line["peak_memory"] for line in lines) / 1e9,
    }


def profile(part: Part) -> None:
    """Where a step's time goes. The trace opens in Perfetto."""
    model, step = part.options.sizes.profiled, _WARM_UP_STEPS + 1
    settings = model.settings | ONE_GPU | ENDLESS | {"train.profile": [step]}
    _end_after(part, part.train("traced", settings, model.config), step + 1)
    (shares,) = events(part.scratch / "traced", "profile")[0]["seconds"]
    part.figures |= {f"{name}, ms": 1e3 * seconds for name, seconds in shares.items()}
    trace = next((part.scratch / "traced/profile").iterdir()).read_bytes()
    (part.out / "trace.json.gz").write_bytes(gzip.compress(trace, compresslevel=1))
    kernels = sum(event.get("cat") == "kernel" for event in json.loads(trace)["traceEvents"])
    part.figures["GPU kernels in the trace"] = kernels
    if not kernels and not part.options.host.is_standin:
        raise Failed("the trace holds no GPU kernel, so the times are the host's: CUPTI may be barred here")
