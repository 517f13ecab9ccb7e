"""What the layers of a stack share during one pass: masks, rotations, dropout keys, the encoder's output."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep import rng
from megadeep.config.model import ModelConfig
from megadeep.model.cache import Cache
from megadeep.model.documents import document_numbers, document_offsets, document_slots, example_positions
from megadeep.model.own.losses import AddedLosses
from megadeep.model.runtime import Runtime
from megadeep.model.signals import Recorder
from megadeep.model.spec import ModelSpec
from megadeep.ops import Dropout
from megadeep.ops.attention import Pattern, takes_offsets
from megadeep.ops.rotary import Rotation
from megadeep.rules import StackName

_SITES = 3  # of dropout in a layer, whether it has cross-attention or not


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's output, as a decoder's cross-attention reads it."""

    exact: Tensor  # [tokens, hidden], fp32
    rounded: Tensor  # the same in the GEMMs' dtype
    pattern: Pattern

    @classmethod
    def of(cls, output: Tensor, source: Tensor, spec: ModelSpec, runtime: Runtime) -> "EncoderOutput":
        # One sum over tensor ranks serves all the layers of a stage.
        exact = runtime.group.fan_out(output)
        mask = _additive(_unpadded(source, spec.vocabulary.pad_id), runtime.dtype)
        return cls(exact, runtime.for_gemms(exact.detach()), Pattern(len(source), mask, causal=False))

    def read(self) -> Tensor:
        """The layers share one 16-bit copy, but their gradients must add up in fp32."""
        return (
            self.exact if self.exact.dtype == self.rounded.dtype else _Rounded.apply(self.exact, self.rounded)
        )


class _Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exact: Tensor, rounded: Tensor) -> Tensor:
        return rounded.view_as(rounded)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.float(), None


class Context(NamedTuple):
    """The stream has a row for each token. With sequence parallelism, a rank holds its share of the rows."""

    pattern: Pattern
    positions: Tensor  # of the held rows
    rotation: Rotation | None
    encoded: EncoderOutput | None
    dropout_rate: float
    token_keys: Tensor | None  # for dropout, of the held rows
    recorder: Recorder | None = None
    cache: Cache | None = None
    added_losses: AddedLosses | None = None
    unpadded: Tensor | None = None  # [batch, length], for a router in training
    is_repeated: bool = False

    @classmethod
    def of(
        cls,
        stack: StackName,
        tokens: Tensor,
        sample_keys: Tensor | None,
        encoded: EncoderOutput | None,
        spec: ModelSpec,
        runtime: Runtime,
        cache: Cache | None = None,
        slots: int | None = None,
    ) -> "Context":
        """`sample_keys` holds one random key per sequence in training. Cached tokens get no rows.

        `slots` is `document_slots` of the tokens. Without it, the host waits for the device to count them.
        """
        config, held, (batch, length) = spec.config, runtime.group.held, tokens.shape
        first = 0 if cache is None else cache.length
        places = torch.arange(first, length, device=tokens.device)
        token_keys = None
        if config.dropout and sample_keys is not None:
            token_keys = held(rng.subkeys((sample_keys ^ rng.key(stack)).unsqueeze(1), places).flatten())
        rotation = None
        if config.positions == "rope":  # It sees only distances, so it need not restart with an example.
            rotation = Rotation.at(places, config.head_width, config.rope_base, config.rope_scaling)
        if cache is not None and cache.padding is not None:
            pattern = _left_padded(tokens, places, cache.padding, spec, runtime.dtype)
            positions = (places - cache.padding).clamp(min=0).flatten()
        else:
            pattern = _pattern(stack, tokens, first, slots, spec, runtime.dtype)
            positions = example_positions(tokens).flatten() if spec.packs_examples else places.repeat(batch)
        return cls(
            pattern,
            held(positions),
            rotation,
            encoded,
            config.dropout,
            token_keys,
            cache=cache,
        )

    def for_layer(self, number: int) -> "Context":
        """Nothing in a layer depends on its number but through this, so one compiled layer serves all."""
        if self.token_keys is None and self.recorder is None:
            return self
        return self._replace(
            token_keys=None if self.token_keys is None else rng.advanced(self.token_keys, _SITES * number),
            recorder=None if self.recorder is None else self.recorder.for_layer(number),
        )

    def repeated(self) -> "Context":
        """Returns the context for a recomputed pass, whose signals, losses and loads must not count twice."""
        uncounted = self.added_losses and self.added_losses.uncounted()
        return self._replace(recorder=None, added_losses=uncounted, is_repeated=True)

    def dropout(self, site: int) -> Dropout | None:
        return None if self.token_keys is None else Dropout(self.dropout_rate, self.token_keys, site)


def uses_offsets(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether packed documents get variable-length attention. A user's attention needs the mask."""
    separate = not config.attend_across_documents and not config.attention_class
    return separate and takes_offsets(device, dtype, config.head_width)


def _pattern(
    stack: StackName, tokens: Tensor, first: int, slots: int | None, spec: ModelSpec, dtype: torch.dtype
) -> Pattern:
    """Returns the attention pattern for the queries from position `first` on."""
    batch, length = tokens.shape
    if not first and length > 1 and uses_offsets(spec.config, tokens.device, dtype):
        slots = document_slots([tokens], spec) if slots is None else slots
        if slots:
            return Pattern(batch, None, stack == "decoder", document_offsets(tokens, slots, spec))
    visible = _visible(stack, tokens, spec)
    mask = _additive(visible if visible is None or not first else visible[:, :, first:], dtype)
    return Pattern(batch, mask, causal=stack == "decoder" and mask is None and not first)


def _left_padded(
    tokens: Tensor, places: Tensor, padding: Tensor, spec: ModelSpec, dtype: torch.dtype
) -> Pattern:
    """Returns a decoder's attention pattern for the queries at `places`, in left-padded sequences.

    A padding token attends to itself, because a softmax needs at least one key.
    """
    keys, queries = torch.arange(tokens.shape[1], device=tokens.device), places[:, None]
    visible = ((keys >= padding[:, None]) & (keys <= queries)) | (keys == queries)
    if not spec.config.attend_across_documents:
        document = document_numbers(tokens, spec)
        visible &= document[:, places, None] == document[:, None]
    return Pattern(len(tokens), _additive(visible[:, None], dtype), causal=False)


def _visible(stack: StackName, tokens: Tensor, spec: ModelSpec) -> Tensor | None:
    """[batch, 1, query, key], or None where the fused kernels' own causal or full pattern is right."""
    # A decoder's padding comes last, where the causal mask already hides it.
    unpadded = _unpadded(tokens, spec.vocabulary.pad_id) if stack == "encoder" else None
    if spec.config.attend_across_documents:
        return unpadded
    document = document_numbers(tokens, spec)
    same = document[:, None, :, None] == document[:, None, None, :]
    if stack == "decoder":
        return same.tril()
    itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
    return same if unpadded is None else (same & unpadded) | itself


def _unpadded(tokens: Tensor, pad_id: int | None) -> Tensor | None:
    if pad_id is None:
        return None
    real = tokens != pad_id
    # A row of nothing but padding sees itself: a softmax over no keys is NaN in some kernels.
    return (real | ~real.any(dim=1, keepdim=True))[:, None, None, :]


def _additive(visible: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Turns a boolean mask into an additive one.

    Otherwise each layer's attention would convert it, and keep its own copy for backward.
    """
    if visible is None:
        return None
    return torch.zeros(visible.shape, dtype=dtype, device=visible.device).masked_fill_(~visible, -torch.inf)
