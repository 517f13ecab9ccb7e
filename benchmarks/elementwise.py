"""Times forward plus backward of the kernels beside the fused op, on and off, in bf16.

    python -m benchmarks.elementwise [--device cuda] [--tokens 4096] [--heads 8] [--ids 25152] [--json]

The default sizes are one rank's of deep-7b at tensor 2. Results are checked before they are timed.
"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.fused_op import format_speedups, median_seconds, speedups
from megadeep import ops
from megadeep.ops.attention import Heads, Pattern, attention, takes_offsets
from megadeep.ops.backends import Backend, NativeBackend, backend_for
from megadeep.ops.compat import Offsets
from megadeep.ops.cross_entropy import Objective
from megadeep.ops.elementwise.rotary import unpacked
from megadeep.ops.native import with_index
from megadeep.ops.rotary import Rotation, rotate
from megadeep.ops.self_check.comparing import first_difference

HEAD_WIDTH, FFN_PER_HEAD, DOCUMENTS, Z_LOSS = 128, 352, 8, 1e-4
Step = Callable[[], tuple[Tensor, ...]]
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]] | None  # None leaves the work to the backend


def draw(backend: Backend, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(shape, generator=generator).to(backend.device, torch.bfloat16)


def activation(name: str, sizes: argparse.Namespace, backend: Backend, compiler: Compiler) -> Step:
    """With the bias's gradient. Only the compiled formula keeps its output, and need not redo it."""
    chosen = backend.activation(name)
    x = draw(backend, sizes.tokens, sizes.heads * FFN_PER_HEAD * (2 if name == "swiglu" else 1))
    formula = compiler and compiler(chosen.formula)

    def step() -> tuple[Tensor, ...]:
        if formula is None:
            of_bias = x.new_zeros(x.shape[1], dtype=torch.float32)
            return *chosen.redo(x, chosen.kernel(x), of_bias), of_bias
        out = formula(leaf := x.detach().requires_grad_())
        (grad,) = torch.autograd.grad(out, leaf, out)
        return out, grad, grad.sum(dim=0, dtype=torch.float32)

    return step


def rotary(sizes: argparse.Namespace, backend: Backend, compiler: Compiler) -> Step:
    """From the packed rows to attention's operands, and from their three gradients to one and the bias's."""
    heads, counts = Heads(sizes.heads, sizes.heads // 2, HEAD_WIDTH), [sizes.heads, *2 * [sizes.heads // 2]]
    qkv = draw(backend, sizes.tokens, sum(counts) * HEAD_WIDTH).requires_grad_()
    upstream = [draw(backend, 1, sizes.tokens, count, HEAD_WIDTH).transpose(1, 2) for count in counts]
    rotation = Rotation.at(torch.arange(sizes.tokens, device=backend.device), HEAD_WIDTH, 1e4)
    formula = compiler(rotate) if compiler else rotate

    def step() -> tuple[Tensor, ...]:
        bias = SimpleNamespace(main_grad=qkv.new_zeros(qkv.shape[1], dtype=torch.float32))
        if isinstance(backend, NativeBackend):
            operands = unpacked(qkv, heads, 1, rotation, (bias,), backend)
            return *operands, *torch.autograd.grad(operands, qkv, upstream), bias.main_grad
        by_head = formula(qkv, heads, rotation).view(1, sizes.tokens, -1, HEAD_WIDTH)
        operands = [each.transpose(1, 2) for each in by_head.split(counts, dim=2)]
        (grad,) = torch.autograd.grad(operands, qkv, upstream)
        return *operands, grad, bias.main_grad.add_(grad.sum(dim=0, dtype=torch.float32))

    return step


def cross_entropy(sizes: argparse.Namespace, backend: Backend, compiler: Compiler) -> Step:
    logits, steps = draw(backend, sizes.tokens, sizes.ids), backend.cross_entropy
    targets = torch.arange(sizes.tokens, device=backend.device) % sizes.ids
    objective = Objective(range(sizes.ids), sizes.ids, z_loss=Z_LOSS)
    upstream = torch.ones(sizes.tokens, device=backend.device)

    def losses_of(logits: Tensor) -> Tensor:
        z = logits.float().logsumexp(dim=1)
        return F.cross_entropy(logits.float(), targets, reduction="none") + Z_LOSS * z.square()

    formula = compiler and compiler(losses_of)

    def step() -> tuple[Tensor, ...]:
        if formula is None:
            log_sums, losses = steps.combine(steps.summarise(logits, targets, objective), targets, objective)
            return losses, steps.differentiate(logits, targets, log_sums, upstream, objective)
        losses = formula(leaf := logits.detach().requires_grad_())
        return losses, *torch.autograd.grad(losses, leaf, upstream)

    return step


def documents(sizes: argparse.Namespace, backend: Backend, by_offsets: bool) -> Step:
    """Causal attention within documents of equal length."""
    heads, device = Heads(sizes.heads, sizes.heads // 2, HEAD_WIDTH), backend.device
    qkv = draw(backend, sizes.tokens, 2 * sizes.heads * HEAD_WIDTH).requires_grad_()
    numbers = torch.arange(sizes.tokens, device=device) * DOCUMENTS // sizes.tokens
    if by_offsets:
        offsets = torch.searchsorted(numbers, torch.arange(2 * DOCUMENTS + 1, device=device), out_int32=True)
        pattern = Pattern(1, None, True, Offsets(offsets, offsets, len(numbers), len(numbers)))
    else:
        visible = (numbers[:, None] == numbers).tril()[None, None]
        pattern = Pattern(1, qkv.new_zeros(()).where(visible, -torch.inf), causal=False)
    return lambda: (out := attention(qkv, None, heads, pattern), *torch.autograd.grad(out, qkv, out))


KERNELS = {
    "swiglu": partial(activation, "swiglu"),
    "gelu": partial(activation, "gelu"),
    "rotary": rotary,
    "cross-entropy": cross_entropy,
}


def contenders(kernel: str, arguments: argparse.Namespace) -> dict[str, Step]:
    """`fused` is the kernel, and `torch` what runs under `run.kernels=torch`."""
    native, plain = (backend_for(arguments.device, kind) for kind in ("native", "torch"))
    if kernel == "documents":
        return {"fused": documents(arguments, plain, True), "mask": documents(arguments, plain, False)}
    build = partial(KERNELS[kernel], arguments)
    steps = {"fused": build(native, None), "torch": build(plain, None)}
    if not arguments.no_compile:
        steps["compile"] = build(plain, partial(torch.compile, fullgraph=True, dynamic=False))
    return steps


def checked_seconds(kernel: str, arguments: argparse.Namespace) -> dict[str, float]:
    return seconds_if_equal(kernel, contenders(kernel, arguments), arguments)


def seconds_if_equal(kernel: str, steps: dict[str, Step], arguments: argparse.Namespace) -> dict[str, float]:
    """Times the contenders, once the results of the first have matched those of all others."""
    results = ({f"result {place}": x.detach() for place, x in enumerate(step())} for step in steps.values())
    fused = next(results)
    for name, expected in zip(list(steps)[1:], results, strict=True):
        if mismatch := first_difference(fused, expected, torch.bfloat16):
            raise SystemExit(f"{kernel} differs from {name}: {mismatch}; nothing was timed")
    return median_seconds(dict(steps), arguments.samples, arguments.device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--heads", type=int, default=8, help="an even number; it also sets the other widths")
    parser.add_argument("--ids", type=int, default=25152)
    parser.add_argument("--samples", type=int, default=9)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    device = arguments.device = with_index(arguments.device)
    if (status := ops.check_kernels(device, 64, torch.bfloat16, "native")).backend != "native":
        raise SystemExit(status.reason)
    kernels = [*KERNELS, *["documents"] * takes_offsets(device, torch.bfloat16, HEAD_WIDTH)]
    timings = {kernel: checked_seconds(kernel, arguments) for kernel in kernels}
    if arguments.json:
        print(json.dumps({"setup": status.reason, "seconds": timings}, indent=2))
        return
    print(status.reason)
    for kernel, seconds in timings.items():
        print(f"{kernel:14} {seconds['fused'] * 1e3:9.3f} ms  {format_speedups(speedups(seconds))}")


if __name__ == "__main__":
    main()
