"""Stopping and going on, on GPUs and between a GPU and a CPU."""

import pytest
import torch

from tests.gpu.support import BF16, BRIEF, GPU, standin_only
from tests.runs import assert_same_bits, layout, train

pytestmark = pytest.mark.slow
FOUR_STEPS = BRIEF | {"train.steps": 4}


def resumed_and_unbroken(folder, *settings):
    train(folder / "resumed", FOUR_STEPS, GPU, BF16, *settings, {"train.stop_after": 2})
    return [train(folder / name, FOUR_STEPS, GPU, BF16, *settings) for name in ("resumed", "unbroken")]


@pytest.mark.parametrize("split", [layout(), layout(pipeline=2, data=2)], ids=["one GPU", "four"])
def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, monkeypatch, split):
    monkeypatch.setenv("STANDIN_NONDETERMINISTIC", "1")
    resumed, unbroken = resumed_and_unbroken(tmp_path, split, {"train.deterministic": True})
    assert_same_bits(resumed.last, unbroken.last)
    assert resumed.column("loss") == unbroken.column("loss")


@standin_only
def test_without_that_setting_it_is_only_close(tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_NONDETERMINISTIC", "1")
    resumed, unbroken = resumed_and_unbroken(tmp_path)
    assert resumed.column("loss") != unbroken.column("loss")
    torch.testing.assert_close(resumed.column("loss"), unbroken.column("loss"), rtol=2e-2, atol=0)


def test_a_checkpoint_moves_from_a_cpu_to_gpus_and_back(tmp_path):
    settings = BRIEF | {"train.steps": 6}
    before = train(tmp_path / "moved", settings, {"train.stop_after": 2})
    for move in (GPU | layout(tensor=2) | {"train.stop_after": 4}, {}):
        after = train(tmp_path / "moved", settings, move)
        assert_same_bits(after.first, before.last)
        before = after
    unbroken = train(tmp_path / "unbroken", settings)
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(after.column(key), unbroken.column(key), rtol=1e-4, atol=0)
