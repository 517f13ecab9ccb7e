"""The self-check's runs of the activations, the rotary positions and the cross-entropy.

Each is run at a width that takes the kernels' 16-byte loads, and at one that does not.
"""

from collections.abc import Callable
from itertools import product
from types import SimpleNamespace

import torch
from torch import Tensor

from megadeep.ops.activations import ACTIVATIONS
from megadeep.ops.attention import Heads
from megadeep.ops.backends import Backend, NativeBackend
from megadeep.ops.cross_entropy import Objective
from megadeep.ops.elementwise.rotary import unpacked
from megadeep.ops.rotary import Rotation, rotate

_BATCH, _LENGTH = 2, 37  # several groups of rows, and a multiple of no block size
_ROWS = _BATCH * _LENGTH
Draw = Callable[..., Tensor]


def elementwise_results(backend: Backend, dtype: torch.dtype) -> dict[str, Tensor]:
    """Outputs and gradients by name. Every backend gets the same inputs."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(backend.device, dtype)

    results: dict[str, Tensor] = {}
    for name, width in product(ACTIVATIONS, (272, 37)):
        results |= _activation(backend, name, width, normal)
    for heads in (Heads(4, 2, 80), Heads(3, 1, 6)):
        results |= _rotary(backend, heads, normal)
    for columns, ids in ((2112, range(50, 2151)), (67, range(67))):
        results |= _cross_entropy(backend, columns, ids, normal)
    return results


def _activation(backend: Backend, name: str, width: int, normal: Draw) -> dict[str, Tensor]:
    activation, x = backend.activation(name), normal(_ROWS, width * (2 if name == "swiglu" else 1))
    out, of_bias = activation.kernel(x), torch.ones_like(x[0], dtype=torch.float32)
    again, grad = activation.redo(x, normal(_ROWS, width), of_bias)
    found = {
        "": out,
        "the second run of ": again,
        "the gradient of ": grad,
        "the bias's gradient of ": of_bias,
    }
    return {f"{part}{name} at width {width}": values for part, values in found.items()}


def _rotary(backend: Backend, heads: Heads, normal: Draw) -> dict[str, Tensor]:
    counts, name = [heads.queries, heads.keys, heads.keys], f"the rotary positions at width {heads.width}"
    leaf = normal(_ROWS, sum(counts) * heads.width).requires_grad_()
    upstream = [normal(_BATCH, count, _LENGTH, heads.width) for count in counts]
    rotation = Rotation.at(torch.arange(_LENGTH, device=backend.device), heads.width, 100.0)
    bias = SimpleNamespace(main_grad=torch.ones_like(leaf[0], dtype=torch.float32))
    if isinstance(backend, NativeBackend):
        operands = unpacked(leaf.clone(), heads, _BATCH, rotation, (bias,), backend)
    else:
        by_head = rotate(leaf, heads, rotation).view(_BATCH, _LENGTH, -1, heads.width)
        operands = by_head.transpose(1, 2).split(counts, dim=1)
    (grad,) = torch.autograd.grad(operands, leaf, upstream)
    if not isinstance(backend, NativeBackend):
        bias.main_grad += grad.sum(dim=0, dtype=torch.float32)
    out = torch.cat(operands, dim=1).detach()
    return {name: out, f"the gradient of {name}": grad, f"the bias's gradient of {name}": bias.main_grad}


def _cross_entropy(backend: Backend, columns: int, ids: range, normal: Draw) -> dict[str, Tensor]:
    """Runs the cross-entropy as one of two ranks. Some targets are the other's, and some are ignored."""
    steps, objective = backend.cross_entropy, Objective(ids, 2 * len(ids), label_smoothing=0.1, z_loss=0.01)
    logits, other, upstream = 3 * normal(_ROWS, columns), normal(1, 3, _ROWS).float(), normal(_ROWS).float()
    targets = torch.arange(-3, _ROWS - 3, device=backend.device) * (ids.stop // 60)
    summaries = torch.cat([steps.summarise(logits, targets, objective), other])
    log_sums, losses = steps.combine(summaries, targets, objective)
    grad = steps.differentiate(logits.clone(), targets, log_sums, upstream, objective)
    with_log_z = steps.differentiate(logits, targets, log_sums, upstream, objective, upstream.flip(0))
    name = f"the cross-entropy of {len(ids)} ids"
    return {name: losses, f"the gradient of {name}": grad, f"the gradient of {name} and log Z": with_log_z}
