"""What is particular to the C++ op: conversions, threads and the memory of large outputs."""

import pytest
import torch

from megadeep import ops
from megadeep.ops import native
from megadeep.ops.backends.cpu.memory import empty
from tests.ops.cases import BF16, F16, Case, check_case, make_inputs, run_op

LARGE = (1024, 1024)


def pass_through(branch, branch_bias=None):
    """With a zero weight, the skip rule returns branch + branch_bias."""
    x, weight = torch.zeros(branch.shape), torch.zeros(branch.shape[-1])
    return ops.skip_norm_with_copy(x, branch, weight, None, 1.0, branch_bias=branch_bias, kernels="native")


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_every_16_bit_value_is_read_exactly(dtype, instruction_set):
    values = every_value(dtype)
    assert_same(pass_through(values)[0], values.float())


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_the_copy_is_rounded_as_pytorch_rounds(dtype, instruction_set):
    exact = every_value(dtype).double()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    random_bits = torch.randint(-(2**31), 2**31, (2**18,), generator=torch.Generator().manual_seed(0))
    around_overflow = torch.tensor([65519.9, 65520, 65536, 3.4e38])
    values = torch.cat([exact.float(), ties, around_overflow, random_bits.int().view(torch.float32)])
    assert_same(pass_through(torch.zeros_like(values, dtype=dtype), values)[1], values.to(dtype))


@pytest.mark.parametrize("rule", ["residual", "skip"])
def test_no_bit_depends_on_the_thread_count(rule):
    case = Case(rule, rows=(2500,), width=600, branch=BF16)
    arguments = make_inputs(case)
    original = torch.get_num_threads()
    results = []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run_op(case, *arguments, "native"))
    finally:
        torch.set_num_threads(original)
    for result in results[1:]:
        assert_same(result, results[0])


def test_a_nan_spoils_its_own_row_only(instruction_set):
    x = torch.randn(3, 21)
    x[1, 20] = torch.nan
    out = ops.residual_norm(x, torch.zeros(3, 21), torch.ones(21), None, 2.0, kernels="native")
    assert out.isnan().sum(1).tolist() == [0, 21, 0]


@pytest.mark.parametrize("rule", ["residual", "skip"])
def test_recycled_memory_gives_right_results(rule):
    for norm in ("layernorm", "rmsnorm"):
        check_case(Case(rule, rows=LARGE[:1], width=LARGE[1], branch=BF16, norm=norm), "native")


def test_a_large_output_is_recycled_only_once_nothing_refers_to_it():
    first_row = pass_through(torch.ones(LARGE))[0][0]
    second = pass_through(torch.zeros(LARGE))[0]
    assert torch.equal(first_row, torch.ones(LARGE[1]))
    address, idle = second.data_ptr(), native.extension().idle_block_bytes
    del second
    idle_before = idle()
    third = pass_through(torch.zeros(LARGE))[0]
    assert (third.data_ptr(), idle()) == (address, idle_before - third.nbytes)


@pytest.mark.parametrize(("block_bytes", "kept"), [(4 << 20, 8), (256 << 20, 4), (2 << 30, 0)])
def test_idle_memory_is_bounded(block_bytes, kept):
    like = torch.zeros(1)
    blocks = [empty(like, (block_bytes // 4,), recycled=True) for _ in range(12 if kept else 1)]
    del blocks  # They were mapped, but never touched.
    assert native.extension().idle_block_bytes() == kept * block_bytes


def test_a_large_output_may_be_changed_in_place():
    branch = torch.ones(LARGE, requires_grad=True)
    pass_through(branch)[0].mul_(3).sum().backward()
    assert torch.equal(branch.grad, torch.full(LARGE, 3.0))
