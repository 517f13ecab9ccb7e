"""The stand-in refuses what CUDA and NCCL refuse, and counts what it is asked to do."""

import ctypes
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests import standin
from tests.commands import run
from tests.gpu.support import standin_only
from tests.ranks import on_ranks

pytestmark = standin_only


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


MISTAKES = {
    "a host tensor": (lambda: ones(3) + torch.ones(3), "same device"),
    "another GPU": (lambda: ones(3) + ones(3).to("cuda:1"), "same device"),
    "a host table": (lambda: F.embedding(ones(3).long(), torch.ones(4, 4)), "same device"),
    "a host mask": (lambda: _attend(torch.float32, 4, torch.zeros(8, 8)), "same device"),
    "a host generator": (lambda: ones(3).normal_(generator=torch.Generator()), "generator"),
    "numpy": (lambda: ones(3).numpy(), "Tensor.cpu"),
    "a ninth GPU": (lambda: torch.cuda.set_device(8), "invalid device ordinal"),
    "a strided all-reduce": (lambda: dist.all_reduce(ones(3, 3).t()), "contiguous"),
}


def _make_mistake(world, name):
    MISTAKES[name][0]()


@pytest.mark.parametrize("name", MISTAKES)
def test_it_refuses(name):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=MISTAKES[name][1]):
        on_ranks(1, _make_mistake, name, device="cuda")


def _look_around(world):
    ctypes.CDLL("libcuda.so.1")
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,5"
    return torch.empty(5, device="cuda").isnan().all().item(), torch.cuda.device_count()


def test_there_is_a_driver_and_fresh_memory_is_nan():
    assert on_ranks(1, _look_around, device="cuda") == [(True, 2)]


def _sum_over_ranks(world):
    x = ones(100)
    with standin.counted() as counts:
        work = dist.all_reduce(x, async_op=True)
        with pytest.raises(RuntimeError, match=r"aten::sum, which reads .* NCCL's allreduce, which writes"):
            x.sum()
        work.wait()
        x.sum().item()
        late = (x * 2).cpu()
    return late.unique().tolist(), dict(counts)


def test_a_result_is_off_limits_until_its_wait_and_the_work_is_counted():
    counts = {
        "launch": {"aten::sum": 1, "aten::mul": 1},
        "sync": {"aten::_local_scalar_dense": 1, "device to host": 1},
        "nccl": {"allreduce": 1},
        "sent": {"allreduce": 400},
        "connect": {"group 0: allreduce that sends 400 bytes": 1},
    }
    assert on_ranks(2, _sum_over_ranks, device="cuda") == [([4.0], counts)] * 2


def _overwrite_while_sending(world):
    x = ones(3)
    work = dist.irecv(x, 0) if world.rank else dist.isend(x, 1)
    if not world.rank:
        x.zero_()
    work.wait()


def test_an_input_must_not_change_before_its_wait():
    with pytest.raises(RuntimeError, match=r"aten::zero_, which writes .* NCCL's send, which reads"):
        on_ranks(2, _overwrite_while_sending, device="cuda")


def _both_send_first(world, device, batched):
    mine, theirs = (torch.full([3], value, device=device) for value in (world.rank, -5))
    transfers = [dist.P2POp(dist.isend, mine, 1 - world.rank), dist.P2POp(dist.irecv, theirs, 1 - world.rank)]
    works = dist.batch_isend_irecv(transfers) if batched else [t.op(t.tensor, t.peer) for t in transfers]
    for work in works:
        work.wait()
    return theirs.tolist()


def test_two_ranks_that_both_send_first_fail_though_gloo_or_a_batch_lets_them():
    for device, batched in (("cpu", False), ("cuda", True)):
        assert on_ranks(2, _both_send_first, device, batched, device="cuda") == [[1] * 3, [0] * 3]
    with pytest.raises(RuntimeError, match=r"NCCL would hang.* send of 24 bytes here, and a send"):
        on_ranks(2, _both_send_first, "cuda", False, device="cuda")


def _attend(dtype, key_heads, mask):
    queries, keys = ones(1, 4, 8, 16, dtype=dtype), ones(1, key_heads, 8, 16, dtype=dtype)
    with standin.counted() as counts:
        F.scaled_dot_product_attention(queries, keys, keys, mask, enable_gqa=key_heads < 4)
    return next(iter(counts["attention"]))


def _back_ends(world):
    bf16, mask = torch.bfloat16, ones(8, 8, dtype=torch.bool)
    return [
        _attend(bf16, 2, None),
        _attend(bf16, 4, mask),
        _attend(bf16, 2, mask),
        _attend(torch.float, 2, None),
    ]


@pytest.mark.parametrize("gpu", ["A100", "H100"])
def test_attention_takes_the_back_end_that_cuda_would(monkeypatch, gpu):
    monkeypatch.setenv("STANDIN_GPU", gpu)
    cudnn_leads = gpu == "H100" and torch.__version__ >= "2.9"
    expected = ["cudnn", "cudnn", "cudnn", "math"] if cudnn_leads else ["flash", "efficient", "math", "math"]
    assert on_ranks(1, _back_ends, device="cuda") == [expected]


def test_it_declines_a_cuda_build_of_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__, cuda, hip = '2.8.0+cu128', '12.8', None")
    script = Path(standin.__file__).with_name("run.sh")
    status, out, err = run(script, "echo", "ran", env={"PYTHONPATH": str(tmp_path)})
    assert (status, out) == (1, "")
    assert err == "error: the stand-in GPUs need a CPU build of torch, and 2.8.0+cu128 is a GPU build\n"
