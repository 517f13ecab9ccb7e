"""The cases that every implementation of the op must pass, and the float64 equations that judge them."""

from dataclasses import dataclass, fields, replace

import torch

from megadeep import ops
from megadeep.ops.dropout import keep_mask
from megadeep.rng import subkeys

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
DTYPE_PAIRS = [(F32, F32), (F32, BF16), (F32, F16), (BF16, BF16), (F16, F16)]
OPS_WITH_COPY = {"residual": ops.residual_norm_with_copy, "skip": ops.skip_norm_with_copy}
ALPHA = 6.687403
EPS = 1e-5

# Relative to the tensor's largest value, or to 1. The 16-bit bounds are one unit in the last place.
TOLERANCES = {F32: 1e-5, BF16: 2**-7, F16: 2**-10}
# fp32 holds a value near 1,000 to 3e-5 of a unit spread; a one-pass variance would be off by 6e-2.
LARGE_MEAN_TOLERANCE = 2e-4


@dataclass(frozen=True)
class Case:
    rule: str = "residual"
    rows: tuple[int, ...] = (2, 5)
    width: int = 40
    stream: torch.dtype = F32
    branch: torch.dtype = F32
    norm: str = "layernorm"
    bias: bool = True
    branch_bias: bool = True
    rate: float = 0.25
    layout: str = "contiguous"
    values: str = "normal"
    used_outputs: tuple[int, ...] = (0, 1)

    def __str__(self):
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        words = [f"{name}={getattr(self, name)}" for name in changed if name != "rule"]
        return "-".join([self.rule, *words]).replace("torch.", "").replace(" ", "")


def _cases():
    # Beside the odd and the huge, both sides of each width at which the CUDA layout changes.
    for width in (1, 7, 33, 255, 256, 257, 264, 512, 520, 1000, 4095, 4097, 8192, 8200, 12288, 16384, 16392):
        yield Case(rows=(7,), width=width, branch=BF16)
    for stream, branch in DTYPE_PAIRS:
        for norm in ("layernorm", "rmsnorm"):
            for width in (33, 64, 1000):
                yield Case(width=width, stream=stream, branch=branch, norm=norm, bias=norm == "layernorm")
        for width in (4097, 12288):
            yield Case(rows=(4,), width=width, stream=stream, branch=branch)
    for rows in ((), (0,), (3, 0), (1,), (131,)):
        yield Case(rows=rows)
        yield Case(rows=rows, width=1000, branch=BF16)
    for layout in ("sliced", "transposed", "expanded", "unaligned", "unaligned-parameters"):
        yield Case(layout=layout, branch=BF16)
        yield Case(layout=layout, width=1024)
    for width in (33, 1000, 12288):
        yield Case(rows=(4,), width=width, values="mean-1000")
    yield Case(values="zero-weights")
    yield Case(values="constant-rows", branch_bias=False, rate=0.0)
    yield Case(values="overflows-fp16", stream=F16, branch=F16)
    yield Case(bias=False, branch_bias=False, rate=0.0)
    yield Case(rate=0.0)
    yield Case(rate=0.0, branch=BF16)
    yield Case(norm="rmsnorm")
    yield Case(branch=BF16, used_outputs=(0,))
    yield Case(branch=BF16, used_outputs=(1,))


CASES = [replace(case, rule=rule) for case in _cases() for rule in OPS_WITH_COPY]
CASES.append(Case(rows=(70_000,), width=8, branch=BF16))


def check_case(case, kernels, device="cpu"):
    inputs, upstream, dropout = make_inputs(case, device)
    found = run_op(case, inputs, upstream, dropout, kernels)
    expected = _float64_results(case, inputs, upstream, dropout)
    dtypes = {"out": case.stream, "copy": case.branch} | {name: t.dtype for name, t in inputs.items()}
    for name, want in expected.items():
        got = found[name]
        assert (got.dtype, got.shape) == (dtypes[name], want.shape), name
        if want.numel() == 0:
            continue
        tolerance = max(TOLERANCES[got.dtype], TOLERANCES[case.stream])
        if case.values == "mean-1000":
            tolerance = LARGE_MEAN_TOLERANCE
        allowed = tolerance * max(want.abs().max().item(), 1.0)
        error = (got.double() - want).abs().max().item()
        assert error <= allowed, f"{name} is off by {error:.3g}; {allowed:.3g} is allowed"


def make_inputs(case, device="cpu"):
    """The op's tensors by name, the gradients of its two outputs, and its dropout."""
    generator = torch.Generator().manual_seed(0)
    shape = (*case.rows, case.width)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    x, branch, grad_out, grad_copy = (normal(*shape) for _ in range(4))
    parameters = {"weight": normal(case.width)}
    parameters |= {name: normal(case.width) for name in ("bias", "branch_bias") if getattr(case, name)}
    if case.values == "mean-1000":
        x += 1000
    elif case.values == "zero-weights":
        parameters["weight"][::2] = 0
    elif case.values == "constant-rows":
        x, branch = torch.full(shape, 2.0), torch.zeros(shape)
    elif case.values == "overflows-fp16":
        x, grad_out = 1e4 * x, 1e4 * grad_out

    def rows(tensor, dtype):
        return _lay_out(tensor.to(device, dtype), case.layout)

    parameter_layout = "unaligned" if case.layout == "unaligned-parameters" else case.layout
    inputs = {"x": rows(x, case.stream), "branch": rows(branch, case.branch)}
    inputs |= {name: _lay_out(tensor.to(device), parameter_layout) for name, tensor in parameters.items()}
    keys = subkeys(1, torch.arange(torch.Size(case.rows).numel())).reshape(case.rows)
    dropout = ops.Dropout(case.rate, rows(keys, torch.int64), site=3)
    return inputs, (rows(grad_out, case.stream), rows(grad_copy, case.branch)), dropout


def _lay_out(tensor, layout):
    if layout == "sliced":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "transposed":
        return tensor.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "expanded":
        return tensor[:1].expand_as(tensor)
    if layout == "unaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)
    return tensor


def run_op(case, inputs, upstream, dropout, kernels, op=None):
    """The outputs and, under each input's name, its gradient."""
    leaves = {name: tensor.detach().requires_grad_() for name, tensor in inputs.items()}
    op = op or OPS_WITH_COPY[case.rule]
    settings = {"alpha": ALPHA, "eps": EPS, "dropout": dropout, "norm": case.norm, "kernels": kernels}
    return _with_gradients(case, op(**{"bias": None} | leaves, **settings), leaves, upstream)


def _float64_results(case, inputs, upstream, dropout):
    leaves = {name: tensor.double().requires_grad_() for name, tensor in inputs.items()}

    def norm(rows):
        centred = rows if case.norm == "rmsnorm" else rows - rows.mean(-1, keepdim=True)
        normalized = centred / (centred.square().mean(-1, keepdim=True) + EPS).sqrt()
        return normalized * leaves["weight"] + leaves.get("bias", 0)

    update = (
        (leaves["branch"] + leaves.get("branch_bias", 0)) * keep_mask(dropout, case.width) / (1 - case.rate)
    )
    out = (
        norm(ALPHA * leaves["x"] + update) if case.rule == "residual" else ALPHA * norm(leaves["x"]) + update
    )
    return _with_gradients(case, (out, out), leaves, [grad.double() for grad in upstream])


def _with_gradients(case, outputs, leaves, upstream):
    used = case.used_outputs
    grads = torch.autograd.grad(
        [outputs[i] for i in used], list(leaves.values()), [upstream[i] for i in used]
    )
    return {"out": outputs[0].detach(), "copy": outputs[1].detach(), **dict(zip(leaves, grads, strict=True))}
