"""The cast's formula and its C++ kernels, against a search among the format's numbers."""

import pytest
import torch

from megadeep.ops.backends import Backend, native_backend
from megadeep.ops.fp8 import formulas
from megadeep.ops.fp8.casts import NativeCasts
from megadeep.ops.fp8.handover import attach, take
from megadeep.ops.fp8.weights import BACKWARD, FORWARD, WeightCopies, allocate
from megadeep.ops.self_check.fp8 import first_cast_mismatch
from tests.fp8.cases import CHECKS, WIDTHS, assert_cast_of, draw, reference
from tests.ops.conftest import cuda, instruction_set, use_kernels  # noqa: F401

CPU = torch.device("cpu")
on_each_instruction_set = pytest.mark.usefixtures("instruction_set")


def both_casts():
    return Backend(CPU).casts, native_backend(CPU).casts


@on_each_instruction_set
def test_every_bf16_value_is_rounded_to_the_nearest_and_widened_exactly():
    values = torch.arange(1 << 16).short().view(torch.bfloat16)
    values = values[values.abs() <= 448].clone()
    beside_the_largest = torch.cat([values, torch.zeros(-len(values) % 16, dtype=values.dtype)])[None]
    as_the_largest = torch.arange(0x7F70).short().view(torch.bfloat16)[:, None] * torch.eye(1, 16).bfloat16()
    for casts in both_casts():
        for x in (beside_the_largest, as_the_largest):
            assert_cast_of(rows := casts.rows(x), x, "the values")
            assert torch.equal(casts.widen(rows).double(), reference(x)[1])


@on_each_instruction_set
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_row_that_is_not_finite_becomes_nan_so_that_the_step_is_skipped(bad):
    x = torch.ones(2, 32, dtype=torch.bfloat16)
    x[0, 21] = bad
    for casts in both_casts():
        found = casts.widen(casts.rows(x))
        assert found[0].isnan().all() and (found[1] == 1).all()


def test_a_part_of_a_row_is_rounded_as_the_whole_is_unless_it_is_near_underflow():
    x = draw(Backend(CPU), 0, 64, 256, spread=2.0)
    whole = formulas.widen(rows := formulas.cast(x))
    in_parts = torch.cat([formulas.widen(formulas.cast(part)) for part in x.chunk(8, dim=1)], dim=1)
    is_normal = x.abs() >= rows.scales * 2**-6
    assert is_normal.float().mean() > 0.9 and torch.equal(in_parts[is_normal], whole[is_normal])


@on_each_instruction_set
@pytest.mark.parametrize("kernel", CHECKS)
def test_a_kernel_casts_as_the_format_says(kernel):
    for width in WIDTHS[:3]:
        CHECKS[kernel](native_backend(CPU), width)


@pytest.mark.parametrize("kernel", CHECKS)
def test_threads_change_nothing(kernel):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        CHECKS[kernel](native_backend(CPU), WIDTHS[-1])
    finally:
        torch.set_num_threads(before)


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", CHECKS)
def test_on_a_gpu(kernel, cuda):  # noqa: F811
    for width in WIDTHS:
        CHECKS[kernel](native_backend(cuda), width)


def test_a_cast_is_taken_once_and_not_after_its_tensor_has_changed():
    x = torch.ones(2, 16, dtype=torch.bfloat16)
    rows = formulas.cast(x)
    assert take(attach(x, rows)) is rows and take(x) is None
    assert take(attach(x, rows).add_(1)) is None


def test_the_copies_of_two_buckets_take_one_memory_in_turn():
    backend = native_backend(CPU)
    first, second, third, fourth = (flat := draw(backend, 0, 4 * 16 * 48)).chunk(4)
    buckets = [first.view(16, 48), second.view(16, 48), third.view(48, 16).t()], [fourth.view(48, 16)]
    copies = [WeightCopies(weights, backend.casts) for weights in buckets]
    allocate(*copies)
    assert len({weights[0].fp8_copies[FORWARD].values.data_ptr() for weights in buckets}) == 1
    for seed, number in enumerate((0, 1, 0), start=1):
        flat.copy_(draw(backend, seed, len(flat)))
        copies[number].refresh()
        for weight in buckets[number]:
            assert_cast_of(weight.fp8_copies[FORWARD], weight, "the weight")
            assert_cast_of(weight.fp8_copies[BACKWARD], weight.t(), "its transpose")


def test_the_self_check_sees_one_wrong_bit(monkeypatch):
    backend, matrices = native_backend(CPU), NativeCasts.matrices
    assert first_cast_mismatch(backend, 64, 176) == ""

    def faulty(casts, source, transposed, out):
        matrices(casts, source, transposed, out)
        out.values.view(torch.uint8)[-1, -1] ^= transposed

    monkeypatch.setattr(NativeCasts, "matrices", faulty)
    assert "transposed weights" in first_cast_mismatch(backend, 64, 176)
