"""The seconds that each event takes on the modelled cluster. `per_node` is the number of GPUs in a node."""

from functools import lru_cache

from megadeep.config.layout import fewest_in_a_node
from megadeep.description.work import Kernel
from megadeep.plan import hardware
from megadeep.plan.events import Bundle, Collective, Event, Graph, Launch, Mark, Transfer, Wait

_fewest_in_a_node = lru_cache(4096)(fewest_in_a_node)


@lru_cache(4096)
def kernel_seconds(kernel: Kernel) -> float:
    if kernel.kind in ("gemm", "attention"):
        seconds = hardware.gemm_seconds if kernel.kind == "gemm" else hardware.attention_seconds
        return seconds(kernel.flops, kernel.moved, kernel.width, kernel.bf16)
    return hardware.memory_seconds(kernel.moved, kernel.vectorised)


def collective_seconds(event: Collective, per_node: int) -> float:
    seconds = hardware.all_to_all_seconds if event.name == "all-to-all" else hardware.ring_seconds
    return seconds(event.sent, len(event.ranks), _fewest_in_a_node(event.ranks, per_node))


def transfer_seconds(event: Transfer, rank: int, per_node: int) -> float:
    return hardware.transfer_seconds(event.size, _fewest_in_a_node((rank, event.peer), per_node) == 2)


def host_seconds(event: Event) -> float:
    """The time that the host takes to launch the event."""
    if type(event) is Graph:
        return hardware.graph_seconds(sum(type(node) not in (Mark, Wait) for node in event.events))
    launches = event.launches if type(event) is Bundle else type(event) in (Launch, Collective, Transfer)
    return hardware.HOST_SECONDS_PER_LAUNCH * launches


def as_graph(bundle: Bundle) -> Bundle:
    """The same kernels in a CUDA graph, which costs the host as much as a few launches."""
    return Bundle(bundle.seconds, hardware.graph_seconds(bundle.launches) / hardware.HOST_SECONDS_PER_LAUNCH)
