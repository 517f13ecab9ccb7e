"""The part for mixtures of experts: their kernels, the expert axis, and their speed."""

from statistics import median

from benchmarks.gpu_check.correctness import run_tests
from benchmarks.gpu_check.layouts import compare_layouts, ranks_of
from benchmarks.gpu_check.part import Part
from benchmarks.gpu_check.sizes import Sizes
from benchmarks.gpu_check.speed import ENDLESS, ONE_GPU, TOO_LARGE, fits_by_plan, timed_steps
from benchmarks.runs import Settings, events

# Without biases, and with widths that the grouped GEMM takes also on two tensor ranks.
COMPARED = {"model.experts": {"count": 8, "active": 2, "shared": 1, "ffn_hidden": 64}, "model.bias": False}
_BF16 = {"train.precision": "bf16"}
LAYOUTS: dict[str, Settings] = {
    "one-gpu": _BF16,
    "expert-2": {"parallel.data": 2, "parallel.expert": 2},
    "expert-2-pipeline-2": {"parallel.data": 2, "parallel.expert": 2, "parallel.pipeline": 2} | _BF16,
    "expert-2-tensor-2-data-4": {"parallel.data": 4, "parallel.expert": 2, "parallel.tensor": 2} | _BF16,
}


def mixture(part: Part) -> None:
    sizes, gpus = part.options.sizes, part.options.host.gpus
    run_tests(part, [["-m", "gpu", "tests/ops/test_experts.py"]])
    chosen = {name: layout for name, layout in LAYOUTS.items() if ranks_of(layout) <= gpus}
    part.figures |= {name: f"needs {ranks_of(LAYOUTS[name])} GPUs" for name in LAYOUTS if name not in chosen}
    compare_layouts(part, COMPARED, chosen)

    runs, seconds = timed_runs(sizes, gpus), {}
    if not fits_by_plan(part, sizes.mixture.config, runs["mixture"]):
        part.figures["speed"] = f"not measured: {TOO_LARGE}"
        return
    for name, settings in runs.items():
        lines = timed_steps(part, part.train(name, settings, sizes.mixture.config))
        seconds[name] = median(line["step_seconds"] for line in lines)
        part.figures[f"{name}: active parameters"] = events(part.scratch / name, "start")[0][
            "active_parameters"
        ]
        part.figures[f"{name}: step, ms"] = 1e3 * seconds[name]
    for name in list(seconds)[1:]:
        part.figures[f"{name} / dense: step time"] = seconds[name] / seconds["dense"]


def timed_runs(sizes: Sizes, gpus: int) -> dict[str, Settings]:
    """The dense model is as wide as a token's experts together. Each GPU gets the same tokens in all runs."""
    sparse = sizes.mixture.settings | ONE_GPU | ENDLESS | {"parallel.expert": 1, "parallel.schedule": "1f1b"}
    runs = {"dense": sparse | {"model.experts": None}, "mixture": sparse}
    if (ranks := max(size for size in (1, 2, 4, 8) if size <= gpus)) > 1:
        batch = {"train.global_batch": ranks * sparse["train.global_batch"]}
        runs[f"mixture-expert-{ranks}"] = sparse | batch | {"parallel.data": ranks, "parallel.expert": ranks}
    return runs
