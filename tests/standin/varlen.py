"""FlashAttention's variable-length operators, with the checks of PyTorch's flash_api.cpp."""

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
        "needs [tokens, heads, width]": query.dim() == key.dim() == 3 and key.shape == value.shape,
        "needs a contiguous last dimension": all(x.stride(-1) == 1 for x in (query, key, value)),
        "needs a head size that is a multiple of 8, up to 256": query.shape[-1] in range(8, 257, 8),
        "needs key heads that divide the query heads": query.shape[1] % key.shape[1] == 0,
    }
    for rule, holds in rules.items():
        if not holds:
            raise RuntimeError(f"FlashAttention {rule}")


def _sequences(query, key, value, starts_q, starts_k, most, causal, window, scale):
    """For each sequence: its rows and keys, its weights [heads, queries, keys], and q, k and v in fp32.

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
            yield rows, keys, scores.softmax(dim=2), query[:, rows], key[:, keys], value[:, keys]


def _attend(out, *call):
    out = on_host(out).fill_(torch.nan)  # Rows of no sequence are never written.
    for rows, _, weights, _, _, value in _sequences(*call):
        out[rows] = (weights @ value).transpose(0, 1)


def _differentiate(grads, grad_out, *call):
    grad_q, grad_k, grad_v = (on_host(grad).fill_(torch.nan) for grad in grads)
    for rows, keys, weights, query, key, value in _sequences(*call):
        upstream = on_host(grad_out)[rows].float().transpose(0, 1)
        of_weights = upstream @ value.mT
        of_scores = weights * (of_weights - (weights * of_weights).sum(dim=2, keepdim=True)) * call[-1]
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
    out = query.new_empty(query.shape)
    launch("aten::_flash_attention_forward", _attend, out, *call)
    log_sums = query.new_empty(query.shape[1::-1], dtype=torch.float32)
    return (
        out,
        log_sums,
        *(query.new_empty(shape, dtype=torch.uint64) for shape in (2, ())),
        query.new_empty(0),
    )


def _backward(grad_out, query, key, value, out, log_sums, starts_q, starts_k, *rest, **options):
    if not grad_out.shape == out.shape == query.shape or log_sums.shape != query.shape[1::-1]:
        raise RuntimeError("FlashAttention's backward pass needs the results of the same queries")
    grads = [x.new_empty(x.shape) for x in (query, key, value)]
    call = _call(query, key, value, starts_q, starts_k, rest[:2], *rest[2:4], options)
    launch("aten::_flash_attention_backward", _differentiate, grads, grad_out, *call)
    return tuple(grads)


def install():
    ATEN.impl("_flash_attention_forward", _forward, "CUDA")
    ATEN.impl("_flash_attention_backward", _backward, "CUDA")
