"""The self-check's runs of the casts to FP8, and of PyTorch's FP8 GEMM.

A cast must equal its formula to the bit. The formula runs on the CPU, whatever the device is.
"""

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor

from megadeep.ops.activations import ACTIVATIONS
from megadeep.ops.backends import Backend, NativeBackend
from megadeep.ops.compat import torch_defaults
from megadeep.ops.fp8 import formulas
from megadeep.ops.fp8.casts import Matrices
from megadeep.ops.fp8.formulas import MULTIPLE, Rows
from megadeep.ops.fp8.gemms import JoinedFp8Gemms
from megadeep.ops.fp8.handover import take
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.ops.self_check.comparing import first_difference

_ROWS = 35  # several groups of rows, and a multiple of no block size
_MOST_ROUNDED_APART = 0.01  # of an activation's outputs, which two kernels may compute to another last bit
Cast = tuple[str, Rows | None, Tensor]  # its name, a kernel's result, and what that has cast


@torch_defaults()
@torch.inference_mode(False)
@torch.enable_grad()
def first_cast_mismatch(backend: NativeBackend, hidden: int, ffn_width: int) -> str:
    """Checks each kernel that casts, at the widths of a model's stream and of its feed-forward."""
    hidden, ffn_width = (width + -width % MULTIPLE for width in (hidden, ffn_width))
    for name, found, source in (*_own_casts(backend, hidden), *_norm_casts(backend, hidden)):
        if _share_apart(found, source):
            return f"the FP8 cast of {name} differs from its formula at width {hidden}"
    return next(filter(None, (_activation_mismatch(backend, name, ffn_width) for name in ACTIVATIONS)), "")


@torch_defaults()
def first_gemm_mismatch(backend: Backend) -> str:
    """Compares both of a linear layer's FP8 GEMMs with fp32 on the CPU."""
    x, weight, grad = (_draw(backend, *shape) for shape in ((_ROWS, 160), (80, 160), (_ROWS, 80)))
    gemms, bias = JoinedFp8Gemms(backend.pytorch_gemms, backend.casts), grad[0].clone()
    found = gemms.output(x, weight, bias), gemms.input_gradient(grad, weight, x.dtype)
    expected = _rounded(x) @ _rounded(weight).t() + bias.cpu(), _rounded(grad) @ _rounded(weight.t()).t()
    names = "an FP8 GEMM", "its input's gradient"
    results = (dict(zip(names, (t.cpu() for t in each), strict=True)) for each in (found, expected))
    return first_difference(next(results), next(results), torch.bfloat16)


def _own_casts(backend: Backend, width: int) -> Iterator[Cast]:
    x = _draw(backend, 3 * 48, width, spread=True)
    yield "rows", backend.casts.rows(x[:_ROWS]), x[:_ROWS]
    first, _, last = x.chunk(3)
    source = Matrices(x.view(-1), [2 * first.numel(), 0], (48, width))
    for transposed in (False, True):
        expected = torch.cat([each.t() if transposed else each for each in (last, first)])
        out = Rows.empty(x, *expected.shape)
        backend.casts.matrices(source, transposed, out)
        yield "transposed weights" if transposed else "weights", out, expected


def _norm_casts(backend: Backend, width: int) -> Iterator[Cast]:
    casting = backend.casting_in_norm(output=True, gradient=True)
    for skip_rule, rms in product((False, True), repeat=2):
        x, branch, grad = _draw(backend, 3 * _ROWS, width).chunk(3)
        weight = _draw(backend, 1, width, spread=True)[0].float()
        weight.grad, branch = torch.zeros_like(weight), branch.requires_grad_()
        operands = NormParameters(weight, None, None), NormSettings(skip_rule, rms, 3.0, 1e-2)
        _, copy = casting.add_norm(x.float(), branch, *operands, None, True)
        assert copy is not None
        yield "the fused op's output", take(copy), copy.detach()
        (of_branch,) = torch.autograd.grad(copy, branch, grad)
        yield "the fused op's gradient", take(of_branch), of_branch


def _activation_mismatch(backend: Backend, name: str, width: int) -> str:
    x, grad = _draw(backend, _ROWS, width * (2 if name == "swiglu" else 1)), _draw(backend, _ROWS, width)
    casting, results = backend.casts.activation(name), []
    for activation in (casting, backend.activation(name)):
        of_bias = torch.ones_like(x[0], dtype=torch.float32)
        out, grad_x = activation.redo(x, grad.clone(), of_bias)
        results.append({"its output": out, "its gradient": grad_x, "its bias's gradient": of_bias})
    found, expected = results
    if mismatch := first_difference(found, expected, x.dtype):
        return f"{name} with its FP8 cast at width {width}: {mismatch}"
    if _share_apart(take(found["its gradient"]), found["its gradient"]):
        return f"the FP8 cast of the gradient of {name} differs from its formula at width {width}"
    if _share_apart(take(casting.kernel(x)), expected["its output"]) > _MOST_ROUNDED_APART:
        return f"the FP8 cast of {name} differs from its formula at width {width}"
    return ""


def _share_apart(found: Rows | None, source: Tensor) -> float:
    """The share of the elements that stand for another number than the formula's."""
    if found is None:
        return 1.0
    on_cpu = Rows(found.values.view(torch.uint8).cpu().view(formulas.E4M3), found.scales.cpu())
    return (formulas.widen(on_cpu) != _rounded(source)).float().mean().item()


def _rounded(x: Tensor) -> Tensor:
    return formulas.widen(formulas.cast(x.cpu())).float()


def _draw(backend: Backend, rows: int, width: int, spread: bool = False) -> Tensor:
    """With `spread`, the sizes differ so much that some values become subnormal, and some zero."""
    generator = torch.Generator().manual_seed(rows + width)
    values, sizes = torch.randn(2, rows, width, generator=generator, device="cpu")
    return (values * (3 * sizes).exp() if spread else values).to(backend.device, torch.bfloat16)
