"""The process group "cpu:gloo,cuda:nccl", over gloo alone, with NCCL's rules for device tensors.

It is torch's first NCCL back end. With STANDIN_NCCL2, that is "nccl-legacy", and "nccl" is refused.
"""

import functools
import inspect
from collections import defaultdict
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.standin import machine
from tests.standin.graphs import CUDAGraph, is_capturing
from tests.standin.library import count
from tests.standin.pending import Captured, Pending, Queued
from tests.standin.point_to_point import Batches, Pair
from tests.standin.races import record_stream, tensors_in


class Config:
    __slots__ = ("max_ctas",)

    def __init__(self):
        self.max_ctas = None


class Options:
    """Like `ProcessGroupNCCL.Options`, it takes no attribute that it does not know."""

    __slots__ = ("_timeout", "config")

    def __init__(self):
        self._timeout, self.config = timedelta(minutes=10), Config()


class Group(dist.ProcessGroup):
    max_ctas = None
    open_batch = None  # an object that stands for the present call of batch_isend_irecv

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        # On the store as given, so that it meets a rank that asked for gloo only, as the real group does.
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
        self._pair = functools.cache(functools.partial(Pair, self._gloo, store, rank))
        self._batches, self._connected = Batches(self._gloo), False
        self._used = set()
        self._streams = defaultdict(torch.cuda.Stream)  # by peer; None for collectives and batches

    _device_types = property(lambda self: [torch.device("cpu"), torch.device("cuda")])
    group_name = property(lambda self: self._name)

    def _set_group_name(self, name):
        self._name = name

    def getBackendName(self):
        return "standin"

    def _get_backend(self, device):
        return self._gloo

    def set_timeout(self, timeout):
        self._gloo._set_default_timeout(timeout)

    def barrier(self, opts):
        count("gloo", "barrier")
        return self._gloo.barrier(opts)

    def allreduce(self, tensors, opts):
        sent = 2 * tensors[0].nbytes * (self.size() - 1) // self.size()
        return self._collective("allreduce", (tensors, opts), tensors, sent)

    def reduce(self, tensors, opts):
        is_root = opts.rootRank == self.rank()
        return self._collective("reduce", (tensors, opts), tensors, 0 if is_root else tensors[0].nbytes)

    def broadcast(self, tensors, opts):
        is_last = opts.rootRank == (self.rank() + 1) % self.size()
        return self._collective("broadcast", (tensors, opts), tensors, 0 if is_last else tensors[0].nbytes)

    def allgather(self, outputs, inputs, opts):
        sent = inputs[0].nbytes * (self.size() - 1)
        return self._collective("allgather", (outputs, inputs, opts), outputs, sent)

    def gather(self, outputs, inputs, opts):
        return self._collective(
            "gather", (outputs, inputs, opts), outputs, 0 if outputs else inputs[0].nbytes
        )

    def alltoall_base(self, output, source, output_sizes, source_sizes, opts):
        kept = source_sizes[self.rank()] if source_sizes else len(source) // self.size()
        sent = source.nbytes - kept * source.shape[1:].numel() * source.itemsize
        return self._collective(
            "alltoall_base", (output, source, output_sizes, source_sizes, opts), output, sent
        )

    all_to_all_single = alltoall_base  # since torch 2.13

    def _allgather_base(self, whole, part, opts):
        return self._whole_and_part("_allgather_base", whole, part, opts)

    def _reduce_scatter_base(self, part, whole, opts):
        return self._whole_and_part("_reduce_scatter_base", part, whole, opts)

    all_gather_single, reduce_scatter_single = _allgather_base, _reduce_scatter_base  # since torch 2.13

    def send(self, tensors, peer, tag):
        return self._transfer("send", tensors[0], peer, tag)

    def recv(self, tensors, peer, tag):
        return self._transfer("recv", tensors[0], peer, tag)

    def _whole_and_part(self, name, output, source, opts):
        part, whole = sorted((source, output), key=torch.numel)
        sent, given = part.nbytes * (self.size() - 1), (output, source)
        if source.is_cuda and 0 <= part.data_ptr() - whole.data_ptr() < whole.nbytes:
            if part.data_ptr() != whole.data_ptr() + self.rank() * part.nbytes:
                raise RuntimeError(f"{name}: in place, NCCL needs the part to be this rank's own slot")
            source = source.clone()
        return self._collective(name, (output, source, opts), output, sent, given)

    def _collective(self, name, arguments, outputs, sent, given=None):
        """`given` has the caller's tensors, if `arguments` has a copy in place of one."""
        if not _goes_by_nccl(name, tensors_in(arguments), sent):
            return getattr(self._gloo, name)(*arguments)
        self._use(name if name == "alltoall_base" else f"{name} that sends {sent} bytes")
        if is_capturing():
            if not self._connected:
                raise RuntimeError(f"{name}: NCCL cannot connect a group during a capture")
            return Captured(name, getattr(self._gloo, name), arguments, outputs, sent)
        self._connected = True
        begin = functools.partial(Pending, getattr(self._gloo, name), arguments, outputs)
        return Queued(name, self._streams[None], given or arguments, outputs, begin)

    def _transfer(self, name, tensor, peer, tag):
        if not _goes_by_nccl(name, [tensor], tensor.nbytes if name == "send" else 0):
            return getattr(self._gloo, name)([tensor], peer, tag)
        if is_capturing():
            raise NotImplementedError("the stand-in captures collectives, but no sends or receives")
        self._use(f"{name} with its rank {peer}")
        count("max_ctas", f"{name}: {self.max_ctas}")
        if Group.open_batch is None:
            stream, begin = self._streams[peer], lambda: self._pair(peer).begin(name, tensor)
        elif not self._connected and self.size() > 2:
            raise RuntimeError("NCCL would hang: a group's first call must involve all of its ranks")
        else:
            stream, begin = (
                self._streams[None],
                lambda: self._batches.begin(name, tensor, peer, Group.open_batch),
            )
        record_stream(tensor, stream)  # as ProcessGroupNCCL does for these, and not for collectives
        return Queued(name, stream, tensor, tensor if name == "recv" else [], begin)

    def _use(self, what):
        """NCCL connects a peer, or an algorithm, at its first use. The kind and size choose the algorithm."""
        if what not in self._used:
            self._used.add(what)
            count("connect", f"group {self._name}: {what}")


def _goes_by_nccl(name, tensors, sent):
    """Counts the call, and refuses what NCCL refuses."""
    if not any(tensor.is_cuda for tensor in tensors):
        count("gloo", name)
        return False
    for tensor in tensors:
        if tensor.device != torch.device("cuda", torch.cuda.current_device()):
            raise RuntimeError(f"{name}: a tensor is on {tensor.device}, which is not this rank's GPU")
        if not tensor.is_contiguous():
            raise ValueError(f"{name}: Tensors must be contiguous")
        if tensor.dtype in (torch.int16, torch.uint16):
            raise TypeError(f"{name}: NCCL does not support {tensor.dtype}")
    if not is_capturing():
        count("nccl", name)
        count("sent", name, sent)
    return True


def install():
    create, send_batch = distributed_c10d._new_process_group_helper, dist.batch_isend_irecv

    def create_without_nccl(*args, **options):
        call = inspect.signature(create).bind(*args, **options).arguments
        if "nccl" in call["backend"]:
            if call["backend"].endswith("nccl-legacy") != machine.has_nccl2():
                raise NotImplementedError(f"{call['backend']} is not the back end that the stand-in plays")
            if not torch.cuda.is_available():
                raise ValueError("ProcessGroupNCCL is only supported with GPUs, no GPUs found!")
            call |= {"backend": dist.Backend("standin"), "device_id": None}
        if (nccl := call.get("backend_options")) is None:
            return create(**call)
        if call["backend"] == "gloo":
            raise RuntimeError("NCCL's options would need a torch that was built with NCCL")
        if nccl._timeout != call["timeout"]:
            raise RuntimeError("torch would warn that the group's timeout overrides that of its options")
        group, store = create(**call)
        if isinstance(group, Group):
            group.max_ctas = nccl.config.max_ctas
        return group, store

    def batch_isend_irecv(transfers):
        Group.open_batch = object()
        try:
            return send_batch(transfers)
        finally:
            Group.open_batch = None

    def destroy_process_group(group=None):
        if group is None and CUDAGraph.with_collectives:
            raise RuntimeError(
                "NCCL would hang: it waits until the graphs that hold its collectives are gone"
            )
        destroy(group)

    destroy, dist.destroy_process_group = dist.destroy_process_group, destroy_process_group
    dist.Backend.register_backend("standin", Group, devices=["cpu", "cuda"])
    distributed_c10d._new_process_group_helper = create_without_nccl
    dist.batch_isend_irecv = distributed_c10d.batch_isend_irecv = batch_isend_irecv
    dist.ProcessGroupNCCL = SimpleNamespace(Options=Options)
    dist.is_nccl_available = lambda: True
    setattr(dist, "is_nccl-legacy_available", machine.has_nccl2)  # `is_backend_available` looks for it.
