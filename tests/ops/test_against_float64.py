import pytest

from tests.ops.cases import CASES, check_case

# PyTorch's LayerNorm backward subtracts mean / std from x / std. Where a row has no variance, both are huge,
# and the weight's gradient is rounding noise in place of 0. The kernels subtract first, and take every case.
CASES_WITH_VARIANCE = [case for case in CASES if case.width > 1 and case.values != "constant-rows"]


@pytest.mark.parametrize("case", CASES_WITH_VARIANCE, ids=str)
def test_plain_formula(case):
    check_case(case, "torch")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cpp(case, instruction_set):
    check_case(case, "native")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_cuda(case, cuda):
    check_case(case, "native", cuda)
