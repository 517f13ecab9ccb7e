"""What a rank allocates for one flat buffer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from megadeep.optim.buffers import FlatBuffer
from megadeep.optim.state import OptimizerShard

LONGEST_PIECE = 1 << 30  # PyTorch's fused CUDA kernels have 32-bit offsets in 2.8.
_ROUNDED_AT_ONCE = 1 << 26


@dataclass(frozen=True, eq=False)
class FlatMemory:
    """A buffer's weights and fp32 gradients in whole, and this data rank's range of them with its state."""

    buffer: FlatBuffer
    weights: Tensor
    gradients: Tensor
    own_weights: Tensor
    own_gradients: Tensor  # after the reduce-scatter, the only part that holds the sum
    owned: OptimizerShard
    data_rank: int  # among the ranks that divide this buffer

    @classmethod
    def allocate(
        cls,
        buffer: FlatBuffer,
        state_names: Sequence[str],
        data_rank: int,
        primary: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        """The layers' parameters become views of it. `dtype` is that of the GEMMs."""
        weights, gradients = _weights(buffer, dtype, device), torch.zeros(buffer.numel, device=device)
        buffer.bind(weights, gradients)
        own_weights, own_gradients = (
            flat.chunk(buffer.data_ranks)[data_rank] for flat in (weights, gradients)
        )
        # An fp32 buffer is its own master, which saves 4 bytes a parameter and a copy each step.
        state = {"weight": own_weights.float()}
        state |= {kind: torch.zeros_like(own_gradients) for kind in state_names}
        owned = OptimizerShard(buffer.owned_by(data_rank), primary, state, buffer.key.optimizer)
        return cls(buffer, weights, gradients, own_weights, own_gradients, owned, data_rank)

    @property
    def own_tensors(self) -> dict[str, Tensor]:
        """All that an update reads: the master weights, the state, and the "gradient"."""
        return self.owned.state | {"gradient": self.own_gradients}


@dataclass(frozen=True, eq=False)
class FrozenMemory:
    """A buffer of frozen weights. It has no gradients and no optimizer state."""

    buffer: FlatBuffer
    weights: Tensor
    own_weights: Tensor
    owned: OptimizerShard

    @classmethod
    def allocate(
        cls, buffer: FlatBuffer, data_rank: int, primary: bool, dtype: torch.dtype, device: torch.device
    ) -> Self:
        buffer.bind(weights := _weights(buffer, dtype, device))
        master = own_weights = weights.chunk(buffer.data_ranks)[data_rank]
        if weights.dtype != torch.float32:  # Only checkpoints need the fp32 bits, so those stay on the host.
            master = torch.zeros(len(own_weights), device="cpu")
        owned = OptimizerShard(buffer.owned_by(data_rank), primary, {"weight": master}, None)
        return cls(buffer, weights, own_weights, owned)

    def round_master(self) -> None:
        if (master := self.owned.state["weight"]) is not self.own_weights:
            for own, exact in zip(
                *(flat.split(_ROUNDED_AT_ONCE) for flat in (self.own_weights, master)), strict=True
            ):
                own.copy_(exact.to(own.dtype))


def _weights(buffer: FlatBuffer, dtype: torch.dtype, device: torch.device) -> Tensor:
    dtype = dtype if buffer.parameter_group.low_precision else torch.float32
    return torch.zeros(buffer.numel, dtype=dtype, device=device)


def round_masters(memory: list[FlatMemory]) -> None:
    """Rounds the fp32 master weights into this rank's range of the weights. fp32 weights need none."""
    if narrow := [held for held in memory if held.own_weights.dtype != torch.float32]:
        masters = pieces(held.owned.state["weight"] for held in narrow)
        torch._foreach_copy_(pieces(held.own_weights for held in narrow), masters)


def pieces(flats: Iterable[Tensor]) -> list[Tensor]:
    """Splits flat tensors into pieces for a single `_foreach` launch.

    A single launch matters: after the step's synchronisation, the GPU waits for each one.
    """
    return [piece for flat in flats for piece in flat.split(LONGEST_PIECE)]
