"""Which of PyTorch's kernels attention reaches on stand-in GPUs, and that its self-check can fail."""

import pytest
import torch
import torch.nn.functional as F

from megadeep.config.model import ModelConfig
from megadeep.errors import RunError
from megadeep.ops.attention import Heads
from megadeep.ops.self_check.attention import check_attention
from megadeep.runtime.compute import ComputeRequest, compute_for
from megadeep.runtime.launch import Launch
from tests.ops.cases import BF16, F32
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
GROUPED, UNALIGNED = Heads(4, 2, 16), Heads(3, 1, 6)
CASES = [  # dtype, heads, length, masked, and the kernel on an A100 and on an H100
    (BF16, GROUPED, 64, False, "FlashAttention", "cuDNN"),
    (BF16, GROUPED, 32, True, "memory-efficient", "cuDNN"),
    (BF16, GROUPED, 64, True, "memory-efficient", "memory-efficient"),
    (BF16, GROUPED, 4160, True, "memory-efficient", "memory-efficient"),
    (BF16, UNALIGNED, 9, True, "memory-efficient", "cuDNN"),
    (F32, GROUPED, 32, False, "memory-efficient", "memory-efficient"),
    (F32, UNALIGNED, 9, True, "memory-efficient", "memory-efficient"),
]


def _statuses(world):
    return [tuple(check_attention(torch.device("cuda", 0), *case[:4])) for case in CASES]


@pytest.mark.parametrize(("gpu", "column"), [("A100", 4), ("H100", 5)])
def test_it_stays_fused_matches_float64_and_avoids_cudnns_bad_lengths(monkeypatch, gpu, column):
    if torch.cuda.is_available():
        pytest.skip("a real GPU chooses its kernels by its own kind and cuDNN's version")
    monkeypatch.setenv("STANDIN_GPU", gpu)
    assert on_ranks(1, _statuses, device="cuda") == [[(case[column], "") for case in CASES]]


def _check_with_padding_ignored(world):
    sound = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, k, v, mask, **options: sound(
        q, k, v, None if q.is_cuda and mask.shape[2] == 1 else mask, **options
    )
    return check_attention(torch.device("cuda", 0), F32, GROUPED, 32, masked=True).mismatch


def test_the_self_check_covers_the_padding_mask():
    assert "the output is off" in on_ranks(1, _check_with_padding_ignored, device="cuda")[0]


def _choose_with_faulty_attention(world):
    sound = F.scaled_dot_product_attention
    F.scaled_dot_product_attention = lambda q, *others, **options: sound(
        q * (1 + q.is_cuda), *others, **options
    )
    model = ModelConfig(layers=1, hidden=32, heads=2)
    compute_for(ComputeRequest("cuda", "bf16"), model, 16, Launch(), world, print)


def test_a_wrong_attention_stops_the_job_before_it_starts():
    with pytest.raises(RunError, match=r"attention, .* failed its self-check on cuda:0: the output is off"):
        on_ranks(1, _choose_with_faulty_attention, device="cuda")
