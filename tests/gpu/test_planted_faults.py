"""Faults that no run on CPUs notices, planted in a real training run. Each must show on the stand-in."""

import types

import pytest
import torch
import torch.distributed as dist

from tests.gpu.support import BRIEF, GPU, standin_only
from tests.runs import layout, train

pytestmark = [standin_only, pytest.mark.slow]


def _leave_tables_on_the_host(trainer):
    arange = torch.arange
    torch.arange = lambda *bounds, device=None, **options: arange(*bounds, **options)


def test_a_table_left_on_the_host(tmp_path):
    settings = BRIEF | {"model.positions": "rope"}
    train(tmp_path / "cpu", settings, before=_leave_tables_on_the_host)
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        train(tmp_path / "gpu", settings, GPU, before=_leave_tables_on_the_host)


def _drop_the_wait(trainer):
    all_reduce = dist.all_reduce

    def without_wait(*args, **options):
        return all_reduce(*args, **options) and types.SimpleNamespace(wait=lambda: None)

    dist.all_reduce = without_wait


def test_a_dropped_wait(tmp_path):
    with pytest.raises(RuntimeError, match=r"a race in device memory.* does not wait for NCCL's allreduce"):
        train(tmp_path, BRIEF, GPU, layout(tensor=2), {"train.steps": 1}, before=_drop_the_wait)
