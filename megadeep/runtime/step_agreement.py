"""The small collective after each step, which gives all ranks the same flags and metrics to decide on."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from megadeep.world import World

_LEAST = -(2**63)


class StepAgreement:
    """Reduces a few integers and broadcasts a few floats, in a single all-reduce.

    On GPUs it uses NCCL, because gloo's ring would take two TCP hops for each rank, one after another.
    """

    def __init__(self, world: World, device: torch.device) -> None:
        """Collective. On CPUs it creates its own group, so that it cannot mix with a user's collectives."""
        self.world = world.side_channel() if device.type == "cpu" else world
        self.device = device
        # On a stream of its own, the host need not wait for the update that it has just launched.
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" and world.size > 1 else None

    def __call__(self, counts: Sequence[int], figures: Sequence[float]) -> tuple[list[int], list[float]]:
        """Returns the maximum of each count over all ranks, and rank 0's figures, bit for bit."""
        bits = np.array(figures, np.float64).view(np.int64).tolist()
        largest = self._max([*counts, *(bits if self.world.leads else [_LEAST] * len(bits))])
        return largest[: len(counts)], np.array(largest[len(counts) :], np.int64).view(np.float64).tolist()

    def _max(self, values: list[int]) -> list[int]:
        if self._stream is None:
            return self.world.max(values)
        with torch.cuda.stream(self._stream):
            tensor = torch.tensor(values).pin_memory().to(self.device, non_blocking=True)
            dist.all_reduce(tensor, dist.ReduceOp.MAX)
            return tensor.tolist()
