"""Where each tensor of a deeper model comes from. docs/growing.md gives the reasoning."""

from typing import Literal, NamedTuple

from megadeep.config.model import ModelConfig
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec

Method = Literal["insert", "stack"]
_WRITE_THE_STREAM = ("out", "down")
_READ_THE_STREAM = ("q", "k", "v")


class Origin(NamedTuple):
    """A tensor is `factor` × the old tensor `source` or, if it is `fresh`, × its initial values.

    A fresh tensor's `source` is an old one in the same role, whose gradients have about the same size.
    """

    source: str
    factor: float = 1.0
    fresh: bool = False


class Origins:
    """Maps the tensor names of the `new` model to the `old` one's."""

    def __init__(self, old: ModelSpec, new: ModelSpec, method: Method) -> None:
        self.config, self.method = old.config, method
        if method == "insert":
            _refuse_insertion(old.config)
        pairs = list(zip(old.config.stacks, new.config.stacks, strict=True))
        self.layers = {str(was.stack): (was.layers, now.layers) for was, now in pairs}
        self.alpha_ratios = {
            str(was.stack): new.constants_of(now).alpha / old.constants_of(was).alpha for was, now in pairs
        }
        self.last_stack = str(pairs[-1][0].stack)
        # Bare embeddings are so small that eps counts in the first norm, which then notices a larger α.
        # So they shrink as α grows, and that norm reads what it always did.
        bare = not (self.config.has_embed_norm or self.config.rule.input_norm)
        self.embedding_factor = 1 / self.alpha_ratios[self.last_stack] if bare and method == "insert" else 1.0

    def of(self, name: str) -> Origin:
        stack, in_a_layer, place = name.partition(".layers.")
        if not in_a_layer:
            embeds = name == "embed.tokens.weight" or name.endswith(".positions.weight")
            return Origin(name, self.embedding_factor if embeds else 1.0)
        number, _, part = place.partition(".")
        return (self._inserted if self.method == "insert" else self._stacked)(stack, int(number), part)

    def _stacked(self, stack: str, number: int, part: str) -> Origin:
        """The old stack over and over. A last, incomplete copy is of its top layers."""
        was, now = self.layers[stack]
        old = number % was if number < now - now % was else number - now + was
        if self._lacks(old, part):
            return Origin(f"{stack}.layers.0.{part.replace('attn', 'ffn')}", fresh=True)
        return Origin(f"{stack}.layers.{old}.{part}")

    def _inserted(self, stack: str, number: int, part: str) -> Origin:
        """Each old layer is followed by its even share of the new ones, whose branches add nothing."""
        was, now = self.layers[stack]
        before, old, after = ((number + offset) * was // now for offset in (-1, 0, 1))
        is_old, source = before < old, f"{stack}.layers.{old}.{part}"
        if self._lacks(old, part):
            return Origin(f"{stack}.layers.0.{part.replace('attn', 'ffn')}", fresh=True)
        if part.startswith("ffn_norm.") and self.config.rule.stream_norm:
            # A norm leaves the stream as it is only if no weight and bias have acted on it, so these go last.
            meets_tied_head = self.config.tie_embeddings and (stack, number) == (self.last_stack, now - 1)
            factor = 1 / self.embedding_factor if meets_tied_head else 1.0
            return Origin(source, factor, fresh=after == old)
        sublayer, role, *_ = part.split(".")
        if not is_old:
            return Origin(source, 0.0 if role in _WRITE_THE_STREAM else 1.0, fresh=True)
        stream = self.embedding_factor if (number, sublayer) == (0, "attn") else 1.0
        if role in _WRITE_THE_STREAM:
            keeps_alpha = self.config.rule.gentle_first_layer and number == 0
            return Origin(source, 1.0 if keeps_alpha else stream * self.alpha_ratios[stack])
        return Origin(source, 1 / stream if role in _READ_THE_STREAM and part.endswith(".weight") else 1.0)

    def _lacks(self, old_layer: int, part: str) -> bool:
        return self.config.rule.gentle_first_layer and old_layer == 0 and part.startswith("attn_norm.")


def _refuse_insertion(config: ModelConfig) -> None:
    if config.rule.stream_norm == "skip":
        raise UserError(
            f"--method insert cannot keep the function under model.residual={config.residual}, whose "
            "branches read the stream before its norm; use --method stack"
        )
    if config.own_classes:
        raise UserError(
            f"--method insert cannot tell which weights of {config.own_classes[0]} make its output; "
            "use --method stack"
        )
