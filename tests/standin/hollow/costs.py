"""What one call of an operator moves and computes, from its tensors' shapes."""

import math
from itertools import pairwise

import torch

from megadeep.description.kernels import ATTENTION_BACKWARD
from megadeep.description.sublayer import scores_in
from megadeep.description.work import Kernel
from tests.standin.races import tensors_in

_GEMMS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_"}
_ONLY_WRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_"}
# These touch only as much of the table, their first argument, as their indices name.
_LOOKUPS = {"gather", "index", "index_select", "take"}
_SCATTERS = {"_index_put_impl_", "index_add_", "index_copy_", "index_fill_", "scatter_", "scatter_add_"}


def describe(op, args, options, result, place, offsets=()):
    """`offsets` are the values of a variable-length attention's, for its queries and for its keys."""
    name, declared = op._opname, op._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | options
    read = tensors_in([given.get(argument.name) for argument in declared if not argument.is_out])
    changed = [argument.name for argument in declared if argument.alias_info and argument.alias_info.is_write]
    if name.startswith("_fused_adam"):  # It writes the gradients only to unscale them.
        changed.remove("grads")
    written = tensors_in([given.get(key) for key in changed] if changed else result)
    if name.removeprefix("_foreach_") in _ONLY_WRITE or (name in _GEMMS and given.get("beta") == 0):
        read = read[len(written) :]
    elif name in _LOOKUPS:
        read = read[1:] + written
    elif name in _SCATTERS:
        read, written = read[1:] + read[-1:], read[-1:]
    tensors = read + written
    moved, largest = sum(map(_bytes, tensors)), max(tensors, key=_bytes)
    kernel = Kernel(f"aten::{name}", place, "other", moved)
    if name in _GEMMS:
        left, right = read[-2:]
        flops, sides = 2 * left.numel() * right.shape[-1], (*left.shape[-2:], right.shape[-1])
        return kernel._replace(kind="gemm", flops=flops, width=min(sides), bf16=left.element_size() == 2)
    if name == "_scaled_mm":
        left, right = given["self"], given["mat2"]
        flops, width = 2 * left.numel() * right.shape[1], min(*left.shape, right.shape[1])
        return kernel._replace(kind="gemm", flops=flops, width=width, fp8=True)
    if name == "_grouped_mm":  # The groups divide the rows or, for a weight's gradient, the inner side.
        left, right, groups = given["self"], given["mat2"], len(given["offs"])
        sides = [*left.shape, right.shape[-1]]
        sides[right.dim() == 2] /= groups
        return kernel._replace(kind="gemm", flops=2 * left.numel() * right.shape[-1], width=min(sides))
    if "attention" in name:
        query, key = given["query"], given["key"]
        if offsets:
            flops = (
                4 * query[0].numel() * _scores(*offsets, given["is_causal"], given.get("window_size_left"))
            )
        else:
            flops = 4 * query.numel() * key.shape[-2] / (2 if given.get("is_causal") else 1)
        flops *= ATTENTION_BACKWARD if "backward" in name else 1
        width, bf16 = query.shape[-1], query.element_size() == 2
        return kernel._replace(kind="attention", flops=flops, width=width, bf16=bf16)
    forms = {(tensor.numel(), tensor.dtype, tensor.is_contiguous()) for tensor in tensors if tensor.dim()}
    vectorised = name.startswith(("_fused", "_foreach")) or forms == {(largest.numel(), largest.dtype, True)}
    row = next((n for n, step in zip(largest.shape, largest.stride(), strict=True) if step == 1 < n), 1)
    return kernel._replace(vectorised=vectorised, row_length=row)


def _scores(of_queries, of_keys, causal, to_the_left):
    """A sequence's queries are those of its last keys."""
    window, scores = None if to_the_left is None else to_the_left + 1, 0
    for (first, end), (first_key, key_end) in zip(pairwise(of_queries), pairwise(of_keys), strict=True):
        queries, keys = end - first, key_end - first_key
        scores += (
            (scores_in(keys, window) - scores_in(keys - queries, window)) / 2 if causal else queries * keys
        )
    return scores


def place_of(frame):
    """The innermost line of megadeep or DeepSpeed, or autograd's node where there is none."""
    while frame and not frame.f_globals.get("__name__", "").startswith(("megadeep.", "deepspeed.")):
        if frame.f_code.co_name == "_engine_run_backward" and (node := torch._C._current_autograd_node()):
            return node.name()
        frame = frame.f_back
    return f"{'/'.join(frame.f_code.co_filename.split('/')[-2:])}:{frame.f_lineno}" if frame else ""


def _bytes(tensor: torch.Tensor):
    """What is broadcast is read once."""
    sizes = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return tensor.element_size() * math.prod(sizes)
