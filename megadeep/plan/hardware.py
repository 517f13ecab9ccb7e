"""The speeds of a cluster, by which `pricing` times events. `gpus` has those of each kind of GPU."""

from typing import NamedTuple

from megadeep.schedules.transfers import TRANSFER_CTAS

LAUNCHES_AHEAD = 1024  # of its GPU, before the host must wait
WIDE_GEMM_FROM, WIDE_HEAD_FROM = 1024, 128  # a GEMM's shortest side, and a head's width

_CARDS_PER_NODE = 8
_SHORTEST_KERNEL, _NCCL_LATENCY, _GLOO_HOP = 2e-6, 15e-6, 75e-6
_HOST_SECONDS_PER_GRAPH_NODE = 1e-6
_BYTES_A_SECOND_PER_CTA = 20e9  # of an NCCL transfer


class Hardware(NamedTuple):
    """One set of rates for a cluster of equal GPUs."""

    # FLOP/s.
    peak: float  # dense bf16 by the data sheet, for MFU
    gemm: float
    narrow_gemm: float
    fp8_gemm: float | None  # None: the GPU has no FP8
    attention: float
    narrow_attention: float
    flash_attention: float  # FlashAttention-2's, for a run that cannot use a faster kernel
    fp32: float  # without tensor cores
    # Bytes a second, in one direction where it is a link.
    vectorised: float
    strided: float
    node_link: float  # from a GPU to the others of its node: NVLink, or else PCIe
    network: float  # from a GPU to one of another node
    network_ring: float  # what each member's network card adds to a ring between nodes
    to_gpu: float  # from pinned host memory
    to_host: float
    # Seconds.
    launch: float  # Python, autograd and the driver, for a kernel or an NCCL call
    ring_hop: float  # what each further member adds to a ring's latency

    per_node: int = 8  # GPUs

    def gemm_seconds(
        self, flops: float, moved: float, shortest_side: int, bf16: bool, fp8: bool = False
    ) -> float:
        rate = (self.gemm if shortest_side >= WIDE_GEMM_FROM else self.narrow_gemm) if bf16 else self.fp32
        if fp8:
            assert self.fp8_gemm, "plan refuses FP8 on such a GPU"
            rate = self.fp8_gemm * (1 if shortest_side >= WIDE_GEMM_FROM else self.narrow_gemm / self.gemm)
        return max(flops / rate, self.memory_seconds(moved))

    def attention_seconds(self, flops: float, moved: float, head_width: int, bf16: bool) -> float:
        rate = self.attention if head_width >= WIDE_HEAD_FROM else self.narrow_attention
        return max(flops / (rate if bf16 else self.fp32), self.memory_seconds(moved))

    def memory_seconds(self, moved: float, vectorised: bool = True) -> float:
        """Returns the time of a kernel that only moves bytes.

        PyTorch's are slower where they cast, broadcast, stride or sum.
        """
        return max(moved / (self.vectorised if vectorised else self.strided), _SHORTEST_KERNEL)

    def host_copy_seconds(self, size: float, to_gpu: bool) -> float:
        """The time of a copy between a GPU and pinned host memory. Each direction has its own link."""
        return _SHORTEST_KERNEL + size / (self.to_gpu if to_gpu else self.to_host)

    def graph_seconds(self, kernels: float) -> float:
        """The host's time to replay a CUDA graph."""
        return self.launch + kernels * _HOST_SECONDS_PER_GRAPH_NODE

    def ring_seconds(self, sent: float, members: int, members_per_node: int) -> float:
        """Returns the time of a ring collective in which each rank sends `sent` bytes.

        Between nodes, it uses the network cards of its members in each node.
        """
        rate = self.node_link
        if members > members_per_node:
            rate = min(rate, self.network_ring * min(members_per_node, _CARDS_PER_NODE))
        return _NCCL_LATENCY + (members - 1) * self.ring_hop + sent / rate

    def all_to_all_seconds(self, sent: float, members: int, members_per_node: int) -> float:
        """The time of an all-to-all. What leaves the node goes through each GPU's own network card."""
        leaving = sent * max(0, members - members_per_node) / max(1, members - 1)
        return _NCCL_LATENCY + max(leaving / self.network, (sent - leaving) / self.node_link)

    def transfer_seconds(self, sent: float, same_node: bool) -> float:
        """Returns the time to send `sent` bytes to another pipeline rank, with the SMs that it may take."""
        link = self.node_link if same_node else self.network
        return _NCCL_LATENCY + sent / min(link, TRANSFER_CTAS * _BYTES_A_SECOND_PER_CTA)


def gloo_seconds(members: int) -> float:
    """Returns the time of a small all-reduce between the hosts, which goes twice around the ring."""
    return 2 * (members - 1) * _GLOO_HOP
