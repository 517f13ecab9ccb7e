"""What a rank does once in a step: it sums the gradients, updates its weights, and gathers the others'."""

from functools import lru_cache
from typing import NamedTuple

from megadeep.config.layout import EXPERT_REPLICAS, REPLICAS, Layout
from megadeep.config.zero import Zero
from megadeep.description.kernels import moving
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Exchange, Kernel, Work
from megadeep.model.cuts import token_holders
from megadeep.optim.buckets import plan_buckets
from megadeep.plan.contents import Contents
from megadeep.plan.parameters import (
    HOLDERS,
    Holders,
    Parameters,
    count_tensors,
    held_parameters,
    layer_parameters,
    owned_parameters,
    pooled_in_layer,
    routed_matrices,
    trained_matrices,
    weight_bytes,
)
from megadeep.plan.setting import OptimizerNeeds, Setting
from megadeep.rules import Depth

_NEWTON_SCHULZ_STEPS = 5
# Bytes moved for each element that a rank owns, with the norm and the rounding of the masters: by an update
# in place and by one of whole matrices. Each state adds a read and a write.
_BYTES_IN_PLACE, _BYTES_IF_WHOLE, _BYTES_PER_STATE = 24, 72, 8
_LAUNCHES = 10  # and one for each bucket
_UNBUCKETED_BUFFERS = 3


class Buffer(NamedTuple):
    """The bytes that cross one group of replicas in one collective."""

    holders: Holders
    weights: int
    gradients: int
    summed: (
        int  # the gradients' whole size, also where they are pooled, for the sum over `zero_ranks`' copies
    )


class Bucket(NamedTuple):
    """The buffers that travel together. `layers` is how many layers they belong to."""

    layers: int
    buffers: list[Buffer]


def rank_buckets(setting: Setting, rank: int) -> tuple[list[list[Bucket]], list[Bucket]]:
    """The buckets of each chunk in the order of the forward pass, and those of all tensors outside them.

    They hold what travels once a step. `pools` counts what travels in every pass.
    """
    layout, share, zero = setting.layout, setting.shares[rank], setting.zero
    planned = plan_buckets(share.plans, layout.size(*REPLICAS))
    if not planned:
        return [[] for _ in share.plans], []
    left = {axes: held_parameters(share.contents, layout, axes) for axes in HOLDERS}

    def buffer(axes: Holders, held: Parameters, parts: int = 1, pooled: Parameters | None = None) -> Buffer:
        reduced = held.plus(pooled, -1) if pooled else held
        gathered = reduced if zero.stage == 3 else held
        weights = weight_bytes(gathered.trained, gathered.trained_low_precision, setting.bf16)
        return Buffer(axes, weights // parts, 4 * reduced.trained // parts, 4 * held.trained // parts)

    def bucket(depth: Depth, layers: range, head: list[TensorSpec]) -> Bucket:
        buffers, runs = [], setting.model.count(depth, layers)
        for axes in HOLDERS:
            held, pooled = count_tensors(head * (axes == REPLICAS), layout), Parameters()
            for layer, count, _ in runs:
                one = layer_parameters(layer, layout, axes)
                matrices = Parameters(trained=one.matrices, trained_low_precision=one.low_precision_matrices)
                held = held.plus(matrices, count)
                pooled = pooled.plus(pooled_in_layer(layer, layout, zero, axes), count)
            left[axes] = left[axes].plus(held, -1)
            buffers.append(buffer(axes, held, pooled=pooled))
        return Bucket(len(layers), buffers)

    chunks = []
    for plan, stage in zip(share.plans, share.contents, strict=True):
        own = [
            (depth, layers)
            for depth, span in plan.layers.items()
            for stack, layers, _ in planned
            if stack == depth.stack and layers[0] in span
        ]
        head = [stage.head] if stage.head and stage.head != stage.table else []  # It joins the last layers.
        head *= not zero.pools_gradients(layout.size(*REPLICAS))
        chunks.append([bucket(*each, head * (each is own[-1])) for each in own])
    rest = [buffer(REPLICAS, left[REPLICAS], _UNBUCKETED_BUFFERS)] * _UNBUCKETED_BUFFERS
    return chunks, [Bucket(0, [*rest, buffer(EXPERT_REPLICAS, left[EXPERT_REPLICAS])])]


def table_holders(setting: Setting) -> tuple[list[int], int]:
    """The pipeline ranks that sum the token table's gradient, and the bytes of the part that a rank owns."""
    holders = token_holders(setting.spec, [share.plans for share in setting.shares])
    trained = count_tensors([setting.spec.token_table], setting.layout).trained
    owned = 4 * trained // setting.zero.dividing(setting.layout.size(*REPLICAS))
    return holders if trained and holders[1:] else [], owned


@lru_cache(1024)
def update_work(
    stages: tuple[Contents, ...],
    layout: Layout,
    zero: Zero,
    optimizer: OptimizerNeeds,
    bf16: bool,
    buckets: int,
) -> Work:
    """Returns the work of the update: from the summed gradients to the new weights that the rank owns."""
    owned = owned_parameters(stages, layout, zero)
    moved = _BYTES_IN_PLACE * owned.trained + _BYTES_PER_STATE * owned.states(optimizer)
    moved += (_BYTES_IF_WHOLE - _BYTES_IN_PLACE) * owned.matrices * optimizer.whole_matrices
    evening_out = Exchange("all-reduce", ("tensor",), 4 * owned.unsplit)
    work: Work = (evening_out, *moving("update", moved, _LAUNCHES + buckets))
    return work + _whole_matrix_work(stages, layout, zero, bf16) * optimizer.whole_matrices


def _whole_matrix_work(stages: tuple[Contents, ...], layout: Layout, zero: Zero, bf16: bool) -> Work:
    """The ranks that hold parts of the matrices share them out, orthogonalise them, and send them back."""
    work: list[Kernel | Exchange] = []
    for axes, matrices in trained_matrices(stages, layout).items():
        tensor = layout.size("tensor") if "tensor" in axes else 1
        ranks, elements = zero.dividing(layout.size(*axes) // tensor) * tensor, 0
        for (short, long), count in matrices.items():
            flops = -(-count // ranks) * (4 * short * short * long + 2 * short**3)
            product = Kernel("Newton-Schulz", "", "gemm", 0, flops / 3, short, bf16)
            work += [product] * 3 * _NEWTON_SCHULZ_STEPS
            elements += count * short * long
        size = (2 if bf16 else 4) * elements // ranks
        if EXPERT_REPLICAS[0] in axes and ranks > 1:
            size = round(size * (1 - _share_in_place(stages, layout, zero)) / (1 - 1 / ranks))
        work += [Exchange("all-to-all", axes, size, neighbours=ranks)] * 2
    return tuple(work)


def _share_in_place(stages: tuple[Contents, ...], layout: Layout, zero: Zero) -> float:
    """How much of an expert's matrix lies on the rank that will orthogonalise it.

    A layer has so many that a replica's range of a bucket holds whole ones, unless tensor ranks
    split them.
    """
    layers = (run.layer for stage in stages for run in stage.runs)
    matrices = max(routed_matrices(layer, layout) for layer in layers)
    return min(1, matrices / zero.dividing(layout.size(*EXPERT_REPLICAS))) / layout.size("tensor")
