"""The C++ twins of a mixture's kernels, their formulas, and their self-check."""

import pytest
import torch

from megadeep import ops
from megadeep.ops.backends import native_backend
from megadeep.ops.backends.cpu.gemm import OwnGroupedGemms
from megadeep.ops.experts.grouped import Groups
from megadeep.ops.experts.routing import RoutingSettings
from tests.ops.expert_cases import EXPERT_CHECKS, check_all_seeds
from tests.ops.test_elementwise import cpu
from tests.ops.test_self_check import FaultyKernels, nudge


@pytest.mark.parametrize("name", EXPERT_CHECKS)
def test_the_twins_match_float64(name, instruction_set):
    check_all_seeds(name, cpu())


@pytest.mark.parametrize("name", EXPERT_CHECKS)
def test_the_formulas_match_float64(name):
    check_all_seeds(name, cpu("torch"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", EXPERT_CHECKS)
def test_a_gpu_matches_float64(name, cuda):
    check_all_seeds(name, native_backend(cuda))


def test_only_weights_that_suit_our_gemm_get_it():
    weights = torch.zeros(4, 32, 16), torch.zeros(4, 32, 24), torch.zeros(4, 32, 16, dtype=torch.float64)
    assert [isinstance(cpu().grouped_gemms(each), OwnGroupedGemms) for each in weights] == [
        True,
        False,
        False,
    ]


def test_tokens_of_any_strides_are_scattered():
    x, places = torch.randn(16, 3).t(), torch.tensor([[2], [0], [1]], dtype=torch.int32)
    assert torch.equal(cpu().routing.scatter(x, places), x[[1, 2, 0]])


def _all_steps(backend, count):
    torch.manual_seed(0)
    routing, settings = backend.routing, RoutingSettings(2, False, True, 2.0)
    logits, x, weight = torch.randn(9000, count), torch.randn(9000, 32), torch.randn(count, 32, 32)
    routes, of_weight = routing.route(logits, logits[0], settings, None, None), torch.zeros_like(weight)
    gemms, groups, rows = (
        backend.grouped_gemms(weight),
        Groups(routes.ends),
        routing.scatter(x, routes.places),
    )
    outputs = gemms.output(rows, weight, groups)
    of_outputs, of_gates = routing.gather_gradients(x, outputs, routes)
    gemms.add_gradients(of_outputs, rows, of_weight, groups)
    of_logits = routing.logits_gradient(logits, routes, of_gates, settings)
    return routes, routing.gather(outputs, routes.places, routes.gates, x), of_logits, of_weight


@pytest.mark.parametrize("count", [4, 16])  # Threads share each expert, or take whole ones.
def test_no_bit_depends_on_the_thread_count(count):
    original, results = torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(_all_steps(cpu(), count))
    finally:
        torch.set_num_threads(original)
    torch.testing.assert_close(*results, rtol=0, atol=0)


X, PLACES, WEIGHT = torch.zeros(3, 16), torch.arange(6).int().view(3, 2), torch.zeros(2, 16, 16)


def _route(logits, balance, active=2, counted=None, loads=None):
    return cpu().routing.route(logits, balance, RoutingSettings(active, False, True, 1.0), counted, loads)


def _multiply(*ends):
    return cpu().grouped_gemms(WEIGHT).output(X, WEIGHT, Groups(torch.tensor(ends).int()))


@pytest.mark.parametrize(
    "call",
    [
        lambda: _route(X, torch.zeros(15)),
        lambda: _route(X.bfloat16(), X[0]),
        lambda: _route(X, X[0], active=17),
        lambda: _route(torch.zeros(1, 1025), torch.zeros(1025)),
        lambda: _route(X, X[0], counted=X[:, 0] > 0, loads=X[0].int()),
        lambda: cpu().routing.scatter(X[:2], PLACES),
        lambda: cpu().routing.scatter(X, PLACES.long()),
        lambda: cpu().routing.gather(X, PLACES, None, None),
        lambda: cpu().routing.gather(X.repeat(2, 1), PLACES, None, X.bfloat16()),
        lambda: cpu().routing.add_used(X, X, PLACES[:, 0].contiguous()),
        lambda: _multiply(3),
        lambda: _multiply(2, 4),
        lambda: _multiply(4, 3),
    ],
)
def test_what_a_kernel_would_overrun_is_refused(call):
    with pytest.raises(ValueError, match=r"the kernel (needs|cannot)|do not divide"):
        call()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("width", "experts"), [(1, 2), (64, 1024)])
def test_sound_kernels_pass_the_self_check(width, experts, dtype):
    assert ops.check_kernels("cpu", width, dtype, "auto", experts=experts).self_check == "passed"


def _bump(element):
    element.add_(1)


@pytest.mark.parametrize(
    ("kernel", "index", "spoil", "message"),
    [
        ("route", 3, _bump, "the loads differ"),
        ("route", 4, _bump, "the choices differ"),
        ("route", 5, nudge, "a gate is off"),
        ("route", 6, _bump, "the places differ"),
        ("route", 7, _bump, "the ends differ"),
        ("logits_gradient", 4, nudge, "the logits' gradient is off"),
        ("scatter", 2, nudge, "the scattered rows differ"),
        ("gather", 4, nudge, "the weighted sum is off"),
        ("gather_gradients", 4, nudge, "the rows' gradient is off"),
        ("gather_gradients", 5, nudge, "the gates' gradient is off"),
        ("add_used", 2, nudge, "the sum of the weights' gradients is off"),
        ("grouped_product", 2, nudge, "the grouped GEMM of (3, 0, 1, 21, 0) rows"),
    ],
)
def test_a_fault_is_found_where_a_model_has_experts(kernel, index, spoil, message, use_kernels):
    use_kernels(FaultyKernels(kernel, index, spoil))
    assert ops.check_kernels("cpu", 16, torch.float32, "auto").self_check == "passed"
    assert message in ops.check_kernels("cpu", 16, torch.float32, "auto", experts=8).self_check
