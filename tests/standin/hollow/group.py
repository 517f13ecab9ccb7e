"""A process group whose other members need not exist. They are taken to hold what this rank holds."""

from collections import defaultdict, deque
from functools import cached_property

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.standin.hollow.memory import is_hollow
from tests.standin.hollow.trace import Collective, HostCollective, Transfers
from tests.standin.host_view import on_host

BACKEND = "hollow"


class Work(dist.Work):
    """As NCCL's, it keeps its tensors alive, and `wait` holds up the current stream but not the host."""

    def __init__(self, trace, tensors=(), deliver=None):
        super().__init__()
        self._trace, self._tensors, self._deliver, self.mark = trace, tensors, deliver, None

    def wait(self, timeout=None):
        if self.mark is not None:
            self._trace.wait(self._trace.stream, self.mark)
        if self._deliver is not None:
            self._deliver()
        self._tensors = self._deliver = None
        return True

    def is_completed(self):
        return True


class Post:
    """Carries the values of small tensors between the processes that play ranks. A send never waits."""

    def __init__(self, inboxes):
        self._inboxes, self._arrived, self._expected = inboxes, defaultdict(deque), defaultdict(deque)

    def send(self, group, peer, tensor):
        if peer in self._inboxes and not is_hollow(tensor):
            self._inboxes[peer].put(((group, dist.get_rank()), _values(tensor).tolist()))

    def expect(self, group, peer, tensor):
        """Returns what fills the tensor, after those that were expected from this peer before it."""
        if peer not in self._inboxes or is_hollow(tensor):
            return None
        expected, arrived = self._expected[group, peer], self._arrived[group, peer]
        expected.append(tensor)

        def deliver():
            while any(waiting is tensor for waiting in expected):
                while not arrived:
                    sender, values = self._inboxes[dist.get_rank()].get()
                    self._arrived[sender].append(values)
                first = _values(expected.popleft())
                first.copy_(torch.tensor(arrived.popleft(), dtype=first.dtype).view_as(first))

        return deliver


class Group(dist.ProcessGroup):
    """Like NCCL, it has one stream for collectives and batches, and one for each peer's single transfers."""

    trace = post = None
    open_batch = None  # the transfers so far of the present call of batch_isend_irecv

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

    def set_timeout(self, timeout):
        pass

    def barrier(self, opts):
        return self._collective("barrier", [torch.empty(0)], 0)

    def allreduce(self, tensors, opts):
        return self._collective("all-reduce", tensors, 2 * tensors[0].nbytes)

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
        return self._collective("all-to-all", [source, output], max(source.nbytes, output.nbytes))

    # Their names since torch 2.13.
    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base
    all_to_all_single = alltoall_base

    def send(self, tensors, peer, tag):
        self.post.send(self._name, self.ranks[peer], tensors[0])
        return self._transfer(True, tensors[0], peer, Work(self.trace, tensors))

    def recv(self, tensors, peer, tag):
        deliver = self.post.expect(self._name, self.ranks[peer], tensors[0])
        return self._transfer(False, tensors[0], peer, Work(self.trace, tensors, deliver))

    def _collective(self, name, tensors, size):
        work, sent = Work(self.trace, tensors), size * (self.size() - 1) // self.size()
        if tensors[0].is_cuda:
            event = Collective(self._streams[None], name, self._name, self.ranks, sent, self.trace.labels[-1])
            work.mark = self._begin(event)
        else:
            self.trace.events.append(HostCollective(name, self._name, self.ranks))
        return work

    def _transfer(self, sends, tensor, peer, work):
        transfer = sends, (self.ranks[peer], tensor.nbytes), work
        if Group.open_batch is None:
            self.begin_transfers(self._streams[peer], [transfer])
        else:
            Group.open_batch.append(transfer)
        return work

    def begin_transfers(self, stream, transfers):
        sends, receives = (tuple(what for way, what, _ in transfers if way == out) for out in (True, False))
        mark = self._begin(Transfers(stream, self._name, sends, receives))
        for *_, work in transfers:
            work.mark = mark

    def _begin(self, event):
        self.trace.wait(event.stream, self.trace.mark(self.trace.stream))
        self.trace.events.append(event)
        return self.trace.mark(event.stream)


def _values(tensor):
    return on_host(tensor) if tensor.is_cuda else tensor


def _repeat(part, whole):
    if not is_hollow(part) and not is_hollow(whole) and part.numel():
        _values(whole).view(-1, part.numel()).copy_(_values(part).flatten().clone())


def install(trace, inboxes):
    def batch_isend_irecv(transfers):
        group, Group.open_batch = transfers[0].group, []
        works = [each.op(each.tensor, each.peer, each.group, each.tag) for each in transfers]
        batch, Group.open_batch = Group.open_batch, None
        group.begin_transfers(group._streams[None], batch)
        return works

    Group.trace, Group.post = trace, Post(inboxes)
    dist.Backend.register_backend(BACKEND, Group, devices=["cpu", "cuda"])
    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = batch_isend_irecv
