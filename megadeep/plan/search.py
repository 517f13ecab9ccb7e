"""The layouts that fit a number of devices, fastest first."""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from megadeep.config.fp8 import fp8_obstacle
from megadeep.config.layout import BATCH, REPLICAS, Layout, fewest_in_a_node
from megadeep.config.parallel import ParallelConfig
from megadeep.config.zero import Zero
from megadeep.plan.memory import rank_memory
from megadeep.plan.setting import Setting
from megadeep.plan.speed import Speed, least_seconds, step_speed

HOST_MEMORY = 256 * 10**9  # An eighth of what a node of H100s usually has.
_MOST_PIPELINE_RANKS = 128
_MOST_TOKENS_AT_ONCE = 1 << 16  # on a rank
_FEWEST_CONTEXT_TOKENS = 1024  # of a sequence on a rank; the search's time grows with each degree offered
_SCHEDULES = [
    ("1f1b", 2),
    ("dualpipev", 2),
    *itertools.product(["interleaved"], (2, 4)),
    *itertools.product(["zero-bubble"], (1, 2, 4)),
]
_RECOMPUTE = ("selective", 4, 2, "full")
_TIE, _SLOWEST_LISTED = 1.005, 1.5  # ratios of times
# Hidden transfers cost nothing in the model, but they do on a GPU. So each of these must gain this much.
_PER_ZERO_STAGE, _FOR_OFFLOAD = 1.01, 1.02


def fits(peak_memory: int, device_memory: int) -> bool:
    """Whether the peak fits the device with a tenth to spare, for the estimate's error."""
    return peak_memory <= 0.9 * device_memory


class Cluster(NamedTuple):
    devices: int
    device_memory: int
    devices_per_node: int
    host_memory: int = HOST_MEMORY  # for each device, to offload to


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


class _Ranking:
    """The best choice so far for each layout, and the time that another must beat to be listed."""

    def __init__(self, count: int, within: float) -> None:
        self._count, self._within = count, within
        self._best: dict[Layout, Choice] = {}

    def wants(self, setting: Setting, seconds: float) -> bool:
        """On a tie, the choice that was offered first stays."""
        rival = self._best.get(setting.layout)
        to_beat = _handicapped(rival.setting, rival.speed.seconds) / _TIE if rival else math.inf
        return seconds < self._within and _handicapped(setting, seconds) < to_beat

    def offer(self, setting: Setting, peak: int) -> None:
        if self.wants(setting, (speed := step_speed(setting)).seconds):
            self._best[setting.layout] = Choice(setting, peak, speed)
            times = sorted(choice.speed.seconds for choice in self._best.values())
            self._within = min(self._within, _SLOWEST_LISTED * times[0], *times[self._count - 1 :])

    def listed(self) -> list[Choice]:
        """Fastest first. The list leaves out any that is only a little faster than a plainer best."""
        ranked = sorted(self._best.values(), key=lambda choice: choice.speed.seconds)
        costs = [_handicapped(choice.setting, choice.speed.seconds) for choice in ranked]
        first = costs.index(min(costs)) if costs else 0
        rest = [choice for choice in ranked[first + 1 :] if choice.speed.seconds <= self._within]
        return (ranked[first : first + 1] + rest)[: self._count]


class Search:
    """Searches the parallel degrees, the schedule and its chunks, the memory options and the micro-batch.

    It goes by the realistic rates. The best case would favour layouts that only just hide their transfers.
    """

    def __init__(self, base: Setting, cluster: Cluster) -> None:
        gpu = base.gpu.in_nodes_of(cluster.devices_per_node)
        self.base, self.cluster = replace(base, gpu=gpu, realistic=True), cluster

    def fastest(self, count: int, within: float = math.inf) -> list[Choice]:
        """The best fitting choice for each layout, if it takes under `within` seconds.

        Playing a schedule is dear, so lower bounds rule most candidates out. Recomputation only adds work,
        and ZeRO's later stages and offload only add transfers. So they are tried only on what is too large.
        """
        ranking, too_large, numbers = _Ranking(count, within), [], itertools.count()
        queue: list[tuple[float, int, Setting]] = []

        def enqueue(settings: Iterator[Setting]) -> None:
            for each in settings:
                heapq.heappush(queue, (least_seconds(each, equal_stages=True), next(numbers), each))

        enqueue(self._candidates())
        while queue:
            least, _, setting = heapq.heappop(queue)
            if ranking.wants(setting, least) and ranking.wants(setting, least := least_seconds(setting)):
                if peak := self._peak_that_fits(setting):
                    ranking.offer(setting, peak)
                    continue
                too_large.append((least, setting))
                if setting.parallel.recompute == "none":
                    enqueue(_recomputing(setting))
        for least, plain in sorted(too_large, key=lambda candidate: candidate[0]):
            if ranking.wants(plain, least):
                self._try_savings(plain, ranking)
        return ranking.listed()

    def leanest(self) -> Choice | None:
        """Whether it fits or not. There is none if no layout uses all the devices."""
        peaks = [(peak, each) for peak, host, each in self._lean if fits(host, self.cluster.host_memory)]
        return self.judge(min(peaks, key=lambda each: each[0])[1]) if peaks else None

    def host_memory_to_fit(self) -> int | None:
        """The least that a rank would offload in a layout that fits the devices, if any does."""
        return min(
            (host for peak, host, _ in self._lean if fits(peak, self.cluster.device_memory)), default=None
        )

    @cached_property
    def _lean(self) -> list[tuple[int, int, Setting]]:
        """The candidates with full recomputation, each after its `_needs`."""
        plain = [each for setting in self._candidates() for each in _recomputing(setting, ["full"])]
        settings = plain + [_with(setting, Zero(3, None, on)) for setting in plain for on in (False, True)]
        return [(*_needs(setting), setting) for setting in settings]

    def judge(self, setting: Setting) -> Choice:
        return Choice(setting, _needs(setting)[0], step_speed(setting))

    def _peak_that_fits(self, setting: Setting) -> int | None:
        peak, offloaded = _needs(setting)
        does_fit = fits(peak, self.cluster.device_memory) and fits(offloaded, self.cluster.host_memory)
        return peak if does_fit else None

    def _try_savings(self, plain: Setting, ranking: "_Ranking") -> None:
        if not fits(_needs(_with(plain, Zero(3, None, True)))[0], self.cluster.device_memory):
            return  # The activations are too large.
        settled: list[Zero] = []  # Each fits or is too slow, so one that only adds to it is of no use.
        for zero in self._savings(plain.layout):
            if any(
                z.ranks == zero.ranks and z.stage <= zero.stage and z.offload <= zero.offload for z in settled
            ):
                continue
            if not ranking.wants(setting := _with(plain, zero), least_seconds(setting)):
                settled.append(zero)
            elif peak := self._peak_that_fits(setting):
                settled.append(zero)
                ranking.offer(setting, peak)

    def _savings(self, layout: Layout) -> list[Zero]:
        """Plainest first. The state is divided among all replicas, or among those of a node."""
        replicas = layout.size(*REPLICAS)
        near = math.gcd(
            replicas, fewest_in_a_node(layout.members(0, *REPLICAS), self.cluster.devices_per_node)
        )
        spans = [None, near] if 1 < near < replicas else [None]
        # Under offload, stages 1 and 2 are the same.
        options = itertools.product((False, True), (2, 3), spans)
        return [Zero(stage, ranks, offload) for offload, stage, ranks in options if offload or replicas > 1]

    def _layouts(self) -> Iterator[Layout]:
        """Yields each layout that uses the whole cluster. A new axis is enumerated here."""
        (devices, _, per_node, _), experts = self.cluster, self.base.spec.config.experts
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
        """None of them recomputes or offloads, and all have ZeRO stage 1."""
        base, seq_len = self.base, self.base.spec.seq_len
        sizes = _divisors(
            base.global_batch, _MOST_TOKENS_AT_ONCE * self._most_context_ranks() // seq_len or 1
        )
        sizes = [size for size in sizes if size & (size - 1) == 0 or size == base.micro_batch]
        for layout, sequence in itertools.product(self._layouts(), (False, True)):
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
        for name, chunks in schedules:
            options = {"sequence": sequence, "schedule": name, "chunks": chunks, "recompute": "none"}
            options |= _as_keys(Zero())
            parallel = self.base.parallel.model_copy(update=layout.degrees | options)
            if not parallel.obstacle(self.base.spec.config):
                yield parallel, parallel.pipeline_schedule.least_micro_batches


def as_typed(value: object) -> str:
    """A setting's value as one writes it in an override."""
    return "null" if value is None else str(value).lower()


def _recomputing(setting: Setting, options: Sequence[str | int] = _RECOMPUTE) -> Iterator[Setting]:
    for option in options:
        has_nothing_to_defer = setting.schedule.defers_weights and option == "full"
        if not has_nothing_to_defer:
            yield replace(setting, parallel=setting.parallel.model_copy(update={"recompute": option}))


def _handicapped(setting: Setting, seconds: float) -> float:
    return seconds * _PER_ZERO_STAGE ** (setting.parallel.zero - 1) * _FOR_OFFLOAD**setting.parallel.offload


def _as_keys(zero: Zero) -> dict[str, Any]:
    return {"zero": zero.stage, "zero_ranks": zero.ranks, "offload": zero.offload}


def _with(setting: Setting, zero: Zero) -> Setting:
    return replace(setting, parallel=setting.parallel.model_copy(update=_as_keys(zero)))


def _needs(setting: Setting) -> tuple[int, int]:
    """Returns the highest peak memory of any pipeline rank, and the most that any offloads.

    Of ranks that hold the same, the first or the last has the most activations in flight.
    """
    alike = defaultdict(list)
    for rank, share in enumerate(setting.shares):
        alike[share.contents].append(rank)
    telling = {rank for found in alike.values() for rank in (found[0], found[-1])}
    memories = [rank_memory(setting, rank) for rank in telling]
    return max(each.peak for each in memories), max(each.offloaded for each in memories)


def _divisors(number: int, at_most: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, at_most) + 1) if number % divisor == 0]
