"""Where each tensor of a deeper model comes from. docs/growing.md gives the reasoning."""

import math
from bisect import bisect_right
from functools import lru_cache
from typing import Literal, NamedTuple

from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.rules import Depth

Method = Literal["insert", "stack"]
_WRITE_THE_STREAM = ("out", "down")
_READ_THE_STREAM = ("q", "k", "v")


class Origin(NamedTuple):
    """A tensor is `factor` × the old tensor `source` or, if it is `fresh`, × its initial values.

    A fresh tensor's `source` is an old one in the same role, whose gradients have about the same size.
    """

    source: TensorSpec
    factor: float = 1.0
    fresh: bool = False


class Origins:
    """Maps the tensors of the `new` model to the `old` one's."""

    def __init__(self, old: ModelSpec, new: ModelSpec, method: Method) -> None:
        self.old, self.config, self.rule, self.method = old, old.config, old.rule, method
        self._old_layer = lru_cache(1)(self._tensors_of)
        if method == "insert":
            _refuse_insertion(old)
        pairs = list(zip(old.config.stacks, new.config.stacks, strict=True))
        self.depths = {str(was.stack): (was, now) for was, now in pairs}
        self.layers = {stack: (was.layers, now.layers) for stack, (was, now) in self.depths.items()}
        self.places = {stack: self._places(stack, *layers) for stack, layers in self.layers.items()}
        self.alpha_ratios = {
            str(was.stack): new.constants_of(now).alpha / old.constants_of(was).alpha for was, now in pairs
        }
        self.last_stack = str(pairs[-1][0].stack)
        # Bare embeddings are so small that eps counts in the first norm, which then notices a larger α.
        # So they shrink as α grows, and that norm reads what it always did.
        bare = not (self.config.has_embed_norm or self.rule.input_norm)
        self.embedding_factor = 1 / self.alpha_ratios[self.last_stack] if bare and method == "insert" else 1.0

    def of(self, tensor: TensorSpec) -> Origin:
        if tensor.layer is None:
            return Origin(tensor, self.embedding_factor if tensor.role in ("tokens", "positions") else 1.0)
        return (self._inserted if self.method == "insert" else self._stacked)(tensor, tensor.layer)

    def _stacked(self, tensor: TensorSpec, number: int) -> Origin:
        """The old stack over and over. A last, incomplete copy is of its top layers."""
        was, now = self.layers[str(tensor.stack)]
        old = number % was if number < now - now % was else number - now + was
        return self._in_layer(self._of_its_kind(old, tensor, number), tensor)

    def _inserted(self, tensor: TensorSpec, number: int) -> Origin:
        """Each old layer is followed by its even share of the new ones, whose branches add nothing."""
        stack, role = str(tensor.stack), tensor.role
        now = self.layers[stack][1]
        before, old, after = (bisect_right(self.places[stack], number + step) - 1 for step in (-1, 0, 1))
        model = old if role == "stream_norm" else self._of_its_kind(old, tensor, number)
        source, _, is_lacking = origin = self._in_layer(model, tensor)
        if is_lacking:
            return origin
        if (tensor.sublayer, role) == ("ffn", "stream_norm"):
            # A norm leaves the stream as it is only if no weight and bias have acted on it, so these go last.
            meets_tied_head = self.config.tie_embeddings and (stack, number) == (self.last_stack, now - 1)
            factor = 1 / self.embedding_factor if meets_tied_head else 1.0
            return Origin(source, factor, fresh=after == old)
        if before == old:
            return Origin(source, 0.0 if role in _WRITE_THE_STREAM else 1.0, fresh=True)
        stream = self.embedding_factor if (number, tensor.sublayer) == (0, "attn") else 1.0
        if role in _WRITE_THE_STREAM:
            keeps_alpha = self.rule.gentle_first_layer and number == 0
            return Origin(source, 1.0 if keeps_alpha else stream * self.alpha_ratios[stack])
        return Origin(source, 1 / stream if role in _READ_THE_STREAM and tensor.kind == "matrix" else 1.0)

    def _places(self, stack: str, was: int, now: int) -> list[int]:
        """The new number of each old layer under `insert`, and then the new depth.

        A layer must stay dense or a mixture, and keep its window. So first layers that differ from the rest
        stay, and the others move by whole periods.
        """
        config, experts = self.config, self.config.experts
        fixed, period = (experts.dense_layers, experts.every) if experts else (0, 1)
        if config.window and stack == "decoder":
            fixed = max(fixed, config.full_attention_first)
            period = math.lcm(period, config.full_attention_every or 1)
        moves = (-((fixed - old) * (now - was) // (was - fixed)) if old > fixed else 0 for old in range(was))
        return [*(old + move - move % period for old, move in enumerate(moves)), now]

    def _of_its_kind(self, old: int, tensor: TensorSpec, number: int) -> int:
        """The old layer nearest to `old` that is dense, or a mixture, as the new layer `number` is."""
        if (experts := self.config.experts) is None:
            return old
        was, now = self.layers[str(tensor.stack)]
        mixtures = experts.mixture_layers(now)
        for distance in range(was):
            for other in (old - distance, old + distance):
                if 0 <= other < was and (other in mixtures) == (number in mixtures):
                    return other
        raise UserError(
            f"layer {number} of the {tensor.stack} would be a mixture, but its {was} layer(s) are all dense, "
            "so grow has none to go by; ask for fewer layers there"
        )

    def _in_layer(self, number: int, tensor: TensorSpec) -> Origin:
        """The same tensor in an old layer or, for a norm that a gentle first layer lacks, a fresh one."""
        theirs = self._old_layer(self.depths[str(tensor.stack)][0], number)
        if (source := theirs.get(tensor.local_name)) and source.shape == tensor.shape:
            return Origin(source)
        if self.config.has_own_rule:
            raise UserError(
                f"model.residual={self.config.residual} gives {tensor.name} no equal in layer {number}, "
                "which it would be copied from; grow needs a rule whose layers have the same parameters"
            )
        alike = (each for each in theirs.values() if (each.role, each.kind) == (tensor.role, tensor.kind))
        return Origin([*alike][-1], fresh=True)

    def _tensors_of(self, depth: Depth, number: int) -> dict[str, TensorSpec]:
        return {each.local_name: each for each in self.old.layer_tensors(depth, number)}


def _refuse_insertion(spec: ModelSpec) -> None:
    if own := spec.config.own_classes:
        raise UserError(
            f"--method insert cannot tell which weights of {own[0]} make its output; use --method stack"
        )
    if spec.rule.stream_norm == "skip":
        raise UserError(
            f"--method insert cannot keep the function under model.residual={spec.config.residual}, whose "
            "branches read the stream before its norm; use --method stack"
        )
