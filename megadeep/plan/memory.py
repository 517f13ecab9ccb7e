"""An estimate of one rank's peak memory. `benchmarks/memory.py` compares it with measurements."""

from typing import NamedTuple

from megadeep.model.cuts import StagePlan
from megadeep.parallel.layout import padded_rows
from megadeep.plan.parameters import held_parameters, layer_matrices
from megadeep.plan.setting import Setting
from megadeep.rules import Depth

# Measured on a CPU: Python with PyTorch and DeepSpeed, and each layer's modules, records and autograd nodes.
_CPU_PROCESS = 440_000_000
_CPU_OBJECTS_PER_LAYER = 90_000
_CPU_NODES_PER_LAYER = 15_000
# Assumed for a GPU: the CUDA context and NCCL's buffers, and what the caching allocator cannot reuse.
_GPU_PROCESS = 3_000_000_000
_GPU_FRAGMENTED_SHARE = 0.05


class Memory(NamedTuple):
    """In bytes."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    buffers: int  # temporaries of a layer and of the head, messages between stages, and the process itself
    host_copy: int  # for a background save; without room for it, the save streams

    @property
    def peak(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.buffers


def rank_memory(setting: Setting, rank: int, plans: list[StagePlan]) -> Memory:
    """Of pipeline rank `rank`, which holds `plans`."""
    spec, tensor = setting.spec, setting.parallel.tensor
    held = held_parameters(spec, plans, tensor)
    weights = setting.gemm_bytes * held.in_gemms + 4 * held.in_fp32
    optimizer = (8 * held.total + 4 * held.in_gemms * setting.bf16) // setting.data
    flying = list(zip(_in_flight(setting, rank), plans, strict=True))
    activations = sum(count * _saved_by_stage(setting, plan) for count, plan in flying)
    buffers = _temporaries(setting, plans)
    if setting.on_gpu:
        # A monitored step copies the rank's own weights once the activations are gone.
        buffers += max(0, 4 * held.total // setting.data - activations)
        buffers += _GPU_PROCESS + round(_GPU_FRAGMENTED_SHARE * (activations + buffers))
    else:
        for count, plan in flying:
            layers = sum(map(len, plan.layers.values()))
            buffers += layers * (_CPU_OBJECTS_PER_LAYER + count * _CPU_NODES_PER_LAYER)
        buffers += _CPU_PROCESS + weights * (setting.data > 1)  # gloo gathers the weights through a copy
    return Memory(weights, 4 * held.total, optimizer, activations, buffers, 12 * held.total // setting.data)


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
    values = 2 * config.hidden + 2 * config.key_heads * config.head_width
    if not setting.on_gpu and not setting.native and setting.bf16:  # It runs on fp32 copies.
        return 4 * values + narrow * config.hidden
    repeats_keys = setting.on_gpu and config.key_heads < config.heads and (masked or not setting.bf16)
    return narrow * (values + 2 * config.hidden * repeats_keys)


def _saved_on_stream(setting: Setting) -> int:
    """For each token and hidden dimension of a sublayer: the branch's input, and what the norms keep."""
    config, narrow, rule = setting.spec.config, setting.gemm_bytes, setting.spec.config.rule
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


def _in_flight(setting: Setting, rank: int) -> list[int]:
    """For each stage of a rank, the micro-batches that await their backward pass at the fullest moment."""
    return setting.parallel.pipeline_schedule.in_flight(rank, setting.micro_batches)


def _saved_by_stage(setting: Setting, plan: StagePlan) -> int:
    stream, saved = 4 * setting.held_tokens * setting.spec.config.hidden, 0
    for depth, layers in plan.layers.items():
        again = setting.recomputed(layers)
        saved += again * stream + (len(layers) - again) * saved_by_layer(setting, depth)
        if depth.has_cross_attention:
            saved += setting.tokens * setting.spec.config.hidden * (4 + 2 * setting.bf16) + 2 * stream
    return saved + 3 * stream  # DeepSpeed keeps a stage's input twice, and its output.


def _temporaries(setting: Setting, plans: list[StagePlan]) -> int:
    spec, tensor = setting.spec, setting.parallel.tensor
    depth = spec.config.stacks[-1]
    working = saved_by_layer(setting, depth) * (2 if setting.parallel.recompute_every else 1)
    if setting.bf16 and not setting.on_gpu:  # The GEMMs' operands may be widened.
        working += working + 4 * layer_matrices(spec, depth, tensor) // 3
    rows = padded_rows(-(-spec.vocabulary.size // tensor))
    if plans[-1].last:
        widened = 4 * (setting.bf16 and not setting.on_gpu)
        working += setting.tokens * rows * (setting.gemm_bytes + widened)
    if any(plan.holds_tokens(spec.config.tie_embeddings) for plan in plans):
        working += 4 * rows * spec.config.hidden  # the lookup's gradient, or a tied head's rounded copy
    return working
