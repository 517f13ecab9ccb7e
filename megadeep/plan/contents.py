"""What each pipeline stage holds, as a few runs of equal layers. No cost here grows with a run's length."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from itertools import accumulate, groupby
from typing import NamedTuple

from megadeep.config.parallel import ParallelConfig
from megadeep.description.feed_forward import RECOMPUTES_UP_EVERY
from megadeep.description.layers import runs_within
from megadeep.description.sublayer import LayerSpec
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Workload
from megadeep.model.cuts import StagePlan, plan_stages, streams_crossing
from megadeep.model.spec import ModelSpec
from megadeep.rules import Depth
from megadeep.schedules.schedule import Schedule


class Layer(NamedTuple):
    """A kind of layer, and the names within it that `train.freeze` matches."""

    spec: LayerSpec
    frozen: frozenset[str]
    recomputes_up: bool = False  # under selective recomputation

    def under(self, load: Workload) -> Workload:
        compiled = load.compiled and self.spec.compiles
        selective = load.selective and not compiled
        up = selective and self.recomputes_up
        return load._replace(frozen=self.frozen, compiled=compiled, selective=selective, recomputes_up=up)

    @property
    def tensors(self) -> list[TensorSpec]:
        tensors = (tensor for part in self.spec.parts for tensor in part.tensors)
        return [
            each._replace(layer=0, trains=each.trains and each.name not in self.frozen) for each in tensors
        ]


class Run(NamedTuple):
    layer: Layer
    kept: int  # layers that keep their activations
    recomputed: int


class Contents(NamedTuple):
    """All that a stage's costs depend on. It is equal for stages that hold the same, so caches take it."""

    runs: tuple[Run, ...]
    others: tuple[TensorSpec, ...]  # outside the layers, but for the token table and the head
    lookups: int  # the stacks that begin here
    table: TensorSpec | None  # the token table, if the stage holds it
    head: TensorSpec | None  # on the last stage; it may be the token table
    hidden: int
    norm: str  # its kind
    streams: tuple[int, int]  # the multiples of `hidden` that enter and leave for each token
    linked: tuple[int, int]  # those of them that come from, or go to, another rank

    @property
    def layers(self) -> int:
        return sum(run.kept + run.recomputed for run in self.runs)


class Share(NamedTuple):
    """What one pipeline rank holds, by chunk."""

    plans: list[StagePlan]
    contents: tuple[Contents, ...]


class CutModel:
    """A model that can be cut into stages for any schedule. It remembers its answers."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._runs = {depth: _runs_with_freezing(spec, depth) for depth in spec.config.stacks}
        self._stages, self._shares = cache(lambda count: plan_stages(spec, count)), cache(self._share_out)
        self.whole, self._tallies = cache(self._whole), cache(self._tally)

    def shares(self, parallel: ParallelConfig) -> list[Share]:
        """Returns what each pipeline rank holds under these settings."""
        selective = parallel.recompute == "selective"
        return self._shares(parallel.pipeline_schedule, parallel.recompute_every, selective)

    def layers(self, depth: Depth, numbers: range) -> Iterator[tuple[range, Layer]]:
        """The given layers of a stack, as runs of equal ones."""
        return runs_within(self._runs[depth], numbers)

    def count(self, depth: Depth, numbers: range, every: int = 0) -> list[Run]:
        """The given layers of a stack by kind, where every n-th is recomputed.

        Dense layers and mixtures may alternate in thousands of runs, so it subtracts running totals.
        """
        found = []
        for layer, tally in self._tallies(depth, every).items():
            (total, again), (earlier, earlier_again) = tally.before(numbers.stop), tally.before(numbers.start)
            if total > earlier:
                found.append(Run(layer, total - earlier - again + earlier_again, again - earlier_again))
        return found

    def _count_selective(self, depth: Depth, numbers: range) -> list[Run]:
        """The layers that run a GEMM again are a kind of their own, as they still keep most activations."""
        found = []
        for layer, others, again in self.count(depth, numbers, RECOMPUTES_UP_EVERY):
            found += [Run(layer, others, 0), Run(layer._replace(recomputes_up=True), again, 0)]
        return [run for run in found if run.kept]

    def _tally(self, depth: Depth, every: int) -> dict[Layer, "_Tally"]:
        runs = defaultdict(list)
        for run, layer in self._runs[depth]:
            runs[layer].append(run)
        return {layer: _Tally(own, every) for layer, own in runs.items()}

    def _whole(self, recompute_every: int) -> Contents:
        return self._contents(self._stages(1)[0], recompute_every, (False, False))

    def _share_out(self, schedule: Schedule, every: int, selective: bool) -> list[Share]:
        plans, shares = self._stages(schedule.stages), []
        for stages in map(schedule.stages_of, range(schedule.ranks)):
            contents = (
                self._contents(plans[n], every, (n - 1 not in stages, n + 1 not in stages), selective)
                for n in stages
            )
            shares.append(Share([plans[n] for n in stages], tuple(contents)))
        return shares

    def _contents(
        self, plan: StagePlan, every: int, remote: tuple[bool, bool], selective: bool = False
    ) -> Contents:
        """`remote` says whether the stages before and after are on other ranks."""
        spec, runs, others = self.spec, [], []
        for depth, held in plan.layers.items():
            runs += self._count_selective(depth, held) if selective else self.count(depth, held, every)
            others += spec.entry_tensors(depth) if held.start == 0 else []
            others += spec.exit_tensors(depth) if held.stop == depth.layers else []
        entering, leaving = streams_crossing(spec, plan)
        return Contents(
            tuple(runs),
            tuple(others),
            sum(held.start == 0 for held in plan.layers.values()),
            spec.token_table if plan.holds_tokens(spec.config.tie_embeddings) else None,
            (spec.head or spec.token_table) if plan.last else None,
            spec.config.hidden,
            spec.config.norm,
            (entering, leaving),
            (entering * remote[0], leaving * remote[1]),
        )


class _Tally:
    """The running totals of one kind of layer in a stack."""

    def __init__(self, runs: list[range], every: int) -> None:
        self._runs, self._every, self._starts = runs, every, [run.start for run in runs]
        self._totals = list(accumulate(map(len, runs), initial=0))
        self._recomputed = list(accumulate(map(self._recomputed_in, runs), initial=0))

    def before(self, number: int) -> tuple[int, int]:
        """How many come before the layer with this number, and how many of those are recomputed."""
        index = max(0, bisect_right(self._starts, number) - 1)
        begun = range(self._starts[index], min(number, self._runs[index].stop))
        return self._totals[index] + len(begun), self._recomputed[index] + self._recomputed_in(begun)

    def _recomputed_in(self, run: range) -> int:
        every = self._every
        return len(range(run.start + -run.start % every, run.stop, every)) if every else 0


def _runs_with_freezing(spec: ModelSpec, depth: Depth) -> list[tuple[range, Layer]]:
    """Cuts the description's runs wherever `train.freeze` treats two neighbours differently."""
    if not spec.freeze:
        return [(run, Layer(layer, frozenset())) for run, layer in spec.layers(depth)]
    alike = _numbers_alike(f"{depth.stack}.layers.", spec.freeze, depth.layers)

    @cache
    def layer_like(number: int, layer: LayerSpec) -> Layer:
        tensors = spec.placed((tensor for part in layer.parts for tensor in part.tensors), depth, number)
        return Layer(layer, frozenset(tensor.local_name for tensor in tensors if not tensor.trains))

    runs, start = [], 0
    for run, layer in spec.layers(depth):
        for kind, members in groupby(layer_like(alike[number], layer) for number in run):
            runs.append((range(start, start := start + sum(1 for _ in members)), kind))
    return runs


def _numbers_alike(prefix: str, globs: tuple[str, ...], count: int) -> list[int]:
    """Maps each layer number to one representative of the numbers that the globs cannot tell from it.

    Matching every name of a million layers would take minutes. But two texts that match the same beginnings
    of a glob still do so when the same digit is added to both, so few numbers have to be matched.
    """
    split = [re.findall(r"\[!?+.[^]]*]|.", glob) for glob in globs]
    beginnings = ["".join(tokens[:length]) for tokens in split for length in range(len(tokens) + 1)]
    examples: dict[tuple[bool, ...], int] = {}

    @cache
    def example(number: int) -> int:
        matches = tuple(fnmatchcase(f"{prefix}{number}", each) for each in beginnings)
        return examples.setdefault(matches, number)

    alike = [0]  # No number begins with 0, so it is no example for others.
    for number in range(1, count):
        alike.append(example(10 * alike[number // 10] + number % 10))
    return alike
