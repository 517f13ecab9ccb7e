"""`grow --streams`: the same function on more residual streams. docs/growing.md gives the reasoning."""

from dataclasses import replace

import torch
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.model.spec import ModelSpec
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import Shard


class Widening:
    """Makes the tensors of the `wide` model from those of the same model with fewer streams."""

    def __init__(self, wide: ModelSpec, streams: int) -> None:
        self.narrow = replace(wide, config=wide.config.model_copy(update={"streams": streams}))
        self.copies = wide.config.streams // streams
        self._sources = {tensor.name: tensor for tensor in self.narrow.tensors()}
        # The logits are a sum over the streams. One tensor on their way takes the copies out again.
        last = wide.config.stacks[-1]
        closing = wide.exit_tensors(last) or [
            each
            for each in wide.layer_tensors(last, last.layers - 1)
            if (each.sublayer, each.role) == ("ffn", "stream_norm")
        ]
        self._averaged = {each.name for each in (closing if wide.head is None else [wide.head])}

    def source(self, tensor: TensorSpec) -> TensorSpec | None:
        """The narrow model's tensor of this name. A model with one stream has no shares."""
        return self._sources.get(tensor.name)

    def widened(self, shard: Shard, old: OptimizerShard | None) -> OptimizerShard:
        """A whole tensor with its optimizer state, from its source's."""
        tensor = shard.tensor
        width = tensor.shape[-1] // self.copies
        if old is None:
            old = OptimizerShard([(shard, 0)], True, {"weight": torch.ones(width)}, None)
        elif self._sources[tensor.name].shape == tensor.shape:
            return OptimizerShard([(shard, 0)], True, old.state, old.optimizer)
        state = {
            kind: flat.view(-1, width).repeat(1, self.copies).flatten() for kind, flat in old.state.items()
        }
        if tensor.name in self._averaged:
            state["weight"] /= self.copies
        if tensor.one_hot is not None:
            state["weight"] *= self._read_copy(tensor.one_hot.number(tensor.layer or 0), width)
        return OptimizerShard([(shard, 0)], True, state, old.optimizer)

    def _read_copy(self, sublayer: int, streams: int) -> Tensor:
        """Sublayers read the copies in turn. Copies that were read alike would stay equal for ever."""
        return torch.arange(streams * self.copies) // streams == sublayer // streams % self.copies
