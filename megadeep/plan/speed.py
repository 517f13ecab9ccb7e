"""The bytes that a rank sends in a step, and a rough time for the step, good only for ranking layouts."""

from typing import NamedTuple

from megadeep.model.cuts import StagePlan, head_flops, layer_flops
from megadeep.plan.parameters import held_parameters
from megadeep.plan.setting import Setting

# Assumed for a cluster of H100s with NVLink and 400 Gb/s for each GPU. None of it is measured.
_FLOPS = 450e12
_HOST_SECONDS_PER_SUBLAYER = 350e-6  # to launch its forward and backward passes
_WITHIN_NODE, _BETWEEN_NODES = 300e9, 40e9  # bytes a second
_SECONDS_PER_COLLECTIVE = 15e-6


class Traffic(NamedTuple):
    """Bytes sent in a step, with ring collectives."""

    tensor: int
    pipeline: int
    data: int


def rank_traffic(setting: Setting, plans: list[StagePlan]) -> Traffic:
    config, parallel = setting.spec.config, setting.parallel
    held = held_parameters(setting.spec, plans, parallel.tensor)
    activation = setting.tokens * config.hidden * setting.gemm_bytes
    tensor = _tensor_transfers(setting, plans) * activation * (parallel.tensor - 1) // parallel.tensor
    streams = 0  # each way: activations forward, gradients back
    for plan in plans:
        (first, first_layers), *_ = parts = list(plan.layers.items())
        if first_layers.start or first.has_cross_attention:
            streams += 2 if first.has_cross_attention and first_layers.start else 1
        if not plan.last:
            streams += 2 if parts[-1][0].has_cross_attention else 1
    pipeline = streams * 4 * setting.held_tokens * config.hidden
    weights = setting.gemm_bytes * held.in_gemms + 4 * held.in_fp32
    data = (2 * 4 * held.total + weights) * (setting.data - 1) // setting.data
    return Traffic(setting.micro_batches * tensor, setting.micro_batches * pipeline, data)


def rank_seconds(setting: Setting, plans: list[StagePlan], devices_per_node: int) -> float:
    spec, parallel, traffic = setting.spec, setting.parallel, rank_traffic(setting, plans)
    per_flop = setting.tokens / parallel.tensor / _FLOPS * (1 if setting.bf16 else 8)
    busy = 3 * head_flops(spec) * per_flop * plans[-1].last
    for depth, layers in (part for plan in plans for part in plan.layers.items()):
        launching = _HOST_SECONDS_PER_SUBLAYER * depth.sublayers / depth.layers
        passes = len(layers) + setting.recomputed(layers) / 3
        busy += passes * max(3 * layer_flops(spec, depth) * per_flop, launching)
    busy += _tensor_transfers(setting, plans) * _SECONDS_PER_COLLECTIVE * (parallel.tensor > 1)

    def speed(ranks: int, cards: int) -> float:
        return _WITHIN_NODE if ranks <= devices_per_node else min(_WITHIN_NODE, cards * _BETWEEN_NODES)

    # A ring leaves a node through the network cards of all its members there.
    stage_ranks, ring_cards = parallel.tensor * setting.data, devices_per_node // parallel.tensor
    passes_seconds = setting.micro_batches * busy + traffic.tensor / _WITHIN_NODE
    passes_seconds += traffic.pipeline / speed(stage_ranks * parallel.pipeline, 1)
    return passes_seconds / (1 - setting.bubble) + traffic.data / speed(stage_ranks, ring_cards)


def _tensor_transfers(setting: Setting, plans: list[StagePlan]) -> int:
    """Gathers and scatters of a micro-batch's activation. An all-reduce is one of each."""
    count = 0
    for depth, layers in (part for plan in plans for part in plan.layers.items()):
        per_sublayer = (5 if setting.parallel.sequence else 4) * len(layers) + 2 * setting.recomputed(layers)
        count += per_sublayer * depth.sublayers // depth.layers
    return count
