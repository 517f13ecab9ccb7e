"""Checks the attention kernels that PyTorch chooses on a GPU, and names them."""

import warnings
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from megadeep.ops.attention import Heads, Pattern, Tile, additive, attention
from megadeep.ops.backends import Backend
from megadeep.ops.compat import Offsets
from megadeep.ops.self_check.comparing import first_difference

FUSED_ATTENTION = {"cudnn": "cuDNN", "flash": "FlashAttention", "efficient": "memory-efficient"}
_WIDEST_WINDOW = 40  # Whole blocks of keys then lie outside it, and one key too many shows.


class AttentionStatus(NamedTuple):
    kernel: str  # the one that PyTorch chose; "unfused" for its formula, "none" if all that are on refuse
    mismatch: str  # empty if it passed


@torch.inference_mode(False)
@torch.enable_grad()
def check_attention(
    device: torch.device,
    dtype: torch.dtype,
    heads: Heads,
    length: int,
    masked: bool,
    window: int | None = None,
) -> AttentionStatus:
    """Runs attention forward and backward against float64 on the CPU: causal, or with both shapes of mask."""
    length = _shortened(length)
    causal, rows = _visible(torch.tensor([0, length]), True, window), 2 * length
    unpadded = torch.arange(length) < torch.tensor([length, length - length // 3]).view(2, 1, 1, 1)
    masks = [additive(visible.to(device), dtype) for visible in (causal.expand(2, 1, -1, -1), unpadded)]
    patterns = [Pattern(2, mask, False) for mask in masks] if masked else [Pattern(2, None, True)]
    operands = _Operands.drawn(dtype, heads, rows, rows)
    cases = zip(patterns, (causal, unpadded), strict=False)
    return _joined([_try_attention(device, operands, pattern, visible) for pattern, visible in cases])


@torch.inference_mode(False)
@torch.enable_grad()
def check_offset_attention(
    device: torch.device,
    dtype: torch.dtype,
    heads: Heads,
    length: int,
    causal: bool,
    window: int | None = None,
) -> AttentionStatus:
    """The same for variable-length attention, with a document of one token and with unused offsets."""
    length, window = _shortened(length), _narrowed(window)
    bounds = torch.tensor([*sorted({0, 1, length // 3, length}), *[2 * length] * 13])
    starts = bounds.int().to(device)
    pattern = Pattern(2, None, causal, Offsets(starts, starts, length, length, window))
    operands = _Operands.drawn(dtype, heads, 2 * length, 2 * length)
    return _try_attention(device, operands, pattern, _visible(bounds, causal, window))


@torch.inference_mode(False)
@torch.enable_grad()
def check_tiled_attention(
    device: torch.device, dtype: torch.dtype, heads: Heads, window: int
) -> AttentionStatus:
    """The same for a window in tiles of masks. Their keys come in any number, and cuDNN must not get 64."""
    cuts, window = (0, 64, 192, 320), min(window, _WIDEST_WINDOW)
    visible, tiles = _visible(torch.tensor([0, cuts[-1]]), True, window), []
    for start, stop in pairwise(cuts):
        queries, keys = slice(start, stop), slice(max(0, start + 1 - window), stop)
        mask = additive(visible[None, None, queries, keys].to(device), dtype)
        tiles.append(Tile(queries, keys, Pattern(1, mask, False)))
    operands = _Operands.drawn(dtype, heads, cuts[-1], cuts[-1])
    return _try_attention(device, operands, Pattern(1, None, False, tiles=tuple(tiles)), visible)


@torch.inference_mode(False)
@torch.enable_grad()
def check_partial_attention(
    backend: Backend, dtype: torch.dtype, heads: Heads, causal: bool, window: int | None, masked: bool
) -> AttentionStatus:
    """The same for a context rank, which has some of each document's queries and calls backward itself."""
    device, window = backend.device, _narrowed(window)
    bounds, runs = torch.tensor([0, 9, 100, 389]), [range(10, 11), range(170, 310)]
    visible = _visible(bounds, causal, window)[[row for run in runs for row in run]]
    if masked:  # As with tiles, one number of keys is among those that cuDNN must not get.
        parts = [visible[:, 9:], visible[1:, 69:]]
        cases = [(Pattern(1, additive(part[None, None].to(device), dtype), False), part) for part in parts]
    else:  # The keys that no query sees make sequences without queries.
        seen = [row.nonzero()[:, 0].tolist() for row in (visible[0], visible[1:].any(dim=0))]
        of_keys = torch.tensor([0, *(end for keys in seen for end in (keys[0], keys[-1] + 1)), bounds[-1]])
        of_queries = torch.tensor([0, 1, len(visible)]).repeat_interleave(2)
        starts, most = torch.stack([of_queries, of_keys]).int().to(device), int(of_keys.diff().max())
        cases = [
            (Pattern(1, None, causal, Offsets(starts[0], starts[1], len(runs[1]), most, window)), visible)
        ]
    drawn = [(_Operands.drawn(dtype, heads, *part.shape), pattern, part) for pattern, part in cases]
    return _joined([_try_attention(device, *case, backend) for case in drawn])


def _shortened(length: int) -> int:
    return min(length, 256 + length % 128)  # The choice of kernel depends on the remainder.


def _narrowed(window: int | None) -> int | None:
    return window and min(window, _WIDEST_WINDOW)


def _visible(bounds: Tensor, causal: bool, window: int | None) -> Tensor:
    """[rows, rows]: the keys that each query sees, in documents that begin and end at the `bounds`."""
    rows = torch.arange(int(bounds[-1]))
    document, behind = torch.bucketize(rows, bounds, right=True), rows[:, None] - rows
    together = document[:, None] == document
    return together & (behind >= 0) & (behind < (_narrowed(window) or len(rows))) if causal else together


def _joined(statuses: list[AttentionStatus]) -> AttentionStatus:
    kernels, mismatches = zip(*statuses, strict=True)
    kernel = "unfused" if "unfused" in kernels else " or ".join(dict.fromkeys(kernels))
    return AttentionStatus(kernel, next(filter(None, mismatches), ""))


class _Operands(NamedTuple):
    heads: Heads
    q: Tensor
    kv: Tensor
    upstream: Tensor

    @classmethod
    def drawn(cls, dtype: torch.dtype, heads: Heads, queries: int, keys: int) -> "_Operands":
        """With few heads, for which PyTorch chooses as for the model's."""
        heads = Heads(heads.queries // heads.keys * min(heads.keys, 2), min(heads.keys, 2), heads.width)
        generator = torch.Generator().manual_seed(0)
        shapes = (queries, heads.queries), (keys, 2 * heads.keys), (queries, heads.queries)
        drawn = (torch.randn(rows, count * heads.width, generator=generator) for rows, count in shapes)
        return cls(heads, *(each.to(dtype) for each in drawn))

    def on(self, device: torch.device, dtype: torch.dtype) -> "_Operands":
        return _Operands(self.heads, *(each.to(device, dtype, copy=True) for each in self[1:]))


def _try_attention(
    device: torch.device,
    operands: _Operands,
    pattern: Pattern,
    visible: Tensor,
    backend: Backend | None = None,
) -> AttentionStatus:
    """`visible` is the pattern as a boolean mask. With a `backend`, the passes run outside autograd."""
    dtype = operands.q.dtype
    try:
        with warnings.catch_warnings(action="ignore"):  # Before it refuses, PyTorch warns for each kernel.
            found, kernel = _by_autograd(given := operands.on(device, dtype), pattern)
            found = found if backend is None else _by_hand(given, pattern, backend)
    except RuntimeError as error:
        if "No available kernel" not in str(error):
            raise
        return AttentionStatus("none", "")
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # The switches hold on the CPU too.
        reference = Pattern(len(operands.kv) // visible.shape[-1], additive(visible, torch.float64), False)
        expected, _ = _by_autograd(operands.on(torch.device("cpu"), torch.float64), reference)
    return AttentionStatus(kernel, first_difference(found, expected, dtype))


def _by_autograd(operands: _Operands, pattern: Pattern) -> tuple[dict[str, Tensor], str]:
    """The results, and the kernel that made them."""
    heads, upstream = operands.heads, operands.upstream
    q, kv = operands.q.detach().requires_grad_(), operands.kv.detach().requires_grad_()
    if len(q) == len(kv):  # As in a layer, the operands are then strided views of one projection.
        out = attention(torch.cat([q, kv], dim=1), None, heads, pattern)
    else:
        out = attention(q, kv, heads, pattern)
    nodes = [node.name().lower() for node in graph_nodes(out) if "attention" in node.name().lower()]
    chosen = [name for word, name in FUSED_ATTENTION.items() if any(word in node for node in nodes)]
    return _named(out, *torch.autograd.grad(out, (q, kv), upstream)), " or ".join(chosen) or "unfused"


@torch.no_grad()
def _by_hand(operands: _Operands, pattern: Pattern, backend: Backend) -> dict[str, Tensor]:
    heads, q, kv, upstream = operands
    out, kept = backend.attention_forward(q, kv, heads, pattern)
    # The allocator hands these on to the gradients, so that a row which stays unwritten is not 0 by luck.
    spoilt = [kv.new_full((len(kv), count * heads.width), torch.nan) for count in 2 * heads[:2]]
    del spoilt
    of_q, *of_kv = backend.attention_backward(upstream, q, kv, kept, heads, pattern)
    return _named(out, of_q, torch.cat(of_kv, dim=1))


def _named(*results: Tensor) -> dict[str, Tensor]:
    names = "the output", "the queries' gradient", "the gradient of the keys and values"
    return {name: result.detach().cpu().float() for name, result in zip(names, results, strict=True)}


def graph_nodes(output: Tensor) -> Iterator[Node]:
    """Each node of the autograd graph that made `output`, once."""
    waiting, seen = [output.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
            yield node
