"""Checks the attention kernels that PyTorch chooses on a GPU, and names them."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from megadeep.ops.attention import Heads, Pattern, attention
from megadeep.ops.compat import Offsets
from megadeep.ops.self_check.comparing import first_difference

FUSED_ATTENTION = {"cudnn": "cuDNN", "flash": "FlashAttention", "efficient": "memory-efficient"}


class AttentionStatus(NamedTuple):
    kernel: str  # the one that PyTorch chose; "unfused" for its formula, "none" if all that are on refuse
    mismatch: str  # empty if it passed


@torch.inference_mode(False)
@torch.enable_grad()
def check_attention(
    device: torch.device, dtype: torch.dtype, heads: Heads, length: int, masked: bool
) -> AttentionStatus:
    """Runs attention forward and backward against float64 on the CPU: causal, or with both shapes of mask."""
    heads, length, qkv, upstream = _attention_inputs(dtype, heads, length)
    documents = torch.full((2, 1, length, length), -torch.inf).triu(1)
    padding = torch.zeros(2, 1, 1, length)
    padding[1, :, :, length - length // 3 :] = -torch.inf
    patterns = [Pattern(2, mask, mask is None) for mask in ((documents, padding) if masked else (None,))]
    statuses = (_try_attention(device, qkv, upstream, heads, pattern, pattern) for pattern in patterns)
    kernels, mismatches = zip(*statuses, strict=True)
    kernel = "unfused" if "unfused" in kernels else " or ".join(dict.fromkeys(kernels))
    return AttentionStatus(kernel, next(filter(None, mismatches), ""))


@torch.inference_mode(False)
@torch.enable_grad()
def check_offset_attention(
    device: torch.device, dtype: torch.dtype, heads: Heads, length: int, causal: bool
) -> AttentionStatus:
    """The same for variable-length attention, with a document of one token and with unused offsets."""
    heads, length, qkv, upstream = _attention_inputs(dtype, heads, length)
    starts = sorted({0, 1, length // 3, length})
    offsets = torch.tensor([*starts, *[2 * length] * 13], dtype=torch.int32)
    document = torch.bucketize(torch.arange(2 * length), offsets, right=True).view(2, 1, length, 1)
    visible = (document == document.mT).tril(0 if causal else length)
    reference = Pattern(2, torch.zeros(()).where(visible, -torch.inf), causal=False)
    pattern = Pattern(2, None, causal, Offsets(offsets, offsets, length, length))
    return _try_attention(device, qkv, upstream, heads, pattern, reference)


def _attention_inputs(dtype: torch.dtype, heads: Heads, length: int) -> tuple[Heads, int, Tensor, Tensor]:
    """Two short sequences with few heads, for which PyTorch chooses as for the model's."""
    heads = Heads(heads.queries // heads.keys * min(heads.keys, 2), min(heads.keys, 2), heads.width)
    length = min(length, 256 + length % 128)  # The choice of kernel depends on the remainder.
    generator = torch.Generator().manual_seed(0)
    widths = (heads.queries + 2 * heads.keys) * heads.width, heads.queries * heads.width
    qkv, upstream = (torch.randn(2 * length, width, generator=generator).to(dtype) for width in widths)
    return heads, length, qkv, upstream


def _try_attention(
    device: torch.device, qkv: Tensor, upstream: Tensor, heads: Heads, pattern: Pattern, reference: Pattern
) -> AttentionStatus:
    def results(
        device: torch.device, dtype: torch.dtype, given: Pattern
    ) -> tuple[dict[str, Tensor], list[str]]:
        leaf, (batch, mask, causal, offsets, *_) = qkv.to(device, dtype, copy=True).requires_grad_(), given
        mask = None if mask is None else mask.to(device, dtype)
        offsets = (
            None
            if offsets is None
            else offsets._replace(queries=offsets.queries.to(device), keys=offsets.keys.to(device))
        )
        out = attention(leaf, None, heads, Pattern(batch, mask, causal, offsets))
        nodes = [node.name().lower() for node in graph_nodes(out) if "attention" in node.name().lower()]
        (grad,) = torch.autograd.grad(out, leaf, upstream.to(device, dtype))
        return {"the output": out.detach().cpu().float(), "the gradient": grad.cpu().float()}, nodes

    try:
        with warnings.catch_warnings(action="ignore"):  # Before it refuses, PyTorch warns for each kernel.
            found, nodes = results(device, qkv.dtype, pattern)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        return AttentionStatus("none", "")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # The switches hold on the CPU too.
        expected, _ = results(torch.device("cpu"), torch.float64, reference)
    chosen = (name for word, name in FUSED_ATTENTION.items() if any(word in node for node in nodes))
    return AttentionStatus(next(chosen, "unfused"), first_difference(found, expected, qkv.dtype))


def graph_nodes(output: Tensor) -> Iterator[Node]:
    """Each node of the autograd graph that made `output`, once."""
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node
