"""What a rank allocates for one flat buffer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from megadeep.optim.buffers import ROW, FlatBuffer
from megadeep.optim.state import OptimizerShard
from megadeep.optim.zero.pinned import host_zeros
from megadeep.parallel.shard import Slot

LONGEST_PIECE = 1 << 30  # PyTorch's fused CUDA kernels have 32-bit offsets in 2.8.
_ROUNDED_AT_ONCE = 1 << 26


class Placement(NamedTuple):
    """Where a buffer's memory lies. By default, all of it is the buffer's own and on the device."""

    pooled_weights: Tensor | None = None  # in a place that buckets take in turn, as is the next
    pooled_gradients: Tensor | None = None
    offload: bool = False
    received_gradients: Tensor | None = None  # pooled too, on a CPU: the other ranks' terms arrive here


@dataclass(frozen=True, eq=False)
class FlatMemory:
    """A buffer's weights and fp32 gradients in whole, and this data rank's range of them with its state.

    The range is a view of the whole, unless the whole is pooled.
    """

    buffer: FlatBuffer
    weights: Tensor
    gradients: Tensor
    own_weights: Tensor
    own_gradients: Tensor  # after the reduce-scatter, the only part that holds the sum
    owned: OptimizerShard
    first: int  # where the range starts in the buffer
    placement: Placement
    squared_norm: Tensor | None  # of pooled `own_gradients`, taken before they leave the device

    @classmethod
    def allocate(
        cls,
        buffer: FlatBuffer,
        state_names: Sequence[str],
        data_rank: int,
        primary: bool,
        dtype: torch.dtype,
        device: torch.device,
        placement: Placement | None = None,
    ) -> Self:
        """The layers' parameters become views of it. `dtype` is that of the GEMMs."""
        placement, share = placement or Placement(), buffer.numel // buffer.data_ranks
        weights, own_weights = _weights(buffer, data_rank, dtype, device, placement)
        if (gradients := placement.pooled_gradients) is None:
            gradients, norm = torch.zeros(buffer.numel, device=device), None
            own_gradients = gradients.narrow(0, data_rank * share, share)
        else:
            own_gradients = _zeros(share, torch.float32, device, placement)
            norm = torch.zeros((), dtype=torch.float64, device=device)
        buffer.bind(weights, gradients)
        # fp32 weights are their own master where both would lie together. That saves 4 bytes a parameter.
        lie_together = not placement.offload or placement.pooled_weights is not None
        is_master = own_weights.dtype == torch.float32 and lie_together
        state = {"weight": own_weights if is_master else _zeros(share, torch.float32, device, placement)}
        state |= {kind: _zeros(share, torch.float32, device, placement) for kind in state_names}
        owned = OptimizerShard(buffer.owned_by(data_rank), primary, state, buffer.key.optimizer)
        return cls(
            buffer, weights, gradients, own_weights, own_gradients, owned, data_rank * share, placement, norm
        )

    @property
    def own_tensors(self) -> dict[str, Tensor]:
        """All that an update reads: the master weights, the state, and the "gradient"."""
        return self.owned.state | {"gradient": self.own_gradients}

    @property
    def reduced_gradients(self) -> Tensor:
        """The part of `gradients` that a reduce-scatter writes."""
        return self.gradients.narrow(0, self.first, len(self.own_gradients))

    def parts(self, most: int) -> Iterator[Self]:
        """Cuts the range into parts of up to `most` elements, but of whole rows."""
        step = max(ROW, most - most % ROW)
        for start in range(0, len(self.own_weights), step):
            span = slice(start, start + step)
            yield replace(
                self,
                own_weights=self.own_weights[span],
                own_gradients=self.own_gradients[span],
                owned=self.owned.part(start, start + step),
                first=self.first + start,
            )


@dataclass(frozen=True, eq=False)
class FrozenMemory:
    """A buffer of frozen weights. It has no gradients and no optimizer state."""

    buffer: FlatBuffer
    weights: Tensor
    own_weights: Tensor
    owned: OptimizerShard
    first: int
    placement: Placement

    @classmethod
    def allocate(
        cls,
        buffer: FlatBuffer,
        data_rank: int,
        primary: bool,
        dtype: torch.dtype,
        device: torch.device,
        placement: Placement,
    ) -> Self:
        weights, own_weights = _weights(buffer, data_rank, dtype, device, placement)
        buffer.bind(weights)
        master = own_weights
        if weights.dtype != torch.float32:  # Only checkpoints need the fp32 bits, so those stay on the host.
            master = torch.zeros(len(own_weights), device="cpu")
        owned = OptimizerShard(buffer.owned_by(data_rank), primary, {"weight": master}, None)
        return cls(buffer, weights, own_weights, owned, data_rank * len(own_weights), placement)

    def round_master(self) -> None:
        if (master := self.owned.state["weight"]) is not self.own_weights:
            for own, exact in zip(
                *(flat.split(_ROUNDED_AT_ONCE) for flat in (self.own_weights, master)), strict=True
            ):
                own.copy_(exact.to(own.dtype))


HeldMemory = FlatMemory | FrozenMemory


def slots_in(memory: Iterable[HeldMemory]) -> list[Slot]:
    return [slot for held in memory for slot, _ in held.buffer.slots]


def weight_dtype(buffer: FlatBuffer, of_gemms: torch.dtype) -> torch.dtype:
    return of_gemms if buffer.parameter_group.low_precision else torch.float32


def _weights(
    buffer: FlatBuffer, data_rank: int, dtype: torch.dtype, device: torch.device, placement: Placement
) -> tuple[Tensor, Tensor]:
    """The whole buffer's weights, and this rank's range of them."""
    if (pooled := placement.pooled_weights) is not None:
        return pooled, _zeros(buffer.numel // buffer.data_ranks, pooled.dtype, device, placement)
    weights = torch.zeros(buffer.numel, dtype=weight_dtype(buffer, dtype), device=device)
    return weights, weights.chunk(buffer.data_ranks)[data_rank]


def _zeros(count: int, dtype: torch.dtype, device: torch.device, placement: Placement) -> Tensor:
    if placement.offload:
        return host_zeros(count, dtype, device)
    return torch.zeros(count, dtype=dtype, device=device)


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
