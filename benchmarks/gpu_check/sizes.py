"""What the parts run: at full size, and shrunk for a rehearsal."""

from typing import NamedTuple

from benchmarks.runs import PUBLISHED, Settings


class Model(NamedTuple):
    config: str
    settings: Settings


class Sizes(NamedTuple):
    compared: Settings  # changes to `tiny`, for the runs whose losses are compared
    split: Settings  # further changes, for those on several ranks
    most_layouts: int
    large: Model
    narrow: Model
    profiled: Model
    block: Model  # on which features are timed on and off
    wide: Settings  # changes to it, for FP8
    mixture: Model  # whose `model.ffn_hidden` is the width of a token's experts together
    most_switches: int
    timed_steps: int
    op_arguments: list[str]  # of benchmarks.fused_op
    kernel_arguments: list[str]  # of benchmarks.elementwise
    streams_arguments: list[str]  # of benchmarks.streams
    long_arguments: list[str]  # of long_attention.py
    rate_arguments: list[str]  # of timed_rates.py
    test_arguments: list[list[str]]  # of each pytest process; they run side by side


def _shape(layers: int, hidden: int, heads: int, length: int, micro_batch: int) -> Settings:
    """Four micro-batches a step."""
    model = {"model.layers": layers, "model.hidden": hidden, "model.heads": heads}
    return model | {"data.seq_len": length} | _batches(micro_batch)


def _batches(micro_batch: int) -> Settings:
    return {"train.micro_batch": micro_batch, "train.global_batch": 4 * micro_batch}


_FAMILY_TEST = "tests/gpu/test_layouts.py::test_one_gpu_matches_the_cpu"
_MIXTURES_ONLY = {"model.experts.dense_layers": 0}
_TOY = _shape(2, 32, 4, 16, 2)

FULL = Sizes(
    compared={"train.steps": 30},
    split={"train.steps": 6, "model.layers": 4, "train.micro_batch": 2},
    most_layouts=4,
    large=Model("deep-1b", _batches(2)),
    narrow=Model(PUBLISHED, _shape(200, 256, 4, 512, 8)),
    profiled=Model("deep-1b", _batches(2) | {"model.layers": 16}),
    block=Model("deep-7b", _batches(1) | {"model.layers": 16}),
    wide={"model.layers": 4, "model.hidden": 4096, "model.heads": 32, "model.ffn_hidden": 11264},
    # With Muon, the update of all experts on one GPU would outweigh a step of four micro-batches.
    mixture=Model(
        "deep-30b-a3b", _batches(1) | {"model.layers": 4, "optimizer.name": "adamw"} | _MIXTURES_ONLY
    ),
    most_switches=8,
    timed_steps=5,
    op_arguments=["--modes=training", "--samples=5", "--shapes", "4096x768", "4096x4096"],
    kernel_arguments=["--samples=5"],
    streams_arguments=["--widths", "768", "4096"],
    long_arguments=[],
    rate_arguments=[],
    test_arguments=[
        ["-m", "gpu", "tests/ops"],
        *([f"{_FAMILY_TEST}[{family}]"] for family in ("decoder", "encoder", "pairs")),
    ],
)
SMALL = Sizes(
    compared=_TOY | {"train.steps": 6, "optimizer.warmup_steps": 1},
    split={"model.layers": 4, "train.micro_batch": 1},
    most_layouts=1,
    large=Model("deep-1b", _TOY),
    narrow=Model(PUBLISHED, _TOY),
    profiled=Model("deep-1b", _TOY),
    block=Model("deep-7b", _TOY | {"model.kv_heads": 2, "model.ffn_hidden": 64}),
    wide={},
    mixture=Model(PUBLISHED, _TOY | {"model.ffn_hidden": 64, "model.experts": {"count": 8, "active": 2}}),
    most_switches=2,
    timed_steps=2,
    op_arguments=["--modes=training", "--samples=1", "--shapes", "64x64"],
    kernel_arguments=["--samples=1", "--tokens=32", "--heads=2", "--ids=64"],
    streams_arguments=["--samples=1", "--tokens=32", "--widths=32"],
    long_arguments=["--samples=1", "--length=512", "--window=12", "--heads=8", "--width=8", "--ids=64"],
    rate_arguments=["--side=256", "--samples=1"],
    test_arguments=[["tests/ops/test_gpu.py", "-k", "self_check"]],
)
