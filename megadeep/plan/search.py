"""The layouts that fit a number of devices, fastest first."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import NamedTuple

from megadeep.config.parallel import ParallelConfig
from megadeep.model.cuts import StagePlan, plan_ranks
from megadeep.plan.kernels import Parts
from megadeep.plan.memory import rank_memory
from megadeep.plan.setting import Setting
from megadeep.plan.speed import Speed, least_seconds, step_speed
from megadeep.schedules.schedule import Schedule

_MOST_PIPELINE_RANKS = 128
_MOST_TOKENS_AT_ONCE = 1 << 16
_SCHEDULES = [
    ("1f1b", 2),
    ("dualpipev", 2),
    *product(["interleaved"], (2, 4)),
    *product(["zero-bubble"], (1, 2, 4)),
]
_RECOMPUTE = ("none", 4, 2, "full")
_TIE, _SLOWEST_LISTED = 1.005, 1.5  # ratios of times


def fits(peak_memory: int, device_memory: int) -> bool:
    """With a tenth to spare, for the estimate's error."""
    return peak_memory <= 0.9 * device_memory


class Cluster(NamedTuple):
    devices: int
    device_memory: int
    devices_per_node: int


class Choice(NamedTuple):
    setting: Setting
    peak_memory: int
    speed: Speed

    @property
    def overrides(self) -> list[str]:
        values = self.setting.parallel.model_dump(exclude={"overlap"}) | {"data": self.setting.data}
        words = [f"parallel.{key}={str(value).lower()}" for key, value in values.items()]
        return [*words, f"train.micro_batch={self.setting.micro_batch}"]


class Search:
    """Over the degrees, the schedule and its chunks, the memory options and the micro-batch."""

    def __init__(self, base: Setting, cluster: Cluster) -> None:
        self.base, self.cluster = replace(base, devices_per_node=cluster.devices_per_node), cluster
        self._ranks = cache(self._plan_ranks)

    def fastest(self, count: int, within: float = math.inf) -> list[Choice]:
        """The best fitting choice for each tensor and pipeline degree, if it takes under `within` seconds.

        Playing a schedule is dear, so lower bounds rule most candidates out.
        """
        best: dict[tuple[int, int], Choice] = {}
        bounded = [(least_seconds(setting, parts), setting, parts) for setting, parts in self._candidates()]
        for least, setting, parts in sorted(bounded, key=lambda candidate: candidate[0]):
            degrees = setting.parallel.tensor, setting.parallel.pipeline
            to_beat = min(within, best[degrees].speed.seconds / _TIE if degrees in best else math.inf)
            if (
                least >= to_beat
                or least_seconds(setting, parts, ranks := self._ranks(setting.schedule)) >= to_beat
            ):
                continue
            if fits(peak := self._peak(setting), self.cluster.device_memory):
                speed = step_speed(setting, ranks, parts)
                if speed.seconds < to_beat:
                    best[degrees] = Choice(setting, peak, speed)
                    times = sorted(choice.speed.seconds for choice in best.values())
                    within = min(within, _SLOWEST_LISTED * times[0], *times[count - 1 :])
        ranked = sorted(best.values(), key=lambda choice: choice.speed.seconds)
        return [choice for choice in ranked if choice.speed.seconds <= within][:count]

    def leanest(self) -> Choice | None:
        """Whether it fits or not. There is none if no layout uses all the devices."""
        settings = [setting for setting, _ in self._candidates() if setting.parallel.recompute == "full"]
        return self.judge(min(settings, key=self._peak)) if settings else None

    def judge(self, setting: Setting) -> Choice:
        return Choice(setting, self._peak(setting), step_speed(setting, self._ranks(setting.schedule)))

    def _candidates(self) -> Iterator[tuple[Setting, Parts]]:
        base, cluster = self.base, self.cluster
        config, seq_len = base.spec.config, base.spec.seq_len
        most_tensor = min(config.ffn_width, base.spec.vocabulary.size, cluster.devices_per_node)
        tensors = _divisors(
            math.gcd(config.key_heads, cluster.devices_per_node, cluster.devices), most_tensor
        )
        sizes = _divisors(base.global_batch, max(1, _MOST_TOKENS_AT_ONCE // seq_len))
        sizes = [size for size in sizes if size & (size - 1) == 0 or size == base.micro_batch]
        for tensor, size, sequence in product(tensors, sizes, (False, True)):
            if sequence and (tensor == 1 or size * seq_len % tensor):
                continue
            split = base.parallel.model_copy(update={"tensor": tensor, "sequence": sequence})
            parts = Parts(replace(base, parallel=split, micro_batch=size))
            for pipeline in _divisors(cluster.devices // tensor, _MOST_PIPELINE_RANKS):
                data = cluster.devices // (tensor * pipeline)
                if base.global_batch % (size * data) == 0:
                    for parallel in self._options(split, pipeline, base.global_batch // (size * data)):
                        yield replace(base, parallel=parallel, data=data, micro_batch=size), parts

    def _options(self, split: ParallelConfig, pipeline: int, micro_batches: int) -> Iterator[ParallelConfig]:
        layers = sum(depth.layers for depth in self.base.spec.config.stacks)
        for (name, chunks), recompute in product(_SCHEDULES if pipeline > 1 else _SCHEDULES[:1], _RECOMPUTE):
            options = {"pipeline": pipeline, "schedule": name, "chunks": chunks, "recompute": recompute}
            schedule = (parallel := split.model_copy(update=options)).pipeline_schedule
            if schedule.defers_weights and recompute == "full":  # It would have nothing to defer.
                continue
            if schedule.stages <= layers and schedule.least_micro_batches <= micro_batches:
                yield parallel

    def _plan_ranks(self, schedule: Schedule) -> list[list[StagePlan]]:
        options = {"pipeline": schedule.ranks, "schedule": schedule.name, "chunks": schedule.chunks}
        return plan_ranks(self.base.spec, ParallelConfig.model_validate(options))

    def _peak(self, setting: Setting) -> int:
        """Of ranks that hold the same, the first or the last has the most activations in flight."""
        ranks, alike = self._ranks(setting.schedule), defaultdict(list)
        for rank, plans in enumerate(ranks):
            parts = [
                (depth, len(layers), layers.start == 0, setting.recomputed(layers))
                for plan in plans
                for depth, layers in plan.layers.items()
            ]
            alike[*parts, plans[-1].last].append(rank)
        telling = {rank for found in alike.values() for rank in (found[0], found[-1])}
        return max(rank_memory(setting, rank, ranks[rank]).peak for rank in telling)


def _divisors(number: int, at_most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, at_most) + 1) if number % divisor == 0]
