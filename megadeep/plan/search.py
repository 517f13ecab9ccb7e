"""The layouts that fit a number of devices, fastest first."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from megadeep.config.fp8 import fp8_obstacle
from megadeep.config.layout import BATCH, Layout
from megadeep.config.parallel import ParallelConfig
from megadeep.plan.memory import rank_memory
from megadeep.plan.setting import Setting
from megadeep.plan.speed import Speed, least_seconds, step_speed

_MOST_PIPELINE_RANKS = 128
_MOST_TOKENS_AT_ONCE = 1 << 16  # on a rank
_FEWEST_CONTEXT_TOKENS = 1024  # of a sequence on a rank; the search's time grows with each degree offered
_SCHEDULES = [
    ("1f1b", 2),
    ("dualpipev", 2),
    *product(["interleaved"], (2, 4)),
    *product(["zero-bubble"], (1, 2, 4)),
]
_RECOMPUTE = ("none", 4, 2, "full")
_TIE, _SLOWEST_LISTED = 1.005, 1.5  # ratios of times


def fits(peak_memory: int, device_memory: int) -> bool:
    """Whether the peak fits the device with a tenth to spare, for the estimate's error."""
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
    def settings(self) -> dict[str, object]:
        """All that the search chooses, by dotted key."""
        values = self.setting.parallel.model_dump(exclude={"overlap"}) | self.setting.layout.degrees
        if not self.setting.spec.config.experts:
            del values["expert"]
        if self.setting.spec.config.encoder_layers:
            del values["context"]
        parallel = {f"parallel.{key}": value for key, value in values.items()}
        return parallel | {"train.micro_batch": self.setting.micro_batch}

    @property
    def overrides(self) -> list[str]:
        return [f"{key}={as_typed(value)}" for key, value in self.settings.items()]


class Search:
    """Searches the parallel degrees, the schedule and its chunks, the memory options and the micro-batch."""

    def __init__(self, base: Setting, cluster: Cluster) -> None:
        self.base, self.cluster = replace(base, gpu=base.gpu.in_nodes_of(cluster.devices_per_node)), cluster

    def fastest(self, count: int, within: float = math.inf) -> list[Choice]:
        """The best fitting choice for each layout, if it takes under `within` seconds.

        Playing a schedule is dear, so lower bounds rule most candidates out.
        """
        best: dict[Layout, Choice] = {}
        bounded = [(least_seconds(setting, equal_stages=True), setting) for setting in self._candidates()]
        for least, setting in sorted(bounded, key=lambda candidate: candidate[0]):
            layout = setting.layout
            to_beat = min(within, best[layout].speed.seconds / _TIE if layout in best else math.inf)
            if least >= to_beat or least_seconds(setting) >= to_beat:
                continue
            if fits(peak := _peak(setting), self.cluster.device_memory):
                speed = step_speed(setting)
                if speed.seconds < to_beat:
                    best[layout] = Choice(setting, peak, speed)
                    times = sorted(choice.speed.seconds for choice in best.values())
                    within = min(within, _SLOWEST_LISTED * times[0], *times[count - 1 :])
        ranked = sorted(best.values(), key=lambda choice: choice.speed.seconds)
        return [choice for choice in ranked if choice.speed.seconds <= within][:count]

    def leanest(self) -> Choice | None:
        """Whether it fits or not. There is none if no layout uses all the devices."""
        settings = [setting for setting in self._candidates() if setting.parallel.recompute == "full"]
        return self.judge(min(settings, key=_peak)) if settings else None

    def judge(self, setting: Setting) -> Choice:
        return Choice(setting, _peak(setting), step_speed(setting))

    def _layouts(self) -> Iterator[Layout]:
        """Yields each layout that uses the whole cluster. A new axis is enumerated here."""
        (devices, _, per_node), experts = self.cluster, self.base.spec.config.experts
        for tensor in _divisors(math.gcd(per_node, devices), self.base.spec.vocabulary.size):
            for pipeline in _divisors(devices // tensor, _MOST_PIPELINE_RANKS):
                for context in _divisors(devices // (tensor * pipeline), self._most_context_ranks()):
                    data = devices // (tensor * pipeline * context)
                    for expert in _divisors(math.gcd(data, experts.count if experts else 1), data):
                        yield Layout(tensor, pipeline, data, expert, context)

    def _most_context_ranks(self) -> int:
        """A user's branch is known to take each token by itself only if the config has had that tried."""
        spec, own = self.base.spec, self.base.layout.context
        if self.base.compiled or spec.config.encoder_layers or (spec.config.own_branches and own == 1):
            return 1
        return max(own, spec.seq_len // _FEWEST_CONTEXT_TOKENS)

    def _candidates(self) -> Iterator[Setting]:
        base, seq_len = self.base, self.base.spec.seq_len
        sizes = _divisors(
            base.global_batch, _MOST_TOKENS_AT_ONCE * self._most_context_ranks() // seq_len or 1
        )
        sizes = [size for size in sizes if size & (size - 1) == 0 or size == base.micro_batch]
        for layout, sequence in product(self._layouts(), (False, True)):
            tensor, options = layout.size("tensor"), list(self._options(layout, sequence))
            most = max(1, _MOST_TOKENS_AT_ONCE * layout.context // seq_len)
            for size in (size for size in sizes if size <= most):
                divides = layout.context > 1 or size * seq_len % tensor == 0  # Context ranks pad their rows.
                splits_evenly = not sequence or (tensor > 1 and divides)
                if splits_evenly and base.global_batch % (size * layout.size(*BATCH)) == 0:
                    micro_batches = layout.micro_batches(base.global_batch, size)
                    for parallel, least in options:
                        if least <= micro_batches:
                            yield replace(base, parallel=parallel, layout=layout, micro_batch=size)

    def _options(self, layout: Layout, sequence: bool) -> Iterator[tuple[ParallelConfig, int]]:
        """Yields the `parallel` settings that suit the model, each with the fewest micro-batches it needs."""
        if self.base.fp8 and fp8_obstacle(self.base.spec.config, layout.tensor):
            return
        schedules = _SCHEDULES if layout.size("pipeline") > 1 else _SCHEDULES[:1]
        for (name, chunks), recompute in product(schedules, _RECOMPUTE):
            options = {"sequence": sequence, "schedule": name, "chunks": chunks, "recompute": recompute}
            parallel = self.base.parallel.model_copy(update=layout.degrees | options)
            schedule = parallel.pipeline_schedule
            has_nothing_to_defer = schedule.defers_weights and recompute == "full"
            if not (has_nothing_to_defer or parallel.obstacle(self.base.spec.config)):
                yield parallel, schedule.least_micro_batches


def as_typed(value: object) -> str:
    """A setting's value as one writes it in an override."""
    return "null" if value is None else str(value).lower()


def _peak(setting: Setting) -> int:
    """Returns the highest peak memory of any pipeline rank.

    Of ranks that hold the same, the first or the last has the most activations in flight.
    """
    alike = defaultdict(list)
    for rank, share in enumerate(setting.shares):
        alike[share.contents].append(rank)
    telling = {rank for found in alike.values() for rank in (found[0], found[-1])}
    return max(rank_memory(setting, rank).peak for rank in telling)


def _divisors(number: int, at_most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, at_most) + 1) if number % divisor == 0]
