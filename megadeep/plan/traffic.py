"""The bytes that a rank sends in a step, with ring collectives."""

from itertools import pairwise
from typing import NamedTuple

from megadeep.model.cuts import StagePlan, streams_crossing
from megadeep.plan.parameters import held_parameters, muon_parameters
from megadeep.plan.setting import Setting


class Traffic(NamedTuple):
    tensor: int
    pipeline: int
    data: int


def rank_traffic(setting: Setting, plans: list[StagePlan]) -> Traffic:
    config, parallel = setting.spec.config, setting.parallel
    held, elements = held_parameters(setting.spec, plans, parallel.tensor), setting.tokens * config.hidden
    streams = sum(sum(streams_crossing(setting.spec, plan)) for plan in plans)  # as many arrive as leave
    streams -= sum(2 * streams_crossing(setting.spec, a)[1] for a, b in pairwise(plans) if _follows(a, b))
    gathered = _tensor_transfers(setting, plans) * setting.gemm_bytes + 4 * streams * (not parallel.sequence)
    tensor = gathered * elements * (parallel.tensor - 1) // parallel.tensor
    pipeline = streams * 4 * elements // parallel.tensor
    weights = setting.gemm_bytes * held.in_gemms + 4 * held.in_fp32
    data = (4 * held.total + weights) * (setting.data - 1) // setting.data + 2 * muon_exchange(setting, plans)
    return Traffic(setting.micro_batches * tensor, setting.micro_batches * pipeline, data)


def _follows(stage: StagePlan, other: StagePlan) -> bool:
    """Whether `other` is the next stage, as where DualPipeV turns back."""
    (depth, layers), (next_depth, next_layers) = (
        list(stage.layers.items())[-1],
        next(iter(other.layers.items())),
    )
    if depth == next_depth:
        return layers.stop == next_layers.start
    return layers.stop == depth.layers and next_layers.start == 0


def muon_exchange(setting: Setting, plans: list[StagePlan]) -> int:
    """Each way between the ranks that own a matrix's parts and the one that orthogonalises it."""
    if not setting.muon:
        return 0
    ranks = setting.parallel.tensor * setting.data
    return setting.gemm_bytes * muon_parameters(setting.spec, plans) * (ranks - 1) // ranks**2


def _tensor_transfers(setting: Setting, plans: list[StagePlan]) -> int:
    """Gathers and scatters of a micro-batch's activation. An all-reduce is one of each."""
    count = 0
    for depth, layers in (part for plan in plans for part in plan.layers.items()):
        per_sublayer = (5 if setting.parallel.sequence else 4) * len(layers) + 2 * setting.recomputed(layers)
        count += per_sublayer * depth.sublayers // depth.layers
    return count
