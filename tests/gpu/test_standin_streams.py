"""The stand-in knows which work its streams put in order. Each fault here is one dropped wait."""

import mmap
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megadeep import ops
from megadeep.plan.events import HostCopy, Launch, Synchronise
from tests import standin
from tests.gpu.support import standin_only
from tests.ranks import on_ranks
from tests.standin import hollow

pytestmark = standin_only


def _registered(count):
    host = torch.from_numpy(np.frombuffer(mmap.mmap(-1, 4 * count), np.float32))
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.nbytes, 0))
    return host


def _unregister(host):
    torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(host.data_ptr()))


def _error_of(function, *args):
    try:
        function(*args)
    except RuntimeError as error:
        return str(error)
    finally:
        torch.cuda.synchronize()


def _pin_and_unpin(world):
    host, device = _registered(8), torch.ones(4, device="cuda")
    assert host[4:].is_pinned()
    again = torch.cuda.cudart().cudaHostRegister(host[4:].data_ptr(), 16, 0)
    assert "already mapped" in _error_of(torch.cuda.check_error, again)
    with standin.counted() as counts:
        host[4:].copy_(device, non_blocking=True)
    assert dict(counts) == {"transfer": {"device to host": 1}}
    assert "still using it" in _error_of(_unregister, host)
    assert not host.is_pinned()
    assert "registered memory region" in _error_of(_unregister, host)


def test_registered_memory_is_pinned():
    on_ranks(1, _pin_and_unpin, device="cuda")


def _round_trips(host, dropped=None):
    """Writes a range, reads a part of it and writes another part, while the host waits for nothing."""
    up, down = torch.cuda.Stream(), torch.cuda.Stream()
    first, second = torch.arange(6.0, device="cuda"), torch.full([2], 9.0, device="cuda")
    back = torch.zeros(4, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(down):
        host.copy_(first, non_blocking=True)
        written = down.record_event()
    if dropped != "read":
        up.wait_event(written)
    with torch.cuda.stream(up):
        back.copy_(host[1:5], non_blocking=True)
    if dropped != "write":
        down.wait_stream(up)
    with torch.cuda.stream(down):
        host[4:].copy_(second, non_blocking=True)
    torch.cuda.current_stream().synchronize()  # the wrong stream
    assert host.isnan().all()
    written.synchronize()
    assert host[:4].tolist() == [0, 1, 2, 3]
    assert host[4:].isnan().all()
    down.synchronize()
    assert (host.tolist(), back.tolist()) == ([0, 1, 2, 3, 9, 9], [1, 2, 3, 4])


def _change_the_source():
    host = torch.ones(3).pin_memory()
    host.to("cuda", non_blocking=True)
    host.zero_()
    torch.cuda.synchronize()


def _copy_through_pinned_memory(world):
    host = _registered(6)
    _round_trips(host)
    assert "still reading it" in _error_of(_change_the_source)
    return [_error_of(_round_trips, host, dropped) for dropped in ("read", "write")]


def test_copies_of_the_same_pinned_memory_must_be_in_order():
    [(read, write)] = on_ranks(1, _copy_through_pinned_memory, device="cuda")
    race = "a race in pinned memory: a copy to the {} on stream {} does not wait "
    race += "for a copy to the {} on stream {}"
    assert (read, write) == (race.format("device", 3, "host", 4), race.format("host", 6, "device", 5))


def _offload_without_values(world):
    trace, _ = hollow.install()
    host, side = _registered(1024).fill_(7), torch.cuda.Stream()
    device = torch.empty(1024, dtype=torch.bfloat16, device="cuda")
    with torch.cuda.stream(side):
        device.copy_(host, non_blocking=True)
        host[:10].copy_(torch.empty(10, device="cuda"), non_blocking=True)
    torch.ones(8).pin_memory().to("cuda", non_blocking=True)  # as a step's tokens come
    assert host[:4].to("cuda").tolist() == [0] * 4
    assert host.unique().tolist() == [7]
    return [event for event in trace.take() if type(event) in (HostCopy, Launch, Synchronise)]


def test_a_hollow_gpu_traces_copies_of_registered_memory_and_leaves_it_alone():
    [(up, cast, down, blocking, wait, _)] = on_ranks(1, _offload_without_values, device="cuda")
    assert (up, down, blocking) == (HostCopy(1, 4096, True), HostCopy(1, 40, False), HostCopy(0, 16, True))
    assert (cast.stream, cast.kernel.moved, type(wait)) == (1, 6 * 1024, Synchronise)


def _ones(*shape):
    return torch.ones(*shape, device="cuda")


def _beside():
    """A new stream, which follows what the current one has so far."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    return side


def _join(stream, waits):
    if waits:
        torch.cuda.current_stream().wait_stream(stream)


def _read_a_result(waits):
    x = _ones(4)
    with torch.cuda.stream(side := _beside()):
        x[1:].mul_(2)
    x[0].neg_()
    _join(side, waits)
    x.sum()


def _refill_a_source(waits):
    x, host = _ones(4), torch.empty(4).pin_memory()
    with torch.cuda.stream(side := _beside()):
        host.copy_(x, non_blocking=True)
    x.sum()  # Reads need no order.
    _join(side, waits)
    x.zero_()


def _write_columns(waits):
    x = _ones(4, 6)
    with torch.cuda.stream(side := _beside()):
        x[:, 1:3].zero_()
    x[:, 3:].neg_()
    x[:, 0].neg_()
    _join(side, waits)
    x.t()[2, 3].neg_()


def _replace_a_kernels_weight(waits):
    x, weight = _ones(2, 8), _ones(8)
    with torch.cuda.stream(side := _beside()):
        ops.residual_norm(x, x, weight, None, 2.0, kernels="native")
    weight.sum()
    _join(side, waits)
    weight.copy_(x[0])


def _read_a_kernels_result(waits):
    x = _ones(2, 8)
    with torch.cuda.stream(side := _beside()):
        out = ops.residual_norm(x, x, x[0], None, 2.0, kernels="native")
    _join(side, waits)
    out.cpu()


def _reuse_a_collectives_input(waits):
    whole = _ones(4)
    with torch.cuda.stream(side := _beside()):
        dist.all_gather_into_tensor(torch.empty_like(whole), whole, async_op=True).wait()
    _join(side, waits)
    whole.zero_()


def _refill_a_graphs_input(waits):
    x, graph, side = _ones(4), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        x.exp()
    graph.replay()
    with torch.cuda.stream(_beside() if waits else side):
        x.zero_()


def _take_over_freed_memory(waits):
    side = _beside()
    _ones(4).neg_()
    x = torch.empty(4, device="cuda")
    with torch.cuda.stream(_beside() if waits else side):
        x.zero_()


def _free_before_a_wait(waits):
    x = _ones(4)
    with torch.cuda.stream(side := _beside()):
        x.sum()
    del x
    _join(side, waits)
    _ones(4)


def _free_without_recording(records):
    x = _ones(4)
    with torch.cuda.stream(side := _beside()):
        x.neg_()
    if records:
        x.record_stream(side)
    del x
    _ones(4)


def _free_after_another_streams_wait(same_stream):
    work = dist.all_reduce(_ones(4), async_op=True)
    with torch.cuda.stream(None if same_stream else torch.cuda.Stream()):
        work.wait()
    _ones(4)


def _use_released_storage(restored):
    x = _ones(4)
    view = x[2:]
    x.untyped_storage().resize_(0)
    if restored:
        x.untyped_storage().resize_(16)
    view.zero_()


FAULTS = {
    _read_a_result: "device memory: aten::sum, which reads it on stream 0, .* aten::mul_, which writes",
    _refill_a_source: "aten::zero_, which writes .* for device to host, which reads",
    _write_columns: "aten::neg_, which writes .* for aten::zero_, which writes",
    _replace_a_kernels_weight: "aten::copy_, which writes .* for megadeep::forward, which reads",
    _read_a_kernels_result: "device to host, which reads .* for megadeep::forward, which writes",
    _reuse_a_collectives_input: "aten::zero_, which writes .* for NCCL's _allgather_base, which reads",
    _refill_a_graphs_input: "aten::zero_, which writes .* for a graph's aten::exp, which reads",
    _take_over_freed_memory: "aten::zero_, which writes .* for a freed tensor's last kernel",
    _free_before_a_wait: "freed too early: stream 0 .* for aten::sum",
    _free_without_recording: "freed too early: stream 0 .* for aten::neg_",
    _free_after_another_streams_wait: "freed too early: stream 0 .* for NCCL's allreduce",
    _use_released_storage: "aten::zero_ got a tensor whose storage has been resized to nothing",
}


def _with_and_without_faults(world):
    return {code: [_error_of(code, right) for right in (True, False)] for code in FAULTS}


@pytest.fixture(scope="module")
def errors():
    return on_ranks(1, _with_and_without_faults, device="cuda")[0]


@pytest.mark.parametrize("code", FAULTS)
def test_a_fault_in_the_use_of_device_memory_is_named_and_its_cure_passes(errors, code):
    cured, planted = errors[code]
    assert cured is None
    assert re.search(FAULTS[code], str(planted)), planted
