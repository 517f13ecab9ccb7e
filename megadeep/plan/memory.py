"""An estimate of one rank's peak memory. `benchmarks.memory` measures it on CPUs."""

import math
from functools import lru_cache
from typing import NamedTuple

from megadeep.config.layout import EXPERT_REPLICAS, REPLICAS, STAGE, Axis, Layout, fewest_in_a_node
from megadeep.config.zero import GRADIENT_PLACES, OFFLOAD_STREAMS
from megadeep.description.ends import head_temporaries, saved_by_stack, table_temporaries
from megadeep.description.work import Workload
from megadeep.plan.contents import Contents, Layer
from megadeep.plan.parameters import (
    HOLDERS,
    Parameters,
    held_parameters,
    layer_parameters,
    owned_parameters,
    weight_bytes,
)
from megadeep.plan.pools import Places, places, pooled_parameters
from megadeep.plan.setting import Setting
from megadeep.rules import Depth

# Measured on a CPU: Python with PyTorch and DeepSpeed, and each layer's modules, records and autograd nodes.
_CPU_PROCESS = 440_000_000
_CPU_OBJECTS_PER_LAYER = 90_000
_CPU_NODES_PER_LAYER = 15_000
# Assumed for a GPU: the CUDA context and NCCL's buffers, and what the caching allocator cannot reuse.
_GPU_PROCESS = 3_000_000_000
_GPU_FRAGMENTED_SHARE = 0.05
_GPU_ALL_TO_ALL_PEER, _PEERS_IN_NODE = 450_000_000, 7  # NCCL's buffers; other nodes' peers share theirs
_STREAMS_IN_TRANSIT = 4
_WHOLE_MATRIX_ROUND, _BYTES_IN_ROUND = 1 << 25, 12  # elements gathered at a time, and their copies


class Memory(NamedTuple):
    """One rank's memory, in bytes, by its use."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # temporaries of a layer and of the head, messages between stages, and the process itself
    host_copy: int  # for a background save; without room for it, the save streams
    overhead: int  # the part of `buffers` that no tensor holds
    offloaded: int  # in pinned host memory, beside a GPU's peak

    @property
    def state(self) -> int:
        """What stays from step to step."""
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        return self.state + self.activations + self.buffers


def gpu_peak(setting: Setting, rank: int, state: int, transient: int) -> int:
    """Turns the bytes of a pipeline rank's tensors into its GPU's peak, for `plan` and for the dry run.

    `state` stays from step to step, and `transient` is the most that an ordinary step holds beyond it.
    """
    owned = owned_parameters(setting.shares[rank].contents, setting.layout, setting.zero)
    if setting.zero.offload:  # Each side stream caches its own temporaries, which the passes cannot reuse.
        bucket = rank_state(setting, rank).places.bucket.trained
        in_round = _BYTES_IN_ROUND * min(_WHOLE_MATRIX_ROUND, bucket) * setting.optimizer.whole_matrices
        transient += OFFLOAD_STREAMS * max(in_round, 4 * bucket) + GRADIENT_PLACES * 4 * bucket
    else:
        transient = max(transient, 4 * owned.trained)  # A monitored step copies the masters.
    peers = _all_to_all_peers(setting.layout, setting.optimizer.whole_matrices, setting.devices_per_node)
    fragmented = round(_GPU_FRAGMENTED_SHARE * transient)
    return state + transient + fragmented + _GPU_PROCESS + _GPU_ALL_TO_ALL_PEER * peers


@lru_cache(1024)
def _all_to_all_peers(layout: Layout, whole_matrices: bool, per_node: int) -> int:
    """Each group that makes all-to-alls has its buffers: Muon's, the context ranks', and the experts'."""

    def peers(*axes: Axis) -> int:
        near = fewest_in_a_node(layout.members(0, *axes), per_node) - 1
        return min(_PEERS_IN_NODE, max(near, layout.size(*axes) > 1))

    dense = min(_PEERS_IN_NODE, layout.size(*STAGE) - 1) * whole_matrices + peers("context")
    if layout.size("expert") == 1:
        return dense
    return dense + peers("expert") + peers(*EXPERT_REPLICAS, "tensor") * whole_matrices


def rank_memory(setting: Setting, rank: int) -> Memory:
    """Estimates the memory of pipeline rank `rank`."""
    stages, layout, zero = setting.shares[rank].contents, setting.layout, setting.zero
    owned, state = owned_parameters(stages, layout, zero), rank_state(setting, rank)
    activations, buffers = _activations(setting, rank), _temporaries(setting, stages)
    if setting.optimizer.whole_matrices and not zero.offload:
        freed = buffers + activations * (not setting.uses_graphs)  # The update comes once those are gone.
        buffers += max(0, _BYTES_IN_ROUND * min(_WHOLE_MATRIX_ROUND, owned.matrices) - freed)
    if setting.on_gpu:
        transient = activations + buffers
        overhead = gpu_peak(setting, rank, state.on_device, transient) - state.on_device - transient
    else:
        layers = [stage.layers for stage in stages]
        overhead = _CPU_PROCESS + _CPU_OBJECTS_PER_LAYER * sum(layers)
        overhead += _CPU_NODES_PER_LAYER * setting.schedule.peak_held(rank, _telling_count(setting), layers)
        if zero.dividing(layout.size(*REPLICAS)) > 1:  # gloo works through copies.
            overhead += state.places.gradients or state.weights
    host_copy = 4 * owned.total + 4 * owned.states(setting.optimizer)
    return Memory(*state[:3], activations, buffers + overhead, host_copy, overhead, state.offloaded)


class State(NamedTuple):
    """The bytes that a rank keeps from step to step."""

    weights: int
    gradients: int
    optimizer: int
    offloaded: int  # on the host of a GPU
    places: Places  # which the first three include

    @property
    def on_device(self) -> int:
        return self.weights + self.gradients + self.optimizer


def rank_state(setting: Setting, rank: int) -> State:
    stages, layout, zero, bf16 = setting.shares[rank].contents, setting.layout, setting.zero, setting.bf16
    held, owned = held_parameters(stages, layout), owned_parameters(stages, layout, zero)
    pooled = own_pooled = Parameters()
    for axes in HOLDERS:
        part = pooled_parameters(stages, layout, zero, axes)
        pooled, own_pooled = pooled.plus(part), own_pooled.plus(part.share(zero, layout, axes))
    whole, own_rest = held.plus(pooled, -1), owned.plus(own_pooled, -1)
    used = places(setting, rank, own_rest.read_by_update(setting.optimizer))
    kept = whole if zero.stage == 3 else held
    own_weights = weight_bytes(own_pooled.total, own_pooled.low_precision, bf16) * (zero.stage == 3)
    # fp32 weights are their own masters where both lie together. Those of frozen weights are on the host.
    masters = (owned.trained_low_precision if setting.on_gpu else owned.low_precision) * bf16
    if zero.offload:
        apart = own_rest if zero.stage == 3 else owned
        masters += apart.trained - apart.trained_low_precision * bf16
    resident = (
        weight_bytes(kept.total, kept.low_precision, bf16) + 2 * kept.fp8 * setting.fp8 + used.weights,
        4 * whole.trained + used.gradients,
        used.staging,
    )
    own = own_weights, 4 * own_pooled.trained, 4 * (masters + owned.states(setting.optimizer))
    if zero.offload and setting.on_gpu:
        of_frozen = 4 * (owned.low_precision - owned.trained_low_precision) * bf16
        return State(*resident, sum(own) + of_frozen, used)
    return State(resident[0] + own[0], resident[1] + own[1], resident[2] + own[2], 0, used)


def saved_by_layer(setting: Setting, depth: Depth) -> int:
    """The most bytes that a layer of the stack keeps of one micro-batch for the backward pass."""
    runs = setting.model.whole(0).runs
    return max(_kept(setting.load, layer)[0] for layer, _, _ in runs if layer.spec.depth == depth)


@lru_cache(1024)
def _kept(load: Workload, layer: Layer) -> tuple[int, int, int]:
    """The bytes that a layer saves, that it holds while its weights' gradients wait, and its temporaries."""
    spec, load = layer.spec, layer.under(load)
    return spec.saved(load), spec.deferred(load), spec.temporaries(load)


def _activations(setting: Setting, rank: int) -> int:
    """Returns the bytes of activations at the schedule's peak. CUDA graphs keep each chunk's own peak."""
    schedule, count, stages = setting.schedule, _telling_count(setting), setting.shares[rank].contents
    saved = [_saved_by_stage(setting, stage) for stage in stages]
    deferred = [
        sum(kept * _kept(setting.load, layer)[1] for layer, kept, _ in stage.runs) * schedule.defers_weights
        for stage in stages
    ]
    if not setting.uses_graphs:
        return schedule.peak_held(rank, count, saved, deferred)
    working = _largest_layer(setting, stages) + 2 * _stream(setting)
    slots = zip(schedule.in_flight(rank, count), saved, deferred, strict=True)
    return sum(number * (max(before, after) + working) for number, before, after in slots)


def _telling_count(setting: Setting) -> int:
    """Returns a number of micro-batches, no more than the real one, that reaches the same peak memory."""
    ranks = setting.schedule.ranks
    return min(setting.micro_batches, 3 * ranks + setting.micro_batches % ranks)


def _stream(setting: Setting) -> int:
    return 4 * setting.load.held_tokens * math.prod(setting.spec.stream_shape)


def _largest_layer(setting: Setting, stages: tuple[Contents, ...]) -> int:
    return max(_kept(setting.load, run.layer)[0] for stage in stages for run in stage.runs)


def _saved_by_stage(setting: Setting, stage: Contents) -> int:
    load = setting.load
    saved = 4 * load.held_tokens * stage.hidden * sum(stage.streams)  # its input and its output
    for layer, kept, recomputed in stage.runs:
        saved += kept * _kept(load, layer)[0] + recomputed * _stream(setting)
    stacks = {run.layer.spec.depth for run in stage.runs}
    return saved + sum(saved_by_stack(load, depth, stage.hidden) for depth in stacks)


def _temporaries(setting: Setting, stages: tuple[Contents, ...]) -> int:
    load = setting.load
    layer = _largest_layer(setting, stages)
    recomputed = layer if setting.parallel.recompute_every else 0
    working = layer + recomputed
    if setting.bf16 and not setting.on_gpu:  # The GEMMs' operands may be widened.
        layers = (layer_parameters(run.layer, setting.layout) for stage in stages for run in stage.runs)
        working += working + 4 * max(each.low_precision for each in layers) // 3
    working += _STREAMS_IN_TRANSIT * _stream(setting) * (setting.schedule.ranks > 1)
    # The logits are gone by the time that a layer is recomputed.
    of_ends = max(0, sum(head_temporaries(load, stage.head) for stage in stages if stage.head) - recomputed)
    of_ends += sum(table_temporaries(load, table) for table in {s.table for s in stages} if table)
    # While attention holds other ranks' keys, the layer's feed-forward holds nothing.
    fetched = max(_kept(load, run.layer)[2] for stage in stages for run in stage.runs)
    return working + max(of_ends, fetched - layer // 2)
