"""The description of a user's class, from a trace of one pass. A checkpoint stores the traces.

So `plan`, the stage cuts and the multipliers treat the class like a built-in one, and nothing has to import
it to read a checkpoint.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from megadeep.description import kernels
from megadeep.description.feed_forward import feed_forward_influences
from megadeep.description.sublayer import ConnectionSpec, Flops, PartSpec
from megadeep.description.tensors import Kind, TensorSpec
from megadeep.description.work import Exchange, Kernel, Passes, Workload
from megadeep.multipliers import Influence
from megadeep.rules import DEFAULT_EPS, Constants, RuleSpec, StackName, StreamNorm


@dataclass(frozen=True)
class OwnTensor:
    """One parameter of a user's module."""

    path: str
    shape: tuple[int, ...]
    kind: Kind
    role: str = "own"  # or "up", "gate" or "down"
    trains: bool = True

    @classmethod
    def of(cls, path: str, shape: tuple[int, ...], is_bias: bool, trains: bool) -> Self:
        kind: Kind = "bias" if is_bias else "vector"
        if len(shape) == 2:
            kind = "matrix"
        elif sum(size > 1 for size in shape) > 1:
            kind = "array"
        return cls(path, shape, kind, trains=trains)

    def described(self, prefix: str) -> TensorSpec:
        stored = self.shape if len(self.shape) in (1, 2) else (math.prod(self.shape),)
        decays = len(self.shape) > 1
        return TensorSpec(
            f"{prefix}.{self.path}", stored, self.role, self.kind, decays=decays, trains=self.trains
        )


@dataclass(frozen=True)
class Trace:
    """What a user's module holds, and what its forward pass did for each token."""

    tensors: tuple[OwnTensor, ...] = ()
    flops: int = 0
    flops_per_score: int = 0  # for each key that a token attends to
    gemms: int = 0  # launches of GEMMs and attention in the whole pass
    launches: int = 0  # of other kernels
    moved: int = 0  # the values that those read and write
    saved: int = 0  # the values that the backward pass needs
    saved_per_score: int = 0
    losses: tuple[str, ...] = ()  # the names that it gave to `add_loss`
    branch_calls: int = 0  # of a residual rule

    def with_roles_of(self, earlier: "Trace") -> "Trace":
        """Returns this trace with the tensor kinds and roles of an earlier one.

        A run keeps the kinds and roles that it began with, as its multipliers follow from them.
        """
        was = {tensor.path: tensor for tensor in earlier.tensors}
        pairs = ((tensor, was.get(tensor.path, tensor)) for tensor in self.tensors)
        return replace(self, tensors=tuple(replace(now, kind=old.kind, role=old.role) for now, old in pairs))


@dataclass(frozen=True)
class RuleTrace:
    """A user's residual rule: what its class declares, and the traces of its instances."""

    stream_norm: StreamNorm | None
    input_norm: bool
    scaled_by_beta: tuple[str, ...]
    constants: dict[StackName, Constants]
    lr_multipliers: dict[StackName, dict[str, float]]
    stream_shape: tuple[int, ...]  # for each token
    traces: tuple[tuple[int, Trace], ...]  # each with the first sublayer that it holds for

    @property
    def spec(self) -> RuleSpec:
        traits = self.stream_norm, self.input_norm, self.scaled_by_beta, DEFAULT_EPS
        return RuleSpec(lambda depth: self.constants[depth.stack], *traits)


@dataclass(frozen=True)
class Traces:
    """The traces of all the user's classes that the `model` section names."""

    branches: dict[str, Trace] = field(default_factory=dict)  # by sublayer: "attn" or "ffn"
    rule: RuleTrace | None = None

    @property
    def losses(self) -> tuple[str, ...]:
        return tuple(sorted({name for trace in self.branches.values() for name in trace.losses}))

    def with_roles_of(self, earlier: "Traces") -> "Traces":
        was = earlier.branches
        pinned = {name: now.with_roles_of(was.get(name, now)) for name, now in self.branches.items()}
        return replace(self, branches=pinned)


@dataclass(frozen=True, eq=False)
class TracedBranchSpec(PartSpec):
    """A user's attention or feed-forward. Every tensor rank holds and computes all of it."""

    trace: Trace

    @property
    def prefix(self) -> str:
        return self.name

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.described, self.trace.tensors))

    def described(self, tensor: OwnTensor) -> TensorSpec:
        return tensor.described(self.prefix)

    def flops(self) -> Flops:
        return Flops(self.trace.flops, self.trace.flops_per_score)

    def passes(self, load: Workload) -> Passes:
        trace, config, passes = self.trace, self.site.config, self._attention(load)
        rest = replace(trace, gemms=trace.gemms - len(passes.forward))
        passes += _traced_passes(self, rest, load, load.tokens, load.bf16)
        if load.splits_tokens:  # It needs all tokens, and the gradient of its output is padded to them.
            size = load.gemm_bytes * load.tokens * config.hidden
            gather, scatter = (Exchange(name, ("tensor",), size) for name in ("all-gather", "reduce-scatter"))
            passes += Passes((gather,), (scatter, *kernels.moving("pad", 3 * size - load.share(size), 2)))
        return passes

    def _attention(self, load: Workload) -> Passes:
        """The kernels whose cost grows with the number of scores."""
        trace, scores, width = self.trace, load.tokens * load.seq_len, self.site.config.head_width
        if not trace.flops_per_score:
            return Passes()
        # A score takes one FLOP for each value of a token's query, key, value and output.
        flops, values = trace.flops_per_score * scores, trace.flops_per_score
        packing = Passes(
            backward=kernels.moving("pack", 3 * load.gemm_bytes * load.tokens * values, 2, False)
        )
        if trace.saved_per_score:  # No kernel fuses it, so two GEMMs write and read all the scores.
            count = scores * trace.saved_per_score
            products = (Kernel("gemm", "", "gemm", load.gemm_bytes * count, flops / 2, width, load.bf16),) * 2
            # A mask and a softmax, which autocast runs in fp32 between two casts.
            softmax = kernels.moving("softmax", (24 if load.bf16 else 16) * count, 1 + 2 * load.bf16, False)
            return Passes(products + softmax, products * 2 + softmax) + packing
        is_causal = self.site.depth.stack == "decoder"
        return kernels.attention(load, flops / (2 if is_causal else 1), values, width) + packing

    def saved(self, load: Workload) -> int:
        """The bytes saved for backward.

        Autocast keeps a rounded copy of the weights for each micro-batch, and of a softmax's result.
        """
        copies = load.bf16 * sum(tensor.numel for tensor in self.tensors if tensor.decays)
        scores = load.tokens * load.seq_len * self.trace.saved_per_score
        return load.gemm_bytes * (load.tokens * self.trace.saved + copies) + (4 + 2 * load.bf16) * scores

    def influences(self) -> dict[str, Influence]:
        roles, stack = {tensor.role for tensor in self.tensors}, self.site.stack
        found = feed_forward_influences(self.name, stack, "gate" in roles) if "down" in roles else {}
        if not any(tensor.kind == "array" for tensor in self.tensors):
            return found
        # AdamW trains an array under any optimizer, so it gets a matrix's rate for AdamW.
        arrays = {f"{group}.array": each for group, each in found.items() if each.muon_rate is not None}
        arrays["branch_arrays"] = stack.any_matrix
        return found | {group: each._replace(muon_rate=None) for group, each in arrays.items()}


@dataclass(frozen=True, eq=False)
class TracedConnectionSpec(ConnectionSpec):
    """A user's residual rule around one sublayer."""

    trace: Trace

    @property
    def branch_calls(self) -> int:
        return self.trace.branch_calls

    @property
    def prefix(self) -> str:
        return f"{self.name}_rule"

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self.described, self.trace.tensors))

    def described(self, tensor: OwnTensor) -> TensorSpec:
        """Describes a tensor of the user's rule. A vector trains like the norms of a built-in rule."""
        found = tensor.described(self.prefix)
        norms = "stream_norm" if self.site.rule.stream_norm or not self.site.rule.input_norm else "input_norm"
        return found if found.kind in ("matrix", "array") else found._replace(role=norms)

    def flops(self) -> Flops:
        return Flops(self.trace.flops)

    def passes(self, load: Workload) -> Passes:
        """Around each call of the branch, its input is rounded, and its output widened and dropped out."""
        config = self.site.config
        elements, launches = load.held_tokens * config.hidden, load.bf16 + 1 + (config.dropout > 0)
        around = kernels.moving("cast", (4 + load.gemm_bytes) * elements * launches, launches, False)
        # The trace had one kernel in place of each call.
        trace, calls = self.trace, self.branch_calls
        rest = replace(trace, launches=trace.launches - calls, moved=trace.moved - 2 * config.hidden * calls)
        return _traced_passes(self, rest, load, load.held_tokens, bf16=False) + Passes(around, around) * calls

    def saved(self, load: Workload) -> int:
        masks = self.branch_calls * self.site.config.hidden * (self.site.config.dropout > 0)
        return load.held_tokens * (4 * self.trace.saved + masks)

    def influences(self) -> dict[str, Influence]:
        has_arrays = any(tensor.kind == "array" for tensor in self.tensors)
        return {"branch_arrays": self.site.stack.any_matrix._replace(muon_rate=None)} if has_arrays else {}


def _traced_passes(
    part: TracedBranchSpec | TracedConnectionSpec, trace: Trace, load: Workload, tokens: int, bf16: bool
) -> Passes:
    """Estimates the passes through a traced module, apart from its attention.

    A trace has only the totals of a forward pass. So each weight is taken to read the same share of the
    tokens, and the backward pass to move 1.5 times the bytes in twice the launches.
    """
    gemms, size = trace.gemms, 2 if bf16 else 4
    shapes = {tensor.path: tensor.shape for tensor in trace.tensors if tensor.kind in ("matrix", "array")}
    trained = {tensor.path for tensor in trace.tensors if load.trains(part.described(tensor))}
    if not (gemms and trace.flops):
        shapes = {}
    elif not shapes:  # It multiplies by something that is no parameter.
        shapes = {"": (part.site.config.hidden,) * 2}
    rows = tokens * trace.flops // max(1, 2 * sum(map(math.prod, shapes.values())))
    moved, others = size * tokens * trace.moved, kernels.moving("own", 0, max(0, gemms - len(shapes)))
    passes = Passes(
        kernels.moving("own", moved, trace.launches) + others,
        kernels.moving("own", 3 * moved // 2, 2 * trace.launches, False) + others * 2,
    )
    for path, shape in shapes.items():
        product = kernels.gemm(rows, math.prod(shape[1:]), shape[0], bf16)
        passes += Passes((product,), (product,) * (1 + (path in trained)))
    for tensor in trace.tensors:  # Autocast rounds the weights, and autograd adds up their gradients.
        numel = math.prod(tensor.shape)
        cast = kernels.moving(
            "cast", 6 * numel, bf16 and (tensor.path in shapes or tensor.kind == "bias"), False
        )
        summing = kernels.moving("sum", size * rows * numel, tensor.kind == "bias" and bool(shapes), False)
        gradient = summing + cast + kernels.moving("accumulate", 12 * numel)
        passes += Passes(cast, gradient * (tensor.path in trained))
    return passes
