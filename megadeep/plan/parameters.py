"""Exact parameter counts, from the description's tensors."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from megadeep.config.layout import EXPERT_REPLICAS, REPLICAS, Axis, Layout
from megadeep.config.zero import Zero
from megadeep.description.tensors import TensorSpec
from megadeep.model.spec import ModelSpec
from megadeep.plan.contents import Contents, CutModel, Layer
from megadeep.plan.setting import OptimizerNeeds

Holders = tuple[Axis, ...]
HOLDERS = REPLICAS, EXPERT_REPLICAS  # of the dense parameters, and of the routed experts


class Parameters(NamedTuple):
    """Counts on the fullest rank of a tensor group."""

    total: int = 0
    low_precision: int = 0  # These take the GEMMs' dtype.
    frozen: int = 0  # A router's balance has no gradient either, but is not frozen.
    # The rest count only what trains.
    trained: int = 0
    trained_low_precision: int = 0
    unsplit: int = 0  # Every tensor rank has a copy of these.
    matrices: int = 0  # of the layers
    low_precision_matrices: int = 0
    fp8: int = 0  # Frozen or not, these have two FP8 copies in that precision.

    def plus(self, other: "Parameters", times: int = 1) -> "Parameters":
        return Parameters(*(own + times * theirs for own, theirs in zip(self, other, strict=True)))

    def share(self, zero: Zero, layout: Layout, axes: Holders) -> "Parameters":
        """The part of them that one of their replicas owns."""
        ranks = zero.dividing(layout.size(*axes))
        return Parameters(*(count // ranks for count in self))

    def read_by_update(self, optimizer: OptimizerNeeds) -> int:
        """The bytes of their master weights, their gradients and the optimizer's state."""
        return 4 * (2 * self.trained + self.states(optimizer))

    def states(self, optimizer: OptimizerNeeds) -> int:
        """The fp32 values that the optimizer keeps for them, besides the weights."""
        return optimizer.matrix_states * self.matrices + optimizer.other_states * (
            self.trained - self.matrices
        )


def weight_bytes(count: int, low_precision: int, bf16: bool) -> int:
    """The size of `count` weights, of which `low_precision` take the GEMMs' dtype."""
    return 4 * count - 2 * low_precision * bf16


def parameter_count(spec: ModelSpec) -> int:
    return whole_parameters(CutModel(spec)).total


def whole_parameters(model: CutModel) -> Parameters:
    return held_parameters((model.whole(0),), Layout())


@lru_cache(4096)
def held_parameters(
    stages: tuple[Contents, ...], layout: Layout, holders: Holders | None = None
) -> Parameters:
    """Counts the parameters of a rank that holds these stages, which share one token embedding.

    With `holders`, it counts only those whose optimizer state is divided along these axes.
    """
    tables = {tensor for stage in stages for tensor in (stage.table, stage.head) if tensor}
    others = [*tables, *(tensor for stage in stages for tensor in stage.others)]
    held = count_tensors([] if holders == EXPERT_REPLICAS else others, layout)
    for layer, kept, recomputed in (run for stage in stages for run in stage.runs):
        held = held.plus(layer_parameters(layer, layout, holders), kept + recomputed)
    return held


@lru_cache(4096)
def owned_parameters(stages: tuple[Contents, ...], layout: Layout, zero: Zero) -> Parameters:
    """Counts those of the `held_parameters` whose optimizer state the rank has."""
    dense, routed = (held_parameters(stages, layout, axes).share(zero, layout, axes) for axes in HOLDERS)
    return dense.plus(routed)


@lru_cache(4096)
def layer_parameters(layer: Layer, layout: Layout, holders: Holders | None = None) -> Parameters:
    total = Parameters()
    for tensor, copies in _held_tensors(layer, layout.size("expert")):
        if holders in (None, _holders_of(tensor)):
            total = total.plus(_count_in(layer, tensor, layout), copies)
    return total


@lru_cache(4096)
def pooled_in_layer(layer: Layer, layout: Layout, zero: Zero, holders: Holders) -> Parameters:
    """Those of the `layer_parameters` whose gradients or weights take a place in a pool."""
    total = Parameters()
    for tensor, copies in _held_tensors(layer, layout.size("expert")):
        if holders == _holders_of(tensor) and tensor.is_pooled(zero, layout.size(*holders)):
            total = total.plus(_count_in(layer, tensor, layout), copies)
    return total


def _count_in(layer: Layer, tensor: TensorSpec, layout: Layout) -> Parameters:
    counted = count_tensors([tensor], layout)
    names = (each.name for part in layer.spec.parts if part.takes_fp8 for each in part.tensors)
    return (
        counted._replace(fp8=counted.total) if tensor.kind == "matrix" and tensor.name in names else counted
    )


def count_tensors(tensors: Iterable[TensorSpec], layout: Layout) -> Parameters:
    total, ranks = Parameters(), layout.size("tensor")
    for tensor in tensors:
        low, matrix = tensor.low_precision, tensor.is_layer_matrix
        trained = (True, low, tensor.split is None, matrix, matrix and low) if tensor.trains else ()
        counted = Parameters(1, low, tensor.is_frozen, *trained)
        total = total.plus(counted, len(tensor.span(ranks - 1, ranks)))
    return total


def trained_matrices(stages: Sequence[Contents], layout: Layout) -> dict[Holders, Counter[tuple[int, int]]]:
    """The layers' whole matrices by the axes whose ranks have pieces of them, counted by sides in order."""
    found: dict[Holders, Counter[tuple[int, int]]] = defaultdict(Counter)
    for layer, kept, recomputed in (run for stage in stages for run in stage.runs):
        for tensor, copies in _held_tensors(layer, layout.size("expert")):
            if tensor.is_layer_matrix and tensor.trains:
                axes: Holders = (*_holders_of(tensor), "tensor") if tensor.split else _holders_of(tensor)
                found[axes][min(tensor.shape), max(tensor.shape)] += copies * (kept + recomputed)
    return found


def routed_matrices(layer: Layer, layout: Layout) -> int:
    """How many of the routed experts' matrices in one layer a rank trains."""
    held = _held_tensors(layer, layout.size("expert"))
    return sum(copies for each, copies in held if each.expert == 0 and each.is_layer_matrix and each.trains)


def _holders_of(tensor: TensorSpec) -> Holders:
    return REPLICAS if tensor.expert is None else EXPERT_REPLICAS


@lru_cache(1024)
def _held_tensors(layer: Layer, expert_ranks: int) -> list[tuple[TensorSpec, int]]:
    """Each with its number of copies. The first expert stands for all that a rank holds."""
    tensors = layer.tensors
    experts = len({tensor.expert for tensor in tensors} - {None}) // expert_ranks
    return [(each, 1 if each.expert is None else experts) for each in tensors if not each.expert]
