"""What the ZeRO settings mean for a number of replicas. It needs no torch."""

import math
from typing import NamedTuple

GRADIENT_PLACES = 2  # One bucket's gradients leave while the next one's are computed.
OFFLOAD_STREAMS = 2  # In the update, one part of the state arrives while another leaves.
LEAST_OFFLOAD_PARTS = 16  # so that the staging memory is small beside the state


class Zero(NamedTuple):
    """`replicas`, in its methods, is the number of ranks that hold the same parameters."""

    stage: int = 1
    ranks: int | None = None
    offload: bool = False

    def dividing(self, replicas: int) -> int:
        """How many neighbouring replicas divide one copy of the optimizer's state.

        A mixture's experts have fewer replicas than the rest, which `ranks` need not divide.
        """
        return math.gcd(self.ranks, replicas) if self.ranks and self.ranks < replicas else replicas

    def pools_gradients(self, replicas: int) -> bool:
        """Whether a bucket's whole gradients exist only during its backward pass."""
        return self.offload or (self.stage > 1 and self.dividing(replicas) > 1)

    def pools_weights(self, replicas: int) -> bool:
        """Whether a bucket's whole weights exist only around its passes."""
        return self.stage == 3 and self.pools_gradients(replicas)

    def describe(self, replicas: int) -> str:
        ranks = self.dividing(replicas)
        if ranks == 1 and self.stage > 1 and not self.offload:
            return f"stage {self.stage} saves nothing on one rank without parallel.offload"
        copies = f", in {replicas // ranks} copies" * (ranks < replicas)
        return f"stage {self.stage} over {ranks} rank(s){copies}{', offloaded' * self.offload}"
