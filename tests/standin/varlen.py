"""FlashAttention's variable-length operators, with the checks of PyTorch's flash_api.cpp.

What the real kernels assume without a check is refused here too.
"""

from itertools import pairwise

import torch

from tests.standin import machine
from tests.standin.graphs import launch
from tests.standin.host_view import on_host
from tests.standin.library import count
from tests.standin.operators import ATEN, require_one_gpu


def _check(query, key, value, starts_q, starts_k, dropout):
    require_one_gpu("attention", query, key, value, starts_q, starts_k)
    if starts_q is None or dropout:
        raise NotImplementedError("the stand-in plays this operator only with offsets, and without dropout")
    rules = {
        "only supports Ampere GPUs or newer": machine.gpu().major >= 8,
        "only supports fp16 and bf16": query.dtype == key.dtype == value.dtype and query.itemsize == 2,
        "needs offsets of dtype int32": starts_q.dtype == starts_k.dtype == torch.int32,
        "needs contiguous offsets": starts_q.is_contiguous() and starts_k.is_contiguous(),
        "needs as many offsets of keys as of queries": starts_q.shape == starts_k.shape,
        "has 1 to 65,535 sequences, which are its grid's second side": 1 <= len(starts_q) - 1 <= 65535,
        "needs [tokens, heads, width]": query.dim() == key.dim() == 3 and key.shape == value.shape,
        "needs a contiguous last dimension": all(x.stride(-1) == 1 for x in (query, key, value)),
        "needs a head size that is a multiple of 8, up to 256": query.shape[-1] in range(8, 257, 8),
        "needs keys as wide as the queries": query.shape[-1] == key.shape[-1],
        "loads each head in aligned units of 16 bytes": all(map(_is_aligned, (query, key, value))),
        "needs key heads that divide the query heads": query.shape[1] % key.shape[1] == 0,
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"FlashAttention {rule}")


def _is_aligned(x):
    steps = (stride for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1)
    return not any(elements % 8 for elements in (x.storage_offset(), *steps))


def _sequences(query, key, value, starts_q, starts_k, most, causal, window, scale):
    """For each sequence: its rows and keys, its scores [heads, queries, keys], and q, k and v in fp32.

    The last query stands at the last key. `window` is how far a query sees to its left and to its right.
    """
    query, key, value = (on_host(x).float().transpose(0, 1) for x in (query, key, value))
    if most[0] == 1 and len(query) > len(key) and query.shape[1] != len(starts_q) - 1:
        raise RuntimeError("told of one query, FlashAttention reshapes the queries to one for each sequence")
    key, value = (x.repeat_interleave(len(query) // len(key), dim=0) for x in (key, value))
    left, right = (torch.inf if side is None or side < 0 else side for side in window)
    for rows, keys in zip(*(pairwise(on_host(x).tolist()) for x in (starts_q, starts_k)), strict=True):
        for (start, stop), limit, operand in zip((rows, keys), most, (query, key), strict=True):
            if not 0 <= stop - start <= limit or stop > operand.shape[1]:
                raise RuntimeError(f"a sequence at rows {start} to {stop} does not fit the launch")
        if keys[1] > keys[0]:
            ahead = torch.arange(keys[0] - keys[1], 0) - torch.arange(rows[0] - rows[1], 0)[:, None]
            rows, keys = slice(*rows), slice(*keys)
            scores = query[:, rows] @ key[:, keys].mT * scale
            scores.masked_fill_((ahead > (0 if causal else right)) | (-ahead > left), -torch.inf)
            yield rows, keys, scores, query[:, rows], key[:, keys], value[:, keys]


def _attend(out, log_sums, *call):
    out, log_sums = (on_host(x).fill_(torch.nan) for x in (out, log_sums))  # Rows of no sequence stay so.
    for rows, _, scores, _, _, value in _sequences(*call):
        out[rows] = (scores.softmax(dim=2) @ value).transpose(0, 1)
        log_sums[:, rows] = scores.logsumexp(dim=2)


def _differentiate(grads, grad_out, out, log_sums, *call):
    """Like the real kernel, it trusts the forward pass's results, so those of another call spoil it."""
    grad_q, grad_k, grad_v = (on_host(grad).fill_(torch.nan) for grad in grads)
    for rows, keys, scores, query, key, value in _sequences(*call):
        upstream, result = (on_host(x)[rows].float().transpose(0, 1) for x in (grad_out, out))
        weights = (scores - on_host(log_sums)[:, rows, None]).exp()
        of_scores = weights * (upstream @ value.mT - (upstream * result).sum(dim=2, keepdim=True)) * call[-1]
        grad_q[rows] = (of_scores @ key).transpose(0, 1)
        for grad, by_query_head in ((grad_k, of_scores.mT @ query), (grad_v, weights.mT @ upstream)):
            grad[keys] = by_query_head.unflatten(0, (grad.shape[1], -1)).sum(dim=1).transpose(0, 1)


def _call(query, key, value, starts_q, starts_k, most, dropout, causal, options):
    _check(query, key, value, starts_q, starts_k, dropout)
    window = options.pop("window_size_left", None), options.pop("window_size_right", None)
    scale = options.pop("scale", None) or query.shape[2] ** -0.5
    if options:
        raise NotImplementedError(f"the stand-in does not play {', '.join(options)}")
    return query, key, value, starts_q, starts_k, most, causal, window, scale


def _forward(query, key, value, starts_q, starts_k, most_q, most_k, dropout, causal, debug, **options):
    call = _call(query, key, value, starts_q, starts_k, (most_q, most_k), dropout, causal, options)
    count("attention", "varlen")
    out, log_sums = torch.empty_like(query), query.new_empty(query.shape[1::-1], dtype=torch.float32)
    launch("aten::_flash_attention_forward", _attend, out, log_sums, *call, writes=(out, log_sums))
    return (
        out,
        log_sums,
        *(query.new_empty(shape, dtype=torch.uint64) for shape in (2, ())),
        query.new_empty(0),
    )


def _backward(grad_out, query, key, value, out, log_sums, starts_q, starts_k, *rest, **options):
    if not grad_out.shape == out.shape == query.shape or log_sums.shape != query.shape[1::-1]:
        raise RuntimeError("FlashAttention's backward pass needs the results of the same queries")
    if not grad_out.dtype == out.dtype == query.dtype:
        raise RuntimeError("FlashAttention's backward pass needs the output and its gradient in one dtype")
    if log_sums.dtype != torch.float32 or not log_sums.is_contiguous():
        raise RuntimeError("FlashAttention's backward pass reads the log-sum-exps as contiguous fp32")
    require_one_gpu("attention", grad_out, query, out, log_sums)
    grads = [torch.empty_like(x) for x in (query, key, value)]
    call = _call(query, key, value, starts_q, starts_k, rest[:2], *rest[2:4], options)
    launch(
        "aten::_flash_attention_backward", _differentiate, grads, grad_out, out, log_sums, *call, writes=grads
    )
    return tuple(grads)


def install():
    ATEN.impl("_flash_attention_forward", _forward, "CUDA")
    ATEN.impl("_flash_attention_backward", _backward, "CUDA")
