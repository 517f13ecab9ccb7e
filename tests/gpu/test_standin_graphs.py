"""The stand-in captures and replays as CUDA does, and copies through pinned memory as late as CUDA may."""

import threading
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist

from tests import standin
from tests.gpu.support import standin_only
from tests.ranks import on_ranks

pytestmark = standin_only


def ones(*shape):
    return torch.ones(*shape, device="cuda")


def captured(function, **options):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        result = function()
    return graph, result


def _replay_with_new_values(world):
    x, total, number, on_host = ones(3), ones(3), [2.0], torch.tensor(1.0)
    dist.all_reduce(ones(1))

    def work():
        y = x * number[0] * on_host
        dist.all_reduce(y)
        total.add_(y)
        return y

    graph, y = captured(work)
    assert y.isnan().all() and total.tolist() == [1] * 3  # Nothing has run.
    x.fill_(5), number.insert(0, 100.0), on_host.fill_(100)
    with standin.counted() as counts:
        graph.replay(), graph.replay()
    return y.tolist(), total.tolist(), dict(counts)


def test_a_replay_reads_new_values_but_keeps_the_old_scalars():
    replayed = {"aten::mul": 4, "aten::add_": 2, "nccl::allreduce": 2}
    counts = {"launch": {"graph": 2}, "replayed": replayed, "sent": {"allreduce": 24}}
    assert on_ranks(2, _replay_with_new_values, device="cuda") == [([20] * 3, [41] * 3, counts)] * 2


def _replay_on_freed_memory():
    table = [ones(3)]
    graph, _ = captured(lambda: table[0] + 1)
    table[0] = ones(3)
    graph.replay()


def _swallow_a_synchronisation():
    with suppress(RuntimeError):
        ones(1).item()


def _keep_an_old_autograd_graph():
    weight = ones(3).requires_grad_()
    old = weight * 2  # It keeps the node that adds to weight.grad, and so that node's stream.
    captured(lambda: (weight * 3).sum().backward())
    return old


def _leave_a_collective_unjoined():
    dist.all_reduce(x := ones(3))
    captured(lambda: dist.all_reduce(x, async_op=True))


def _outlive_the_group():
    dist.all_reduce(x := ones(3))
    graph, _ = captured(lambda: dist.all_reduce(x))
    dist.destroy_process_group()
    return graph


def _wait_in_another_thread():
    thread = threading.Thread(target=_swallow_a_synchronisation)
    thread.start(), thread.join()
    return ones(1)


def _refill_pinned_memory():
    batch = torch.ones(3, pin_memory=True)
    batch.to("cuda", non_blocking=True)
    batch.zero_()
    torch.cuda.synchronize()


MISTAKES = {
    "a value read": (lambda: captured(lambda: ones(1).item()), "previous error during capture"),
    "a host table": (lambda: captured(lambda: torch.ones(3).cuda()), "previous error during capture"),
    "a hidden error": (lambda: captured(_swallow_a_synchronisation), "previous error during capture"),
    "another thread": (lambda: captured(_wait_in_another_thread), "previous error during capture"),
    "the default stream": (lambda: torch.cuda.CUDAGraph().capture_begin(), "non-default stream"),
    "a stale address": (_replay_on_freed_memory, "stale address: aten::add"),
    "a stale stream": (_keep_an_old_autograd_graph, "during capture|legacy stream"),
    "no wait": (_leave_a_collective_unjoined, "unjoined work"),
    "no warm-up": (lambda: captured(lambda: dist.all_reduce(ones(3))), "cannot connect"),
    "no release": (_outlive_the_group, "NCCL would hang"),
    "a refilled batch": (_refill_pinned_memory, "pinned memory was changed"),
}


def _make_mistake(world, name):
    MISTAKES[name][0]()


@pytest.mark.parametrize("name", MISTAKES)
def test_it_refuses(name):
    with pytest.raises(RuntimeError, match=MISTAKES[name][1]):
        on_ranks(1, _make_mistake, name, device="cuda")


def _share_a_pool(world):
    x, before = ones(128), torch.cuda.memory_reserved()
    first, a = captured(lambda: (x + 1) * 2)
    second, b = captured(lambda: x * 7, pool=first.pool(), capture_error_mode="thread_local")
    captured(_wait_in_another_thread, capture_error_mode="thread_local")
    first.replay(), second.replay()
    in_order = a[0].item(), b[0].item()
    first.replay()
    return in_order, b[0].item(), torch.cuda.memory_reserved() - before


def test_graphs_that_share_a_pool_overwrite_each_other_out_of_order():
    assert on_ranks(1, _share_a_pool, device="cuda") == [((4, 7), 2, 1024)]


def _graph_a_module(world):
    layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU()).cuda()
    x = torch.randn(2, 4).cuda().requires_grad_()
    expected = torch.autograd.grad(layers(x).square().sum(), [x, *layers.parameters()])
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda.graph.default_capture_stream = side
        graphed = torch.cuda.make_graphed_callables(layers, (ones(2, 4).requires_grad_(),), 0)
    found = torch.autograd.grad(graphed(x).square().sum(), [x, *layers.parameters()])
    return all(map(torch.equal, found, expected))


def test_torchs_own_graphed_callables_work():
    assert on_ranks(1, _graph_a_module, device="cuda") == [True]


def _copy_both_ways(world):
    with standin.counted() as counts:
        x = torch.ones(3).pin_memory().to("cuda", non_blocking=True)
        first = x.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream().record_event()
        second = x.to("cpu", non_blocking=True)
        seen = [first.sum().item()]
        copied.synchronize()
        seen += [first.sum().item(), second.sum().item()]
        torch.ones(3).to("cuda", non_blocking=True)  # pageable
        seen += [second.sum().item()]
    return str(seen), dict(counts)


def test_a_copy_to_pinned_memory_arrives_with_the_wait():
    counts = {
        "transfer": {"host to device": 1, "device to host": 2},
        "sync": {"Event.synchronize": 1, "host to device": 1},
    }
    assert on_ranks(1, _copy_both_ways, device="cuda") == [("[nan, 3.0, nan, 3.0]", counts)]
