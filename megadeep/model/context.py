"""What the layers of a stack share during one pass: masks, rotations, dropout keys, the encoder's output."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megadeep import rng
from megadeep.config.model import ModelConfig
from megadeep.model.signals import Recorder
from megadeep.model.spec import ModelSpec, Runtime
from megadeep.ops import Dropout
from megadeep.rules import StackName


@dataclass(frozen=True)
class Rotation:
    """Rotary positions. Channel i of a head is paired with channel i + width / 2."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def for_length(cls, length: int, config: ModelConfig, device: torch.device) -> "Rotation":
        exponents = torch.arange(0, config.head_width, 2, dtype=torch.float64, device=device)
        frequencies = config.rope_base ** (-exponents / config.head_width)
        angles = torch.arange(length, device=device).unsqueeze(1) * frequencies
        return cls(angles.cos().float(), angles.sin().float())

    def __call__(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        turned = (first * self.cos - second * self.sin, second * self.cos + first * self.sin)
        return torch.cat(turned, dim=-1).to(x.dtype)


@dataclass(frozen=True)
class Memory:
    """The encoder's output, as a decoder's cross-attention reads it."""

    exact: Tensor
    rounded: Tensor
    mask: Tensor | None

    @classmethod
    def of(cls, output: Tensor, source: Tensor, spec: ModelSpec, runtime: Runtime) -> "Memory":
        # One sum over tensor ranks serves all the layers of a stage.
        exact = runtime.group.fan_out(output)
        mask = _additive(_unpadded(source, spec.vocabulary.pad_id), runtime.dtype)
        return cls(exact, exact.detach().to(runtime.dtype), mask)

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


class Context:
    """`sample_keys` holds one random key per sequence in training, and is None otherwise."""

    def __init__(
        self,
        stack: StackName,
        tokens: Tensor,
        sample_keys: Tensor | None,
        memory: Memory | None,
        spec: ModelSpec,
        runtime: Runtime,
        signal_sums: Tensor | None = None,
    ) -> None:
        config, length = spec.config, tokens.shape[1]
        self.memory = memory
        self.mask = _additive(_visible(stack, tokens, spec), runtime.dtype)
        self.causal = stack == "decoder" and self.mask is None
        self.rotation = None
        if config.positions == "rope":
            self.rotation = Rotation.for_length(length, config, tokens.device)
        self.recorder = None
        if signal_sums is not None:
            pad_id = spec.vocabulary.pad_id
            self.recorder = Recorder(signal_sums, tokens != (-1 if pad_id is None else pad_id))
        self.dropout_rate = config.dropout
        self.token_keys = None
        if config.dropout and sample_keys is not None:
            stack_keys = (sample_keys ^ rng.key(stack)).unsqueeze(1)
            self.token_keys = rng.subkeys(stack_keys, torch.arange(length, device=tokens.device))

    def dropout(self, site: int) -> Dropout | None:
        return None if self.token_keys is None else Dropout(self.dropout_rate, self.token_keys, site)


def _visible(stack: StackName, tokens: Tensor, spec: ModelSpec) -> Tensor | None:
    """[batch, 1, query, key], or None where the fused kernels' own causal or full pattern is right."""
    # A decoder's padding comes last, where the causal mask already hides it.
    unpadded = _unpadded(tokens, spec.vocabulary.pad_id) if stack == "encoder" else None
    if spec.config.attend_across_documents:
        return unpadded
    assert spec.vocabulary.end_id is not None
    ends = tokens == spec.vocabulary.end_id
    if stack == "decoder":
        # The marker opens the next document, because its output predicts that document's first token.
        document = ends.cumsum(dim=1)
        return (document[:, None, :, None] == document[:, None, None, :]).tril()
    document = ends.cumsum(dim=1) - ends.long()
    same = document[:, None, :, None] == document[:, None, None, :]
    itself = torch.eye(tokens.shape[1], dtype=torch.bool, device=tokens.device)
    return same if unpadded is None else (same & unpadded) | itself


def _unpadded(tokens: Tensor, pad_id: int | None) -> Tensor | None:
    if pad_id is None:
        return None
    real = tokens != pad_id
    # A row of nothing but padding sees itself: a softmax over no keys is NaN in some kernels.
    return (real | ~real.any(dim=1, keepdim=True))[:, None, None, :]


def _additive(visible: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Attention would convert a boolean mask, and keep the copy for backward, once per layer."""
    if visible is None:
        return None
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
