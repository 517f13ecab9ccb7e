"""The stand-in knows which work its streams put in order. Each fault here is one dropped wait."""

import mmap

import numpy as np
import torch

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
