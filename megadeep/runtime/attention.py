"""The forms of attention that a job will use: their check on a GPU, and their names for the log."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from megadeep.config.model import ModelConfig
from megadeep.config.whole import Config
from megadeep.description.context import SplitAttention, rows_of_a_rank
from megadeep.errors import RunError, UserError
from megadeep.model.patterns import uses_tiles
from megadeep.ops.attention import Heads, takes_offsets
from megadeep.ops.backends import Backend
from megadeep.ops.self_check import attention as checks
from megadeep.ops.self_check.attention import FUSED_ATTENTION, AttentionStatus
from megadeep.rules import Depth

Splits = tuple[SplitAttention, ...]  # one for each window that layers have; none without context ranks

_NEEDS = {
    "cudnn": "it needs bf16, heads that cuDNN supports and train.deterministic=false, and with a mask a "
    "number of keys that is not 64 above a multiple of 128, which tiles and partial queries cannot promise",
    "flash": "it needs bf16 and heads no wider than 192, and takes no mask. An encoder's padding needs one, "
    "and so do windows, documents and partial queries if the heads' width is not a multiple of 8",
    "efficient": "PyTorch does not offer it for such heads",
}


class _Form(NamedTuple):
    name: str
    check: Callable[[], AttentionStatus]
    mask_size: str = ""  # what its masks grow with, if the variable-length kernel would need none


def context_splits(config: Config) -> Splits:
    """How the context ranks share each kind of layer's self-attention."""
    model, parallel, seq_len = config.model, config.parallel, config.data.seq_len
    if parallel.context == 1:
        return ()
    sequence_ranks = parallel.tensor if parallel.sequence else 1
    rows = rows_of_a_rank(config.train.micro_batch * seq_len, parallel.context, sequence_ranks)
    heads = model.heads // parallel.tensor, model.key_heads // parallel.tensor
    windows = _windows(model, model.stacks[0])
    return tuple(SplitAttention(parallel.context, rows, seq_len, *heads, window) for window in windows)


def describe_transports(splits: Splits) -> str:
    """The end of the log's line on attention."""
    named = (f"{split.transport} in {'windowed' if split.window else 'full'} layers" for split in splits)
    return f"; context transport: {', '.join(named)}" if splits else ""


def checked_attention(
    requested: str,
    model: ModelConfig,
    seq_len: int,
    splits: Splits,
    backend: Backend,
    dtype: torch.dtype,
    warn: Callable[[str], None],
) -> str:
    """Names the kernels that PyTorch chooses for this model, once they have matched the formula."""
    forms = {form.name: form for form in _forms(model, seq_len, splits, backend, dtype)}
    device, found, unfused = backend.device, [], False
    for case, form in forms.items():
        kernel, mismatch = form.check()
        found.append(f"{kernel} ({case})")
        if requested in FUSED_ATTENTION and kernel != FUSED_ATTENTION[requested]:
            raise UserError(
                f"run.attention={requested} cannot run this model's attention ({case}) on {device}: "
                f"{_NEEDS[requested]}. Choose another kernel, or auto"
            )
        if "none" in kernel:
            raise RunError(
                f"no kernel that is switched on in PyTorch can run this model's attention ({case})"
            )
        if mismatch:
            raise RunError(f"PyTorch's attention, {found[-1]}, failed its self-check on {device}: {mismatch}")
        unfused |= kernel == "unfused"
    if unfused:
        warn("PyTorch has no fused attention for this model here, so memory grows with seq_len squared")
    if sizes := dict.fromkeys(form.mask_size for form in forms.values() if form.mask_size):
        warn(
            f"attention uses masks, whose memory grows with {' and with '.join(sizes)}, because "
            f"{_why_masks(requested, dtype, model.head_width)}"
        )
    return f"{', '.join(found)}; self-check passed"


def _windows(model: ModelConfig, depth: Depth) -> list[int | None]:
    windows = {model.window_of(depth.stack, layer) for layer in range(depth.layers)}
    return sorted(windows, key=bool)


def _forms(
    model: ModelConfig, seq_len: int, splits: Splits, backend: Backend, dtype: torch.dtype
) -> Iterator[_Form]:
    """It follows the choices of model/patterns.py and model/routes.py."""
    all_heads = Heads(model.heads, model.key_heads, model.head_width)
    if model.attention_class:  # Only the cross-attention is built in.
        yield _Form(
            "masked", partial(checks.check_attention, backend.device, dtype, all_heads, seq_len, True)
        )
        return
    for depth in model.stacks:
        causal = depth.stack == "decoder"
        for window in _windows(model, depth):
            split, heads = next((split for split in splits if split.window == window), None), all_heads
            if split is not None:
                queries, keys = split.pieces[-1]
                heads = Heads(queries, keys or 1, model.head_width)
            window = window if window and window < seq_len else None
            if split is None or split.transport == "heads":
                yield from _whole_forms(model, seq_len, causal, window, heads, backend.device, dtype)
            else:
                yield from _partial_forms(causal, window, heads, backend, dtype)


def _whole_forms(
    model: ModelConfig,
    seq_len: int,
    causal: bool,
    window: int | None,
    heads: Heads,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[_Form]:
    """Those of a rank that has all queries of its heads."""
    shared, detail = (device, dtype, heads), f", window {window}" if window else ""
    is_limited = bool(window) or not model.attend_across_documents
    masked = partial(checks.check_attention, *shared, seq_len, True, window)
    if is_limited and seq_len > 1 and takes_offsets(device, dtype, heads.width):
        check = partial(checks.check_offset_attention, *shared, seq_len, causal, window)
        yield _Form(f"variable-length{detail}", check)
        if not causal:  # An encoder's padding needs a mask.
            yield _Form("masked", masked)
    elif window and uses_tiles(window, seq_len):
        check = partial(checks.check_tiled_attention, *shared, window)
        yield _Form(f"masked in tiles{detail}", check, "data.seq_len × model.window")
    elif is_limited or not causal:
        yield _Form(f"masked{detail}", masked, "data.seq_len squared" if is_limited and seq_len > 1 else "")
    else:
        yield _Form("causal", partial(checks.check_attention, *shared, seq_len, False))


def _partial_forms(
    causal: bool, window: int | None, heads: Heads, backend: Backend, dtype: torch.dtype
) -> Iterator[_Form]:
    """Those of a context rank that has fetched the keys for some of the queries."""
    check = partial(checks.check_partial_attention, backend, dtype, heads, causal, window)
    detail = ", partial queries" + (f", window {window}" if window else "")
    if by_offsets := takes_offsets(backend.device, dtype, heads.width):
        yield _Form(f"variable-length{detail}", partial(check, False))
    if not (by_offsets and causal):
        size = f"a context rank's tokens × {'model.window' if window else 'data.seq_len'}"
        yield _Form(f"masked{detail}", partial(check, True), "" if by_offsets else size)


def _why_masks(requested: str, dtype: torch.dtype, head_width: int) -> str:
    if requested in FUSED_ATTENTION:
        return f"run.attention={requested} rules out variable-length FlashAttention"
    if dtype == torch.float32:
        return "variable-length FlashAttention needs bf16"
    return f"variable-length FlashAttention is not available here for heads of width {head_width}"
