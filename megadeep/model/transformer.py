"""The unsplit model, as an ordinary module in one process."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import Inputs, Stage
from megadeep.parallel.shard import Shard, shaped, slots_of


class Transformer(nn.Module):
    """The whole model as an ordinary module. Its weights are zero until they are loaded or initialised.

    It applies no dropout, and ignores `train.freeze`. `vet` is called with all its shards before any memory
    is allocated for them.
    """

    def __init__(self, spec: ModelSpec, vet: Callable[[list[Shard]], None] = lambda shards: None) -> None:
        super().__init__()
        self.spec = spec
        self.stage = Stage(replace(spec, freeze=()), plan_stages(spec, 1), Runtime())
        slots = slots_of(self.stage)
        vet([shard for slot in slots for shard in slot.shards])
        for slot in slots:
            slot.bind(torch.zeros(slot.numel, dtype=torch.float32, device="cpu"))

    def forward(self, tokens: Tensor, target: Tensor | None = None) -> Tensor:
        """Logits [batch, length, vocabulary] from `model(tokens)`, or from `model(source, target)`."""
        if (self.spec.config.arch == "encoder-decoder") != (target is not None):
            raise TypeError(
                "an encoder-decoder is called as model(source, target), the others as model(tokens)"
            )
        first = self._checked(tokens)
        inputs = Inputs(first) if target is None else Inputs(self._checked(target), source=first)
        return self.stage.head.logits(self.stage(inputs)).unflatten(0, inputs.tokens.shape)

    def flat_weights(self) -> Iterator[tuple[Shard, Tensor]]:
        """Each whole tensor's record, with a flat view of its memory."""
        for slot in slots_of(self.stage):
            parameter = getattr(slot.module, slot.attribute).detach()
            flat = (parameter.t() if slot.shards[0].column_major else parameter).reshape(-1)
            for shard, offset in slot.placed_shards():
                yield shard, flat[offset : offset + len(shard.span)]

    def named_weights(self) -> dict[str, Tensor]:
        """Views of the weights under the names and shapes that checkpoints and exports use."""
        return {
            shard.name: shaped(flat, shard.shape, shard.column_major) for shard, flat in self.flat_weights()
        }

    def initialise(self, seed: int) -> None:
        self.stage.initialise(seed, list(self.flat_weights()))

    def _checked(self, tokens: Tensor) -> Tensor:
        spec = self.spec
        if tokens.dim() != 2 or tokens.is_floating_point() or not tokens.numel():
            raise ValueError(f"expected token ids [batch, length], got {tokens.dtype} {list(tokens.shape)}")
        if spec.config.positions == "learned" and tokens.shape[1] > spec.context:
            raise ValueError(f"{tokens.shape[1]} tokens are more than the model's {spec.context} positions")
        tokens = tokens.long()
        if tokens.min() < 0 or tokens.max() >= spec.vocabulary.size:
            raise ValueError(f"token ids must lie in 0 to {spec.vocabulary.size - 1}")
        return tokens
