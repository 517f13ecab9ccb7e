"""The C++ twins of the activations, rotary positions, cross-entropy and streams, and their formulas."""

import math

import pytest
import torch
import torch.nn.functional as F

from megadeep.ops.attention import Heads
from megadeep.ops.backends import backend_for, native_backend
from megadeep.ops.cross_entropy import Objective
from megadeep.ops.rotary import Rotation
from megadeep.ops.self_check.elementwise import elementwise_results
from tests.ops.cases import BF16, F32
from tests.ops.elementwise_cases import CHECKS, check_seeds


def cpu(kernels="native"):
    return backend_for(torch.device("cpu"), kernels)


@pytest.mark.parametrize("kernel", CHECKS)
def test_the_twins_match_float64(kernel, instruction_set):
    check_seeds(kernel, cpu())


@pytest.mark.parametrize("kernel", ["activation", "cross_entropy", "streams"])
def test_the_formulas_match_float64(kernel):
    check_seeds(kernel, cpu("torch"))


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", CHECKS)
def test_a_gpu_matches_float64(kernel, cuda):
    check_seeds(kernel, native_backend(cuda))


@pytest.mark.parametrize(
    ("name", "formula"),
    [("gelu", F.gelu), ("gelu-tanh", torch.nn.GELU("tanh")), ("relu", F.relu), ("swiglu", F.silu)],
)
def test_an_activation_holds_from_the_tails_to_zero(name, formula, instruction_set):
    x = torch.cat([torch.linspace(-12, 12, 100_001), torch.tensor([0, 1e-30, -1e30, 1e30, torch.nan])])[None]
    found = (
        cpu().activation(name).kernel(torch.cat([torch.ones_like(x), x], dim=1) if name == "swiglu" else x)
    )
    torch.testing.assert_close(found.double(), formula(x.double()), rtol=1e-6, atol=5e-7, equal_nan=True)


@pytest.mark.parametrize("kernels", ["native", "torch"])
def test_a_logit_that_is_not_finite_spoils_only_its_own_loss_and_only_if_it_must(kernels):
    logits, targets = torch.zeros(4, 40), torch.tensor([0, 0, 0, -1])
    logits[:, 37] = torch.tensor([torch.nan, torch.inf, -torch.inf, torch.nan])
    steps, objective = cpu(kernels).cross_entropy, Objective(range(40), 40)
    _, losses = steps.combine(steps.summarise(logits, targets, objective), targets, objective)
    assert not losses[:2].isfinite().any()
    assert losses[2:].tolist() == pytest.approx([math.log(39), 0])


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_no_bit_depends_on_the_thread_count(dtype):
    original, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(elementwise_results(cpu(), dtype))
    finally:
        torch.set_num_threads(original)
    torch.testing.assert_close(*results, rtol=0, atol=0)


ROWS, ROTATION, TARGETS = torch.zeros(6, 24), Rotation.at(torch.arange(3), 8, 100.0), torch.zeros(6).long()


@pytest.mark.parametrize(
    "call",
    [
        lambda: cpu().activation("gelu").kernel(ROWS.t()),
        lambda: cpu().activation("swiglu").kernel(torch.zeros(6, 23)),
        lambda: cpu().activation("swiglu").redo(ROWS, ROWS, None),
        lambda: cpu().activation("gelu").redo(ROWS, ROWS.bfloat16(), None),
        lambda: cpu().activation("gelu").redo(ROWS, ROWS, torch.zeros(23)),
        lambda: cpu().rotate(ROWS, Heads(2, 1, 8), ROTATION),
        lambda: cpu().rotate(ROWS, Heads(2, 1, 6), ROTATION),
        lambda: cpu().cross_entropy.summarise(ROWS, TARGETS, Objective(range(25), 25)),
        lambda: cpu().cross_entropy.summarise(ROWS, TARGETS[:5], Objective(range(24), 24)),
    ],
)
def test_what_a_kernel_would_overrun_is_refused(call):
    with pytest.raises(ValueError, match="the kernel needs contiguous"):
        call()
