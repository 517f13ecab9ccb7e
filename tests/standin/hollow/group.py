"""A process group whose other members need not exist. They are taken to hold what this rank holds."""

from collections import defaultdict
from functools import cached_property

import torch
import torch.distributed as dist

from megadeep.description.work import bytes_sent
from megadeep.plan.events import Collective, HostCollective, Transfer
from tests.standin.hollow.memory import is_hollow
from tests.standin.host_view import on_host

BACKEND = "hollow"


class Work(dist.Work):
    """As NCCL's, it keeps its tensors alive, and `wait` holds up the current stream but not the host."""

    def __init__(self, trace, tensors, mark=None):
        super().__init__()
        self._trace, self._tensors, self.mark = trace, tensors, mark

    def wait(self, timeout=None):
        if self.mark is not None:
            self._trace.wait(self._trace.stream, self.mark)
        self._tensors = None
        return True

    def is_completed(self):
        return True


class Group(dist.ProcessGroup):
    """Like NCCL, it has one stream for collectives, and one for each peer's transfers."""

    trace = None
    label = None  # for its collectives' events, in place of its name

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._streams = defaultdict(self.trace.new_stream)

    _device_types = property(lambda self: [torch.device("cpu"), torch.device("cuda")])
    group_name = property(lambda self: self._name)
    ranks = cached_property(lambda self: tuple(dist.get_process_group_ranks(self)))

    def _set_group_name(self, name):
        self._name = name

    def getBackendName(self):
        return BACKEND

    def barrier(self, opts):
        return self._collective("barrier", [torch.empty(0)], 0)

    def allreduce(self, tensors, opts):
        return self._collective("all-reduce", tensors, tensors[0].nbytes)

    def reduce(self, tensors, opts):
        return self._collective("reduce", tensors, tensors[0].nbytes)

    def broadcast(self, tensors, opts):
        return self._collective("broadcast", tensors, tensors[0].nbytes)

    def allgather(self, outputs, inputs, opts):
        for output in outputs[0]:
            _repeat(inputs[0], output)
        return self._collective("all-gather", [*inputs, *outputs[0]], inputs[0].nbytes * self.size())

    def _allgather_base(self, whole, part, opts):
        _repeat(part, whole)
        return self._collective("all-gather", [whole, part], whole.nbytes)

    def _reduce_scatter_base(self, part, whole, opts):
        return self._collective("reduce-scatter", [whole, part], whole.nbytes)

    def alltoall_base(self, output, source, output_sizes, source_sizes, opts):
        kept = source.split(source_sizes or len(source) // self.size())[self.rank()]
        if not source_sizes:
            _repeat(kept, output)
        sent = max(source.nbytes, output.nbytes) - kept.nbytes
        return self._collective("all-to-all", [source, output], sent, False)

    # Their names since torch 2.13.
    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base
    all_to_all_single = alltoall_base

    def send(self, tensors, peer, tag):
        return self._transfer(tensors[0], peer, sends=True)

    def recv(self, tensors, peer, tag):
        return self._transfer(tensors[0], peer, sends=False)

    def _collective(self, name, tensors, size, ring=True):
        if not tensors[0].is_cuda:
            self.trace.events.append(HostCollective(name, self._name, self.ranks))
            return Work(self.trace, tensors)
        sent = bytes_sent(name, size, self.size()) if ring else size
        event = Collective(self._streams[None], name, self.label or self._name, self.ranks, sent)
        return Work(self.trace, tensors, self._begin(event))

    def _transfer(self, tensor, peer, sends):
        work = Work(self.trace, [tensor])
        work.mark = self._begin(
            Transfer(self._streams[peer], self._name, self.ranks[peer], sends, tensor.nbytes)
        )
        return work

    def _begin(self, event):
        self.trace.wait(event.stream, self.trace.mark(self.trace.stream))
        self.trace.events.append(event)
        return self.trace.mark(event.stream)


def _values(tensor):
    return on_host(tensor) if tensor.is_cuda else tensor


def _repeat(part, whole):
    if not is_hollow(part) and not is_hollow(whole) and part.numel():
        _values(whole).view(-1, part.numel()).copy_(_values(part).flatten().clone())


def _no_batches(transfers):
    raise NotImplementedError("a hollow GPU does not model batch_isend_irecv")


def install(trace):
    Group.trace, dist.batch_isend_irecv = trace, _no_batches
    dist.Backend.register_backend(BACKEND, Group, devices=["cpu", "cuda"])
