"""What a rank does once in a step: it sums the gradients, updates its weights, and gathers the others'."""

from functools import lru_cache
from typing import NamedTuple

from megadeep.config.layout import REPLICAS, STAGE, Axis, Layout
from megadeep.description.kernels import moving
from megadeep.description.work import Exchange, Kernel, Work
from megadeep.model.cuts import token_holders
from megadeep.optim.buckets import plan_buckets
from megadeep.plan.contents import Contents
from megadeep.plan.parameters import (
    count_tensors,
    held_parameters,
    layer_parameters,
    trained_matrices,
    weight_bytes,
)
from megadeep.plan.setting import OptimizerNeeds, Setting

_NEWTON_SCHULZ_STEPS = 5
# Bytes moved for each element that a rank owns, with the norm and the rounding of the masters: by an update
# in place and by one of whole matrices. Each state adds a read and a write.
_BYTES_IN_PLACE, _BYTES_IF_WHOLE, _BYTES_PER_STATE = 24, 72, 8
_LAUNCHES = 10  # and one for each bucket
_UNBUCKETED_BUFFERS = 3


class Bucket(NamedTuple):
    """The bytes that cross the replicas together. `layers` is how many layers they belong to."""

    layers: int
    weights: int
    gradients: int


def rank_buckets(setting: Setting, rank: int) -> tuple[list[list[Bucket]], list[Bucket]]:
    """The buckets of each chunk in the order of the forward pass, and those of all tensors outside them."""
    layout, share, bf16 = setting.layout, setting.shares[rank], setting.bf16
    planned = plan_buckets(share.plans, layout.size(*REPLICAS))
    if not planned:
        return [[] for _ in share.plans], []
    held, chunks = held_parameters(share.contents, layout), []
    weights, gradients = weight_bytes(held.trained, held.trained_low_precision, bf16), 4 * held.trained
    for plan, stage in zip(share.plans, share.contents, strict=True):
        depths, buckets = {depth.stack: (depth, span) for depth, span in plan.layers.items()}, []
        for stack, layers in planned:
            if stack in depths and layers[0] in depths[stack][1]:
                count = low_precision = 0
                for run, layer in setting.model.layers(depths[stack][0], layers):
                    one = layer_parameters(layer, layout)
                    count += len(run) * one.matrices
                    low_precision += len(run) * one.low_precision_matrices
                buckets.append(Bucket(len(layers), weight_bytes(count, low_precision, bf16), 4 * count))
        if stage.head and stage.head != stage.table:  # It travels with the last layers.
            head, last = count_tensors([stage.head], layout), buckets.pop()
            size = weight_bytes(head.trained, head.trained_low_precision, bf16)
            buckets.append(Bucket(last.layers, last.weights + size, last.gradients + 4 * head.trained))
        weights -= sum(bucket.weights for bucket in buckets)
        gradients -= sum(bucket.gradients for bucket in buckets)
        chunks.append(buckets)
    rest = Bucket(0, weights // _UNBUCKETED_BUFFERS, gradients // _UNBUCKETED_BUFFERS)
    return chunks, [rest] * _UNBUCKETED_BUFFERS


def table_holders(setting: Setting) -> tuple[list[int], int]:
    """The pipeline ranks that sum the token table's gradient, and the bytes of the part that a rank owns."""
    holders = token_holders(setting.spec, [share.plans for share in setting.shares])
    trained = count_tensors([setting.spec.token_table], setting.layout).trained
    return holders if trained and holders[1:] else [], 4 * trained // setting.layout.size(*REPLICAS)


@lru_cache(1024)
def update_work(
    stages: tuple[Contents, ...], layout: Layout, optimizer: OptimizerNeeds, bf16: bool, buckets: int
) -> Work:
    """Returns the work of the update: from the summed gradients to the new weights that the rank owns."""
    held, replicas = held_parameters(stages, layout), layout.size(*REPLICAS)
    moved = _BYTES_IN_PLACE * held.trained + _BYTES_PER_STATE * held.states(optimizer)
    moved += (_BYTES_IF_WHOLE - _BYTES_IN_PLACE) * held.matrices * optimizer.whole_matrices
    evening_out = Exchange("all-reduce", ("tensor",), 4 * held.unsplit // replicas)
    work: Work = (evening_out, *moving("update", moved // replicas, _LAUNCHES + buckets))
    return work + _whole_matrix_work(stages, layout, bf16) * optimizer.whole_matrices


def _whole_matrix_work(stages: tuple[Contents, ...], layout: Layout, bf16: bool) -> Work:
    """The ranks that hold parts of the matrices share them out, orthogonalise them, and send them back."""
    work: list[Kernel | Exchange] = []
    matrices = trained_matrices(stages)
    for split in {split for split, _, _ in matrices}:
        axes: tuple[Axis, ...] = STAGE if split else REPLICAS
        ranks, elements = layout.size(*axes), 0
        for (kind, short, long), count in matrices.items():
            if kind == split:
                flops = -(-count // ranks) * (4 * short * short * long + 2 * short**3)
                product = Kernel("Newton-Schulz", "", "gemm", 0, flops / 3, short, bf16)
                work += [product] * 3 * _NEWTON_SCHULZ_STEPS
                elements += count * short * long
        work += [Exchange("all-to-all", axes, (2 if bf16 else 4) * elements // ranks)] * 2
    return tuple(work)
