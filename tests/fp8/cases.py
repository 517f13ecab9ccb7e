"""Seeded cases of the kernels that cast to FP8, for the C++ twins, the emulator and real GPUs."""

import random

import torch

from megadeep.ops.activations import ACTIVATIONS
from megadeep.ops.dropout import Dropout
from megadeep.ops.fp8.casts import Matrices
from megadeep.ops.fp8.formulas import Rows
from megadeep.ops.fp8.handover import take
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings

# One for each way in which the CUDA kernels lay a row over threads.
WIDTHS = 16, 272, 1040, 8208, 16400


def e4m3_numbers():
    """The format's 127 numbers from 0 to 448, in the order of their codes."""
    exponent, mantissa = torch.arange(127).double().div(8).floor(), torch.arange(127).double() % 8
    return torch.where(exponent == 0, mantissa * 2.0**-9, (1 + mantissa / 8) * 2.0 ** (exponent - 7))


def reference(x):
    """The scales, and the numbers that a cast stands for, by a search among the format's numbers."""
    x, numbers = x.detach().cpu().double(), e4m3_numbers()
    scales = 2 ** (x.abs().amax(dim=1, keepdim=True) / 448).log2().ceil().clamp(min=-100)
    size = (x / scales).abs().contiguous()
    above = torch.searchsorted(numbers, size).clamp(1, 126)
    excess = 2 * size - numbers[above] - numbers[above - 1]
    code = above - ((excess < 0) | ((excess == 0) & (above % 2 == 1))).long()
    return scales, x.sign() * numbers[code] * scales


def assert_cast_of(found, x, name):
    scales, numbers = reference(x)
    assert found is not None, f"{name} has no cast"
    assert torch.equal(found.scales.cpu().double(), scales), f"the scales of {name} are off"
    assert torch.equal(found.values.cpu().double() * scales, numbers), f"the values of {name} are off"


def draw(backend, seed, *shape, spread=3.0):
    values, sizes = torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    return (values * (spread * sizes).exp()).to(backend.device, torch.bfloat16)


def rows_for(width):
    return 19 if width < 2000 else 3


def check_rows(backend, width):
    x = draw(backend, width, rows_for(width), width)
    x[1] = 0
    assert_cast_of(backend.casts.rows(x), x, "the rows")


def check_matrices(backend, width):
    generator = random.Random(width)
    rows, width = (generator.choice([16, 48, 272]), width) if width < 300 else (16, min(width, 1040))
    flat = draw(backend, width, 3 * rows * width + 64)
    starts = [2 * rows * width + 64, 0]
    for transposed in (False, True):
        matrices = [flat[start : start + rows * width].view(rows, width) for start in starts]
        expected = torch.cat([each.t() if transposed else each for each in matrices])
        out = Rows.empty(flat, *expected.shape)
        backend.casts.matrices(Matrices(flat, starts, (rows, width)), transposed, out)
        assert_cast_of(out, expected, "the transposes" if transposed else "the matrices")


def check_activation(backend, width):
    for number, name in enumerate(ACTIVATIONS if width < 2000 else ["swiglu", "gelu"]):
        rows, activation = rows_for(width), backend.casts.activation(name)
        x = draw(backend, width, rows, width * (2 if name == "swiglu" else 1), spread=0.5)
        grad, exact = draw(backend, width + 1, rows, width, spread=0.5), x.cpu().double().requires_grad_()
        expected = ACTIVATIONS[name].formula(exact)
        (of_exact,) = torch.autograd.grad(expected, exact, grad.cpu().double())
        of_bias = None if number == 1 else torch.ones_like(x[0], dtype=torch.float32)
        out, grad_x = activation.redo(x, grad, of_bias)
        torch.testing.assert_close(out.cpu().double(), expected.detach(), rtol=2**-8, atol=1e-5)
        torch.testing.assert_close(grad_x.cpu().double(), of_exact, rtol=2**-8, atol=1e-5)
        if of_bias is not None:
            torch.testing.assert_close(of_bias.cpu().double(), 1 + of_exact.sum(0), rtol=1e-4, atol=1e-4)
        assert_cast_of(take(grad_x), grad_x, f"the gradient of {name}")
        assert_cast_of(take(activation.kernel(x)), out, name)


def check_norm(backend, width):
    rows, results = rows_for(width), []
    for number in range(3 if width < 2000 else 1):
        settings = NormSettings(skip_rule=number == 1, rms=number == 2, alpha=2.0, eps=1e-5)
        dropout = Dropout(0.25, torch.arange(rows, device=backend.device), 1) if number < 2 else None
        for each in (backend, backend.casting_in_norm(output=True, gradient=True)):
            x, branch, grad = draw(backend, width, 3, rows, width, spread=1.0)
            weight, branch = draw(backend, 0, width).float(), branch.requires_grad_()
            weight.grad, operands = torch.zeros_like(weight), (NormParameters(weight, None, None), settings)
            if number == 2:
                out, copy = each.add_norm_sharing(x.float(), branch, *operands, dropout)
            else:
                out, copy = each.add_norm(x.float(), branch, *operands, dropout, True)
            results.append((out, copy, *torch.autograd.grad(copy, branch, grad), weight.grad))
        plain, casting = results[-2:]
        torch.testing.assert_close(casting, plain)
        assert take(plain[1]) is None and take(plain[2]) is None
        assert_cast_of(take(casting[1]), casting[1], "the fused op's output")
        assert_cast_of(take(casting[2]), casting[2], "the fused op's gradient")


CHECKS = {"rows": check_rows, "matrices": check_matrices, "activation": check_activation, "norm": check_norm}
