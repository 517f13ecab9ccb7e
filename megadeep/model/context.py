"""What the layers of a stack share during one pass: masks, rotations, dropout keys, the encoder's output."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep import rng
from megadeep.model.cache import Cache
from megadeep.model.documents import example_positions
from megadeep.model.own.losses import AddedLosses
from megadeep.model.patterns import decoder_pattern, encoder_pattern, unpadded_pattern
from megadeep.model.routes import Route, Routes
from megadeep.model.runtime import Runtime
from megadeep.model.signals import Recorder
from megadeep.model.spec import ModelSpec
from megadeep.ops import Dropout
from megadeep.ops.attention import Pattern
from megadeep.ops.rotary import Rotation
from megadeep.parallel.context.keys import Lookahead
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
        return cls(exact, runtime.for_gemms(exact.detach()), unpadded_pattern(source, spec, runtime.dtype))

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
    """The stream has a row for each token. With context or sequence parallelism, a rank holds some rows."""

    patterns: dict[int | None, Pattern]  # by window
    routes: dict[int | None, Route]  # in their place, where context ranks split the tokens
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
    window: int | None = None  # of the layer
    lookahead: Lookahead | None = None  # for the routes

    @property
    def pattern(self) -> Pattern:
        return self.patterns[self.window]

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
        config, held, (batch, length) = spec.config, runtime.held, tokens.shape
        first = 0 if cache is None else cache.length
        places = torch.arange(first, length, device=tokens.device)
        token_keys = None
        if config.dropout and sample_keys is not None:
            token_keys = held(rng.subkeys((sample_keys ^ rng.key(stack)).unsqueeze(1), places).flatten())
        rotation, is_split = None, runtime.context_group.size > 1
        if config.positions == "rope":  # It sees only distances, so it need not restart with an example.
            turned = runtime.context_group.held(places.repeat(batch)) if is_split else places
            rotation = Rotation.at(turned, config.head_width, config.rope_base, config.rope_scaling)

        def pattern(window: int | None) -> Pattern:
            if stack == "encoder":
                return encoder_pattern(tokens, slots, spec, runtime.dtype)
            return decoder_pattern(tokens, window, cache, slots, spec, runtime)

        windows = spec.decoder_windows if stack == "decoder" else (None,)
        routes = Routes(tokens, spec, runtime)
        if cache is not None and cache.padding is not None:
            positions = (places - cache.padding).clamp(min=0).flatten()
        else:
            positions = example_positions(tokens).flatten() if spec.packs_examples else places.repeat(batch)
        return cls(
            {} if is_split else {window: pattern(window) for window in windows},
            {window: routes.of(window, pattern) for window in windows} if is_split else {},
            held(positions),
            rotation,
            encoded,
            config.dropout,
            token_keys,
            cache=cache,
            lookahead=Lookahead() if is_split else None,
        )

    def for_layer(self, number: int, window: int | None) -> "Context":
        """Nothing in a layer depends on its number but through this, so one compiled layer serves all."""
        if self.token_keys is None and self.recorder is None and window == self.window:
            return self
        return self._replace(
            window=window,
            token_keys=None if self.token_keys is None else rng.advanced(self.token_keys, _SITES * number),
            recorder=None if self.recorder is None else self.recorder.for_layer(number),
        )

    def repeated(self) -> "Context":
        """Returns the context for a recomputed pass, whose signals, losses and loads must not count twice."""
        uncounted = self.added_losses and self.added_losses.uncounted()
        return self._replace(recorder=None, added_losses=uncounted, is_repeated=True)

    def dropout(self, site: int) -> Dropout | None:
        return None if self.token_keys is None else Dropout(self.dropout_rate, self.token_keys, site)
