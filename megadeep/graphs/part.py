"""The unit of capture: a chunk's layers of one stack, without the token lookup, the head or the loss."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.model.stack import StackPart
from megadeep.model.stage import Inputs, Stage
from megadeep.model.watcher import LayerWatcher
from megadeep.rules import StackName


class Operands(NamedTuple):
    """All that differs between two passes through a part, besides the weights."""

    x: Tensor  # rows of the hidden dimension, one or more for each held token; fp32
    encoded: Tensor | None  # the encoder's output, a row for each, for a decoder that reads one
    inputs: Inputs

    @property
    def streams(self) -> list[Tensor]:
        """The operands that get gradients."""
        return [self.x] if self.encoded is None else [self.x, self.encoded]

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.streams, *(each for each in self.inputs if each is not None)]

    def clone(self) -> "Operands":
        copies: Any = (
            None if each is None else each.clone() for each in (self.x, self.encoded, *self.inputs)
        )
        return Operands(next(copies), next(copies), Inputs(*copies))


@dataclass(frozen=True)
class Part:
    stage: Stage
    stack: StackName
    chunk: int
    sequences: int  # in a micro-batch
    defers_weights: bool
    gradient_pool: tuple[Tensor, ...] = ()  # which the layers' matrices take in turn, under ZeRO stage 2

    def __str__(self) -> str:
        return f"{self.stack} layers {self.module.numbers[0]} to {self.module.numbers[-1]}"

    @property
    def module(self) -> StackPart:
        return self.stage.part(self.stack, self.chunk)

    @property
    def gradients(self) -> dict[str, Tensor]:
        """Where a backward pass adds the gradients of the parameters that train."""
        parameters: Any = self.module.named_parameters()
        pooled = {place.untyped_storage().data_ptr() for place in self.gradient_pool}
        own = {
            name: each.main_grad
            for name, each in parameters
            if each.numel()
            and each.requires_grad
            and each.main_grad.untyped_storage().data_ptr() not in pooled
        }
        return own | {
            f"the matrices in place {number}": each for number, each in enumerate(self.gradient_pool)
        }

    def sample(self, seed: int) -> tuple[Operands, Tensor]:
        """Random operands and a gradient for the output. The ranks of a tensor group draw the same."""
        spec, runtime = self.stage.spec, self.stage.runtime
        shape, generator = (self.sequences, spec.seq_len), torch.Generator().manual_seed(seed)
        rows = len(runtime.group.held(torch.empty(shape).flatten()))

        def stream(*of_token: int) -> Tensor:
            count = rows * math.prod(of_token) // spec.config.hidden
            return torch.randn(count, spec.config.hidden, generator=generator).to(runtime.backend.device)

        def tokens() -> Tensor:
            """Each sequence is one document, for which attention always has room."""
            drawn, end = (
                torch.randint(spec.vocabulary.size, shape, generator=generator),
                spec.vocabulary.end_id,
            )
            return drawn if end is None else drawn.where(drawn != end, (end + 1) % spec.vocabulary.size)

        paired, keys = len(spec.config.stacks) > 1, torch.randint(2**62, shape[:1], generator=generator)
        lengths = torch.full(shape[:1], spec.seq_len)
        inputs = Inputs(tokens(), tokens() if paired else None, keys, lengths).to(runtime.backend.device)
        x = stream(*self.module.entering)
        encoded = stream(spec.config.hidden) if paired and self.stack == "decoder" else None
        return Operands(x, encoded, inputs), stream(*self.module.leaving)

    def forward(self, operands: Operands) -> tuple[Tensor, list[Tensor]]:
        """The eager pass. Returns its output, and the leaves that will hold the streams' gradients."""
        leaves = [each.detach().requires_grad_() for each in operands.streams]
        encoded = None if operands.encoded is None else leaves[1]
        return self.stage.run_part(self.stack, self.chunk, leaves[0], encoded, operands.inputs), leaves

    @contextmanager
    def watched_by(self, watcher: LayerWatcher | None) -> Iterator[None]:
        before, self.module.watcher = self.module.watcher, watcher
        try:
            yield
        finally:
            self.module.watcher = before
