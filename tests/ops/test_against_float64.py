import pytest

from tests.ops.cases import CASES, check_case

# PyTorch's LayerNorm backward subtracts mean / std from x / std. Where a row has no variance, both are huge,
# and the weight's gradient is rounding noise in place of 0. The kernels subtract first, and take every case.
# The widths above 1,024 are there for the kernels' layouts, and are all one to the formula.
FORMULA_CASES = [case for case in CASES if 1 < case.width <= 1024 and case.values != "constant-rows"]


@pytest.mark.parametrize("case", FORMULA_CASES, ids=str)
def test_plain_formula(case):
    check_case(case, "torch")


@pytest.mark.parametrize("case", CASES, ids=str)
def test_cpp(case, instruction_set):
    check_case(case, "native")


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES, ids=str)
def test_cuda(case, cuda):
    check_case(case, "native", cuda)
