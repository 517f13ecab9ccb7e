"""The kernels and tensor-parallel collectives of one micro-batch's passes, timed by `hardware`.

It is arithmetic on what `benchmarks.dry_run` traces, and a test holds the two together.
"""

from dataclasses import dataclass, replace
from functools import cache

from megadeep.model.cuts import StagePlan, streams_crossing
from megadeep.plan import hardware
from megadeep.plan.setting import Setting
from megadeep.rules import Depth


@dataclass(frozen=True, slots=True)
class Work:
    seconds: float = 0.0  # of the GPU
    launches: float = 0.0

    def __add__(self, other: "Work") -> "Work":
        return Work(self.seconds + other.seconds, self.launches + other.launches)

    def __mul__(self, times: float) -> "Work":
        return Work(self.seconds * times, self.launches * times)


_NONE = Work()


@dataclass(frozen=True, slots=True)
class Passes:
    forward: Work = _NONE
    backward: Work = _NONE
    weights: Work = _NONE  # the GEMMs of the weights' gradients
    hidden: float = (
        0.0  # seconds of `backward`'s collectives that run beside `weights`, unless that is deferred
    )

    def __add__(self, other: "Passes") -> "Passes":
        works = self.forward + other.forward, self.backward + other.backward, self.weights + other.weights
        return Passes(*works, self.hidden + other.hidden)

    def __mul__(self, times: float) -> "Passes":
        return Passes(self.forward * times, self.backward * times, self.weights * times, self.hidden * times)

    @property
    def undeferred(self) -> "Passes":
        return Passes(self.forward, self.backward + self.weights + Work(-self.hidden))

    @property
    def recomputed(self) -> "Passes":
        return self.undeferred + Passes(backward=self.forward)


class Parts:
    """What stages are made of. They depend on neither the pipeline nor the data ranks."""

    def __init__(self, setting: Setting) -> None:
        self.layers = {depth: _layer(setting, depth) for depth in setting.spec.config.stacks}
        self.lookup, self.head, self.replayed = _lookup(setting), _head(setting), setting.cuda_graphs
        gather = _NONE if setting.parallel.sequence else _collective(setting, 4)
        transfer = gather + Work(launches=2)
        self.transfers = Passes(transfer, transfer)  # of a stream and of its gradient
        self.stream_elements = setting.held_tokens * setting.spec.config.hidden
        self._stage = cache(self._add_up)

    def of_stage(self, setting: Setting, plan: StagePlan) -> Passes:
        held = tuple((depth, len(span), setting.recomputed(span)) for depth, span in plan.layers.items())
        lookups = sum(span.start == 0 for span in plan.layers.values())
        return self._stage(
            held,
            lookups,
            plan.last,
            any(streams_crossing(setting.spec, plan)),
            setting.schedule.defers_weights,
        )

    def _add_up(
        self, held: tuple[tuple[Depth, int, int], ...], lookups: int, last: bool, linked: bool, defers: bool
    ) -> Passes:
        passes = Passes()
        for depth, count, recomputed in held:
            layer = self.layers[depth]
            passes += (layer if defers else layer.undeferred) * (
                count - recomputed
            ) + layer.recomputed * recomputed
        if self.replayed:
            copies = _moving(16 * self.stream_elements, 4)  # into the graphs' own tensors, and out of them
            passes = Passes(_replayed(passes.forward), _replayed(passes.backward), _replayed(passes.weights))
            passes += Passes(copies, copies)
        return passes + self.lookup * lookups + self.head * last + self.transfers * linked


def _replayed(work: Work) -> Work:
    return Work(work.seconds, hardware.graph_seconds(work.launches) / hardware.HOST_SECONDS_PER_LAUNCH)


def _layer(setting: Setting, depth: Depth) -> Passes:
    config, tensor = setting.spec.config, setting.parallel.tensor
    queries, keys = config.attention_width // tensor, config.key_heads * config.head_width // tensor
    inner = config.ffn_width // tensor
    raised = inner * (2 if config.activation == "swiglu" else 1)
    # The activation's backward pass also computes its output again.
    activation = _elementwise(setting, raised + inner, 2 * (raised + inner))
    layer = _sublayer(setting, raised, inner) + activation
    layer += _sublayer(setting, queries + 2 * keys, queries)
    layer += _attention(setting, queries, keys, causal=depth.stack == "decoder")
    if config.positions == "rope":
        layer += _elementwise(setting, 2 * (queries + keys), 0)
    if depth.has_cross_attention:
        layer += _sublayer(setting, queries, queries) + _linear(setting, config.hidden, 2 * keys)
        layer += _attention(setting, queries, keys, causal=False) + Passes(backward=_moving(0, 3))
        layer += Passes(
            backward=_moving(18 * setting.tokens * config.hidden, 3, False)
        )  # the encoder's gradient
    return layer


def _sublayer(setting: Setting, first_outputs: int, second_inputs: int) -> Passes:
    """Its two linear layers, their collectives, and its residual connection."""
    hidden = setting.spec.config.hidden
    first, second = _linear(setting, hidden, first_outputs), _linear(setting, second_inputs, hidden)
    bias_sum = Passes(backward=_moving(0, setting.spec.config.bias))
    return first + second + bias_sum + _split(setting, first) + _residual(setting)


def _linear(setting: Setting, inputs: int, outputs: int) -> Passes:
    tokens, narrow = setting.tokens, setting.gemm_bytes

    def gemm(bytes_per_weight: int) -> Work:
        moved = narrow * tokens * (inputs + outputs) + bytes_per_weight * inputs * outputs
        flops, side = 2 * tokens * inputs * outputs, min(tokens, inputs, outputs)
        return Work(hardware.gemm_seconds(flops, moved, side, setting.bf16), 1)

    return Passes(gemm(narrow), gemm(narrow), gemm(8))


def _split(setting: Setting, first: Passes) -> Passes:
    """A sublayer's collectives. Those of its first linear layer's backward pass run beside that's GEMMs."""
    if not setting.parallel.sequence:
        all_reduce = _collective(setting, 2 * setting.gemm_bytes)
        return Passes(all_reduce, all_reduce, hidden=min(all_reduce.seconds, first.weights.seconds))
    half = _collective(setting, setting.gemm_bytes)
    backward = half * 3 + Work(-min(half.seconds, first.backward.seconds))
    return Passes(half * 2, backward, hidden=min(half.seconds, first.weights.seconds))


def _collective(setting: Setting, bytes_per_element: int) -> Work:
    """A gather or a scatter of a micro-batch's stream. An all-reduce sends twice as much."""
    tensor, size = setting.parallel.tensor, bytes_per_element * setting.tokens * setting.spec.config.hidden
    return Work(hardware.ring_seconds(size * (tensor - 1) / tensor, tensor, tensor), 1) * (tensor > 1)


def _attention(setting: Setting, queries: int, keys: int, causal: bool) -> Passes:
    config, tokens = setting.spec.config, setting.tokens
    flops = 4 * tokens * setting.spec.seq_len * queries / (2 if causal else 1)
    moved = 2 * setting.gemm_bytes * tokens * (queries + keys)
    forward, backward = (
        Work(hardware.attention_seconds(more * flops, times * moved, config.head_width, setting.bf16), 1)
        for more, times in ((1, 1), (hardware.ATTENTION_BACKWARD, 2))
    )
    passes = Passes(forward, backward) + _elementwise(setting, 0, 2 * (queries + 2 * keys))  # packs gradients
    if config.qk_norm:  # Their results are packed again, as are their gradients.
        packing = _moving(2 * setting.gemm_bytes * tokens * (queries + 2 * keys), 1, False)
        passes += _plain_norm(setting, tokens * queries) + _plain_norm(setting, tokens * keys)
        passes += Passes(packing, packing)
    return passes


def _residual(setting: Setting) -> Passes:
    rule, elements = setting.spec.rule, setting.held_tokens * setting.spec.config.hidden
    plain_norms, add = _plain_norm(setting, elements), _moving(10 * elements, 1, False)
    if setting.native and rule.stream_norm:
        fused = _moving(elements * (8 + 3 * setting.gemm_bytes), 1)
        return Passes(fused, fused) + plain_norms * rule.input_norm
    return Passes(add, add) * 2 + plain_norms * (rule.input_norm + bool(rule.stream_norm))


def _plain_norm(setting: Setting, elements: int) -> Passes:
    """In fp32, between two casts. A LayerNorm is one operator, and an RMSNorm is a formula of many."""
    if setting.spec.config.norm == "layernorm":
        return Passes(_moving(14 * elements, 2, False), _moving(18 * elements, 4, False))
    return Passes(_moving(36 * elements, 8, False), _moving(95 * elements, 18, False))


def _elementwise(setting: Setting, forward: int, backward: int) -> Passes:
    """A fused kernel that reads and writes so many values for each token. PyTorch would take several."""
    kernels, size = 1 if setting.native else 3, setting.tokens * setting.gemm_bytes
    return Passes(_moving(size * forward, bool(forward)), _moving(size * backward, bool(backward))) * kernels


def _moving(moved: float, launches: int, vectorised: bool = True) -> Work:
    return Work(hardware.memory_seconds(moved / max(launches, 1), vectorised), 1) * launches


def _lookup(setting: Setting) -> Passes:
    """Its gradient is a whole table, which is cleared and then added."""
    stream, table = (4 * setting.spec.config.hidden * rows for rows in (setting.tokens, setting.table_rows))
    forward = _moving(6 * stream, 4, False) + _collective(setting, 8)
    return Passes(forward, _moving(4 * table + 2 * stream, 4))


def _head(setting: Setting) -> Passes:
    config, rows = setting.spec.config, setting.table_rows
    linear, logits = _linear(setting, config.hidden, rows), setting.tokens * rows * setting.gemm_bytes
    loss = Passes(_moving(logits, 1), _moving(2 * logits, 1)) * (1 if setting.native else 12)
    rounding = _moving(6 * rows * config.hidden, config.tie_embeddings and setting.bf16, False)
    by_token = Passes(_moving(0, 25) + rounding, _moving(0, 15))
    return (linear + loss + by_token + replace(_split(setting, linear), forward=_NONE)).undeferred
