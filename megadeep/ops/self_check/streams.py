"""The self-check's run of the op for several residual streams: one layer of three sublayers."""

from itertools import product
from typing import cast

import torch
from torch import Tensor

from megadeep.ops.backends import Backend, native_backend
from megadeep.ops.dropout import Dropout
from megadeep.ops.self_check.comparing import first_difference
from megadeep.ops.streams.formulas import Mixing, StreamSettings, Write
from megadeep.rng import subkeys

_SUBLAYERS = 3
_ALPHA = 3.0
_EPS = 1e-2  # keeps rows of one or two columns well conditioned


@torch.inference_mode(False)
@torch.enable_grad()
def first_streams_mismatch(
    device: torch.device, shape: tuple[int, int, int], dtype: torch.dtype, rms: bool
) -> str:
    """`shape` is the streams': rows, streams and width."""
    rows, streams, width = shape
    generator = torch.Generator().manual_seed(0)

    def normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, device="cpu").to(device)

    drawn = {"x": normal(*shape), "branch": normal(rows, width).to(dtype), "branch_bias": normal(width)}
    drawn |= {name: 1 + normal(_SUBLAYERS, streams) / 4 for name in ("read", "write")}
    drawn |= {name: 1 + normal(streams * width) / 4 for name in ("weight", "bias")}
    for norms_streams, rate in product((True, False), (0.0, 0.25)):
        settings = StreamSettings(rms, _ALPHA if norms_streams else 1.0, _EPS, dtype)
        backends = native_backend(device), Backend(device)
        found, expected = (_results(each, drawn, settings, norms_streams, rate) for each in backends)
        if mismatch := first_difference(found, expected, dtype):
            rule = "deepnorm" if norms_streams else "pre-ln"
            return (
                f"{streams} streams of width {width} under {rule}, in {dtype} with dropout {rate}: {mismatch}"
            )
    return ""


def _results(
    backend: Backend, drawn: dict[str, Tensor], settings: StreamSettings, norms_streams: bool, rate: float
) -> dict[str, Tensor]:
    """Each branch is its input times a drawn one. The sublayers share a norm, and its gradients add up."""
    rows, _, width = drawn["x"].shape
    leaves = {name: drawn[name].clone() for name in ("x", "branch", *["branch_bias"] * bool(rate))}
    names = ["weight"] if settings.rms else ["weight", "bias"]
    leaves |= {name: drawn[name][: None if norms_streams else width].clone() for name in names}
    leaves |= {f"{name} {n}": drawn[name][n].clone() for name in ("read", "write") for n in range(_SUBLAYERS)}
    for leaf in leaves.values():
        leaf.requires_grad_().grad = torch.ones_like(leaf)  # which the backward pass must add to

    def mixing(name: str, number: int) -> Mixing:
        has_norm = norms_streams == (name == "write")
        norm = (leaves["weight"], leaves.get("bias")) if has_norm else (None, None)
        return Mixing(leaves[f"{name} {number}"], *norm)

    keys = subkeys(0, torch.arange(rows, device=backend.device))
    x, mixed, trail = backend.mix_streams(leaves["x"], None, mixing("read", 0), settings, None)
    for number in range(_SUBLAYERS):
        branch = (cast(Tensor, mixed) * leaves["branch"] / 8).to(settings.dtype)
        dropout = Dropout(rate, keys, number) if rate else None
        write = Write(mixing("write", number), branch, leaves.get("branch_bias"), dropout)
        read = mixing("read", number + 1) if number + 1 < _SUBLAYERS else None
        x, mixed, trail = backend.mix_streams(x, write, read, settings, trail)
    x.backward(drawn["x"].flip(0))
    grads = {f"the gradient of {name}": cast(Tensor, leaf.grad) for name, leaf in leaves.items()}
    # A share's gradient is one long sum, which may cancel. Its error is measured against all of them.
    shares = [
        grads.pop(f"the gradient of {name} {n}") for name in ("read", "write") for n in range(_SUBLAYERS)
    ]
    return {"the output": x.detach(), "the gradient of the shares": torch.cat(shares), **grads}
