"""Exact parameter counts, from the description's tensors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from megadeep.config.layout import Layout
from megadeep.description.tensors import TensorSpec
from megadeep.model.spec import ModelSpec
from megadeep.plan.contents import Contents, CutModel, Layer
from megadeep.plan.setting import OptimizerNeeds


class Parameters(NamedTuple):
    """Counts on the fullest rank of a tensor group."""

    total: int = 0
    low_precision: int = 0  # These take the GEMMs' dtype.
    # The rest count only what trains.
    trained: int = 0
    trained_low_precision: int = 0
    unsplit: int = 0  # Every tensor rank has a copy of these.
    matrices: int = 0  # of the layers
    low_precision_matrices: int = 0

    def plus(self, other: "Parameters", times: int = 1) -> "Parameters":
        return Parameters(*(own + times * theirs for own, theirs in zip(self, other, strict=True)))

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


@lru_cache(1024)
def held_parameters(stages: tuple[Contents, ...], layout: Layout) -> Parameters:
    """Counts the parameters of a rank that holds these stages, which share one token embedding."""
    tables = {tensor for stage in stages for tensor in (stage.table, stage.head) if tensor}
    held = count_tensors([*tables, *(tensor for stage in stages for tensor in stage.others)], layout)
    for layer, kept, recomputed in (run for stage in stages for run in stage.runs):
        held = held.plus(layer_parameters(layer, layout), kept + recomputed)
    return held


@lru_cache(1024)
def layer_parameters(layer: Layer, layout: Layout) -> Parameters:
    return count_tensors(layer.tensors, layout)


def count_tensors(tensors: Iterable[TensorSpec], layout: Layout) -> Parameters:
    total, ranks = Parameters(), layout.size("tensor")
    for tensor in tensors:
        low, matrix = tensor.low_precision, tensor.is_layer_matrix
        trained = (True, low, tensor.split is None, matrix, matrix and low) if tensor.trains else ()
        total = total.plus(Parameters(1, low, *trained), len(tensor.span(ranks - 1, ranks)))
    return total


def trained_matrices(stages: Sequence[Contents]) -> Counter[tuple[bool, int, int]]:
    """The layers' whole matrices, counted by whether tensor ranks split them and by their sides, in order."""
    found = Counter[tuple[bool, int, int]]()
    for layer, kept, recomputed in (run for stage in stages for run in stage.runs):
        for tensor in layer.tensors:
            if tensor.is_layer_matrix and tensor.trains:
                found[tensor.split is not None, min(tensor.shape), max(tensor.shape)] += kept + recomputed
    return found
