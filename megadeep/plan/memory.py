"""An estimate of one rank's peak memory. `benchmarks.memory` and `benchmarks.dry_run` check it."""

from typing import NamedTuple

from megadeep.model.cuts import StagePlan, streams_crossing
from megadeep.plan.parameters import held_parameters, layer_matrices, muon_parameters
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
_MUON_ROUND, _MUON_BYTES_IN_ROUND = 1 << 25, 12  # elements orthogonalised at a time, and their copies


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # temporaries of a layer and of the head, messages between stages, and the process itself
    host_copy: int  # for a background save; without room for it, the save streams
    overhead: int  # the part of `buffers` that no tensor holds

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


def rank_memory(setting: Setting, rank: int, plans: list[StagePlan]) -> Memory:
    """Of pipeline rank `rank`, which holds `plans`."""
    spec, tensor = setting.spec, setting.parallel.tensor
    held = held_parameters(spec, plans, tensor)
    with_muon = muon_parameters(spec, plans) // tensor if setting.muon else 0
    weights = setting.gemm_bytes * held.in_gemms + 4 * held.in_fp32
    moments = 8 * held.total - 4 * with_muon
    optimizer = (moments + 4 * held.in_gemms * setting.bf16) // setting.data
    activations, buffers = _activations(setting, rank, plans), _temporaries(setting, plans)
    # The update's temporaries come once the activations are gone.
    freed = buffers + activations * (not setting.cuda_graphs)
    buffers += max(0, _MUON_BYTES_IN_ROUND * min(_MUON_ROUND, with_muon // setting.data) - freed)
    if setting.on_gpu:
        overhead = max(0, 4 * held.total // setting.data - activations)  # a monitored step copies the masters
        overhead += _GPU_PROCESS + round(_GPU_FRAGMENTED_SHARE * (activations + buffers + overhead))
        overhead += _GPU_ALL_TO_ALL_PEER * min(_PEERS_IN_NODE, setting.data * tensor - 1) * setting.muon
    else:
        layers = [sum(map(len, plan.layers.values())) for plan in plans]
        overhead = _CPU_PROCESS + _CPU_OBJECTS_PER_LAYER * sum(layers)
        overhead += _CPU_NODES_PER_LAYER * setting.schedule.peak_held(rank, _telling_count(setting), layers)
        overhead += weights * (setting.data > 1)  # gloo gathers the weights through a copy
    host_copy = (4 * held.total + moments) // setting.data
    return Memory(weights, 4 * held.total, optimizer, activations, buffers + overhead, host_copy, overhead)


def saved_by_layer(setting: Setting, depth: Depth) -> int:
    """The bytes that one layer keeps of one micro-batch for the backward pass."""
    config, narrow = setting.spec.config, setting.gemm_bytes
    by_offsets = depth.stack == "decoder" and config.head_width in range(8, 193, 8)  # in bf16, without a mask
    split = _saved_by_attention(setting, config.is_masked(depth) and not by_offsets)
    split += _saved_by_attention(setting, masked=True) * depth.has_cross_attention
    split += narrow * config.ffn_width * (2 if config.activation == "swiglu" else 1)
    on_stream = config.hidden * _saved_on_stream(setting) + 8  # with the norm's statistics
    sublayers = depth.sublayers // depth.layers
    return setting.tokens * split // setting.parallel.tensor + setting.held_tokens * sublayers * on_stream


def _saved_by_attention(setting: Setting, masked: bool) -> int:
    """For each token: q, k, v and the output."""
    config, narrow = setting.spec.config, setting.gemm_bytes
    values = 2 * config.attention_width + 2 * config.key_heads * config.head_width
    normed = 4 * (config.attention_width + config.key_heads * config.head_width) * config.qk_norm
    if not setting.on_gpu and not setting.native and setting.bf16:  # It runs on fp32 copies.
        return 4 * values + narrow * config.attention_width + normed
    repeats_keys = setting.on_gpu and config.key_heads < config.heads and (masked or not setting.bf16)
    return narrow * (values + 2 * config.attention_width * repeats_keys) + normed


def _saved_on_stream(setting: Setting) -> int:
    """For each token and hidden dimension of a sublayer: the branch's input, and what the norms keep."""
    config, narrow, rule = setting.spec.config, setting.gemm_bytes, setting.spec.rule
    fused = setting.native and rule.stream_norm is not None
    by_pytorch = (
        8 if config.norm == "rmsnorm" else 4
    )  # its input and, where it is not fused, its scaled input
    saved = narrow + by_pytorch * rule.input_norm + (config.dropout > 0 and not fused)
    if rule.stream_norm == "sum":
        return saved + (narrow if fused else by_pytorch)
    if rule.stream_norm == "skip":  # In fp32, the norm and the branch keep the same input.
        return saved + (4 if fused else by_pytorch) - 4 * (not setting.bf16)
    return saved


def _activations(setting: Setting, rank: int, plans: list[StagePlan]) -> int:
    """At the schedule's fullest moment. CUDA graphs keep each chunk's own fullest for good."""
    schedule, count = setting.schedule, _telling_count(setting)
    saved = [_saved_by_stage(setting, plan) for plan in plans]
    deferred = [_deferred_by_stage(setting, plan) for plan in plans]
    if not setting.cuda_graphs:
        return schedule.peak_held(rank, count, saved, deferred)
    working = saved_by_layer(setting, setting.spec.config.stacks[-1]) + 2 * _stream(setting)
    slots = zip(schedule.in_flight(rank, count), saved, deferred, strict=True)
    return sum(number * (max(before, after) + working) for number, before, after in slots)


def _telling_count(setting: Setting) -> int:
    """Fewer micro-batches, if they would fill the schedule as much."""
    ranks = setting.parallel.pipeline
    return min(setting.micro_batches, 3 * ranks + setting.micro_batches % ranks)


def _stream(setting: Setting) -> int:
    return 4 * setting.held_tokens * setting.spec.config.hidden


def _saved_by_stage(setting: Setting, plan: StagePlan) -> int:
    saved = _stream(setting) * sum(streams_crossing(setting.spec, plan))  # its input and its output
    for depth, layers in plan.layers.items():
        again = setting.recomputed(layers)
        saved += again * _stream(setting) + (len(layers) - again) * saved_by_layer(setting, depth)
        if depth.has_cross_attention:
            saved += setting.tokens * setting.spec.config.hidden * (4 + 2 * setting.bf16)
    return saved


def _deferred_by_stage(setting: Setting, plan: StagePlan) -> int:
    """Each linear layer's input and its output's gradient, for all tokens."""
    if not setting.schedule.defers_weights:
        return 0
    config, values = setting.spec.config, 0
    attention = 2 * config.attention_width + 2 * config.key_heads * config.head_width
    for depth, layers in plan.layers.items():
        split = attention * (1 + depth.has_cross_attention)
        split += config.ffn_width * (3 if config.activation == "swiglu" else 2)
        on_stream = 2 * config.hidden * depth.sublayers // depth.layers
        values += (len(layers) - setting.recomputed(layers)) * (split // setting.parallel.tensor + on_stream)
    return setting.gemm_bytes * setting.tokens * values


def _temporaries(setting: Setting, plans: list[StagePlan]) -> int:
    spec, tensor = setting.spec, setting.parallel.tensor
    depth = spec.config.stacks[-1]
    working = saved_by_layer(setting, depth) * (2 if setting.parallel.recompute_every else 1)
    if setting.bf16 and not setting.on_gpu:  # The GEMMs' operands may be widened.
        working += working + 4 * layer_matrices(spec, depth, tensor) // 3
    working += _STREAMS_IN_TRANSIT * _stream(setting) * (setting.parallel.pipeline > 1)
    rows = setting.table_rows
    if plans[-1].last:
        widened = 4 * (setting.bf16 and not setting.on_gpu)
        working += setting.tokens * rows * (setting.gemm_bytes + widened)
    if any(plan.holds_tokens(spec.config.tie_embeddings) for plan in plans):
        working += 4 * rows * spec.config.hidden  # the lookup's gradient, or a tied head's rounded copy
    return working
