"""The seconds that each event takes on the modelled cluster."""

from functools import lru_cache

from megadeep.config.layout import fewest_in_a_node
from megadeep.description.work import Kernel
from megadeep.plan.events import Bundle, Collective, Event, Graph, HostCopy, Launch, Mark, Transfer, Wait
from megadeep.plan.hardware import Hardware

_fewest_in_a_node = lru_cache(4096)(fewest_in_a_node)
_LAUNCHED = (Launch, Collective, Transfer, HostCopy)


def kernel_seconds(kernel: Kernel, hardware: Hardware) -> float:
    if kernel.kind == "gemm":
        return hardware.gemm_seconds(kernel.flops, kernel.moved, kernel.width, kernel.bf16, kernel.fp8)
    if kernel.kind == "attention":
        return hardware.attention_seconds(kernel.flops, kernel.moved, kernel.width, kernel.bf16)
    return hardware.memory_seconds(kernel.moved, kernel.vectorised)


def collective_seconds(event: Collective, hardware: Hardware) -> float:
    seconds = hardware.all_to_all_seconds if event.name == "all-to-all" else hardware.ring_seconds
    return seconds(event.sent, len(event.ranks), _fewest_in_a_node(event.ranks, hardware.per_node))


def transfer_seconds(event: Transfer, rank: int, hardware: Hardware) -> float:
    same_node = _fewest_in_a_node((rank, event.peer), hardware.per_node) == 2
    return hardware.transfer_seconds(event.size, same_node)


def host_seconds(event: Event, hardware: Hardware) -> float:
    """The time that the host takes to launch the event."""
    if type(event) is Graph:
        return hardware.graph_seconds(sum(type(node) not in (Mark, Wait) for node in event.events))
    return hardware.launch * (event.launches if type(event) is Bundle else type(event) in _LAUNCHED)


def as_graph(bundle: Bundle, hardware: Hardware) -> Bundle:
    """The same kernels in a CUDA graph, which costs the host as much as a few launches."""
    return Bundle(bundle.seconds, hardware.graph_seconds(bundle.launches) / hardware.launch)
