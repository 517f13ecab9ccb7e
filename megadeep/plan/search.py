"""The layouts that fit a number of devices, fastest first."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from megadeep.config.parallel import ParallelConfig
from megadeep.model.cuts import StagePlan, plan_ranks
from megadeep.plan.memory import rank_memory
from megadeep.plan.setting import Setting
from megadeep.plan.speed import rank_seconds

_MOST_PIPELINE_RANKS = 128
_MOST_TOKENS_AT_ONCE = 1 << 16


class Cluster(NamedTuple):
    devices: int
    device_memory: int
    devices_per_node: int

    @property
    def usable_memory(self) -> float:
        """With room for the estimate's error."""
        return 0.9 * self.device_memory


class Choice(NamedTuple):
    setting: Setting
    peak_memory: int
    seconds: float

    @property
    def overrides(self) -> list[str]:
        values = self.setting.parallel.model_dump() | {"data": self.setting.data}
        words = [f"parallel.{key}={str(value).lower()}" for key, value in values.items()]
        return [*words, f"train.micro_batch={self.setting.micro_batch}"]


def choices(base: Setting, cluster: Cluster) -> tuple[list[Choice], Choice | None]:
    """The best choice for each tensor, pipeline and data degree that fits; and the leanest of all tried."""
    best: dict[tuple[int, int], Choice] = {}
    leanest = None
    for choice in _all_choices(base, cluster):
        leanest = choice if leanest is None or choice.peak_memory < leanest.peak_memory else leanest
        degrees = choice.setting.parallel.tensor, choice.setting.parallel.pipeline
        fits = choice.peak_memory <= cluster.usable_memory
        if fits and (degrees not in best or choice.seconds < best[degrees].seconds):
            best[degrees] = choice
    return sorted(best.values(), key=lambda choice: choice.seconds), leanest


def _all_choices(base: Setting, cluster: Cluster) -> Iterator[Choice]:
    config, seq_len = base.spec.config, base.spec.seq_len
    most_tensor = min(config.ffn_width, base.spec.vocabulary.size, cluster.devices_per_node)
    tensors = [t for t in _divisors(config.key_heads, most_tensor) if cluster.devices_per_node % t == 0]
    sizes = _divisors(base.global_batch, max(1, _MOST_TOKENS_AT_ONCE // seq_len))
    sizes = [size for size in sizes if size & (size - 1) == 0 or size == base.micro_batch]
    for pipeline, schedule in product(
        _divisors(cluster.devices, _MOST_PIPELINE_RANKS), ("1f1b", "dualpipev")
    ):
        if (pipeline, schedule) == (1, "dualpipev"):
            continue
        stages = ParallelConfig.model_validate({"pipeline": pipeline, "schedule": schedule})
        if stages.stages > config.layers + config.encoder_layers:
            continue
        ranks = _telling_ranks(plan_ranks(base.spec, stages))
        for tensor, size in product(tensors, sizes):
            data, left_over = divmod(cluster.devices, tensor * pipeline)
            if left_over or base.global_batch % (size * data):
                continue
            if schedule == "dualpipev" and base.global_batch // (size * data) < stages.stages:
                continue
            for sequence, recompute in product((False, True), ("none", 4, 2, "full")):
                if sequence and (tensor == 1 or size * seq_len % tensor):
                    continue
                parallel = stages.model_copy(
                    update={"tensor": tensor, "sequence": sequence, "recompute": recompute}
                )
                setting = replace(base, parallel=parallel, data=data, micro_batch=size)
                peak = max(rank_memory(setting, rank, plans).peak for rank, plans in ranks)
                if peak <= cluster.usable_memory or recompute == "full":
                    seconds = max(
                        rank_seconds(setting, plans, cluster.devices_per_node) for _, plans in ranks
                    )
                    yield Choice(setting, peak, seconds)


def _telling_ranks(ranks: list[list[StagePlan]]) -> list[tuple[int, list[StagePlan]]]:
    """Of ranks that hold the same, the first or the last has the most activations in flight."""
    alike = defaultdict(list)
    for rank, plans in enumerate(ranks):
        parts = [
            (depth, len(layers), layers.start == 0) for plan in plans for depth, layers in plan.layers.items()
        ]
        alike[*parts, plans[-1].last].append(rank)
    return [(rank, ranks[rank]) for found in alike.values() for rank in {found[0], found[-1]}]


def _divisors(number: int, at_most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, at_most) + 1) if number % divisor == 0]
