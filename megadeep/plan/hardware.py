"""The speeds of an H100 cluster, by which `pricing` times events. docs/planning.md states them.

Every figure is an assumption. None has been measured on a GPU.
"""

PEAK_FLOPS = 989e12  # dense bf16
GPU_MEMORY = 80 * 10**9
HOST_SECONDS_PER_LAUNCH = 25e-6  # Python, autograd and the driver, for a kernel or an NCCL call
LAUNCHES_AHEAD = 1024  # of its GPU, before the host must wait

_NARROW_GEMM_FLOPS, _WIDE_GEMM_FLOPS, _WIDE_FROM = 550e12, 650e12, 1024  # by the shortest side
_NARROW_HEAD_FLOPS, _WIDE_HEAD_FLOPS, _WIDE_HEAD_FROM = 300e12, 480e12, 128
_FP32_FLOPS = 50e12  # without tensor cores
# Bytes a second.
_VECTORISED, _STRIDED = 2.7e12, 1.7e12
_NVLINK, _NODE_CARDS, _ONE_LINK = 350e9, 350e9, 35e9  # the cards of a full node, used by one ring
_CARDS_PER_NODE = 8
_SHORTEST_KERNEL, _NCCL_LATENCY, _GLOO_HOP = 2e-6, 15e-6, 75e-6
_HOST_SECONDS_PER_GRAPH_NODE = 1e-6


def gemm_seconds(flops: float, moved: float, shortest_side: int, bf16: bool) -> float:
    rate = _WIDE_GEMM_FLOPS if shortest_side >= _WIDE_FROM else _NARROW_GEMM_FLOPS
    return max(flops / (rate if bf16 else _FP32_FLOPS), memory_seconds(moved))


def attention_seconds(flops: float, moved: float, head_width: int, bf16: bool) -> float:
    rate = _WIDE_HEAD_FLOPS if head_width >= _WIDE_HEAD_FROM else _NARROW_HEAD_FLOPS
    return max(flops / (rate if bf16 else _FP32_FLOPS), memory_seconds(moved))


def memory_seconds(moved: float, vectorised: bool = True) -> float:
    """Returns the time of a kernel that only moves bytes.

    PyTorch's are slower where they cast, broadcast, stride or sum.
    """
    return max(moved / (_VECTORISED if vectorised else _STRIDED), _SHORTEST_KERNEL)


def graph_seconds(kernels: float) -> float:
    """The host's time to replay a CUDA graph."""
    return HOST_SECONDS_PER_LAUNCH + kernels * _HOST_SECONDS_PER_GRAPH_NODE


def ring_seconds(sent: float, members: int, members_per_node: int) -> float:
    """Returns the time of a ring collective in which each rank sends `sent` bytes.

    Between nodes, it uses the network cards of its members in each node.
    """
    cards = _NODE_CARDS * min(1, members_per_node / _CARDS_PER_NODE)
    return _NCCL_LATENCY + sent / (_NVLINK if members <= members_per_node else cards)


def all_to_all_seconds(sent: float, members: int, members_per_node: int) -> float:
    """Returns the time of an all-to-all. What leaves the node goes through each GPU's own network card."""
    leaving = sent * max(0, members - members_per_node) / max(1, members - 1)
    return _NCCL_LATENCY + max(leaving / _ONE_LINK, (sent - leaving) / _NVLINK)


def transfer_seconds(sent: float, same_node: bool) -> float:
    """Returns the time to send `sent` bytes from one GPU to another."""
    return _NCCL_LATENCY + sent / (_NVLINK if same_node else _ONE_LINK)


def gloo_seconds(members: int) -> float:
    """Returns the time of a small all-reduce between the hosts, which goes twice around the ring."""
    return 2 * (members - 1) * _GLOO_HOP
