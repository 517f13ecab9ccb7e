"""Attention, on the back end that CUDA would choose. The rules are those of PyTorch's sdp_utils.cpp."""

import torch
from torch.backends import cuda as switches
from torch.nn.attention import SDPBackend

from tests.standin import machine, varlen
from tests.standin.library import count
from tests.standin.operators import ATEN, require_one_gpu

_HALVES = (torch.float16, torch.bfloat16)
_DEFAULT_ORDER = [int(SDPBackend.FLASH_ATTENTION), int(SDPBackend.EFFICIENT_ATTENTION), int(SDPBackend.MATH)]


def _fusable(call):
    tensors = call.query, call.key, call.value
    dense = all(t.is_cuda and t.dim() == 4 and t.stride(-1) == 1 and t.numel() for t in tensors)
    return dense and call.query.shape[0] == call.key.shape[0] and (call.enable_gqa or not _grouped(call))


def _grouped(call):
    return call.query.shape[1] != call.key.shape[1]


def _mask_is_dense(call):
    return call.attn_mask is None or call.attn_mask.stride(-1) == 1


def can_use_flash(call, debug=False):
    return (
        switches.flash_sdp_enabled()
        and _fusable(call)
        and machine.gpu().major >= 8
        and call.query.dtype in _HALVES
        and call.attn_mask is None
        and call.query.shape[-1] == call.value.shape[-1] <= 256
        and (not call.is_causal or call.query.shape[2] == call.key.shape[2])
    )


def can_use_efficient(call, debug=False):
    dtypes = (torch.float32, *_HALVES) if machine.gpu().major >= 8 else (torch.float32, torch.float16)
    return (
        switches.mem_efficient_sdp_enabled()
        and _fusable(call)
        and call.query.dtype in dtypes
        and not _grouped(call)
        and _mask_is_dense(call)
        and call.query.shape[-1] * call.query.element_size() % 16 == 0
    )


def can_use_cudnn(call, debug=False):
    strict = torch.are_deterministic_algorithms_enabled()
    strict = strict and not torch.is_deterministic_algorithms_warn_only_enabled()
    return (
        switches.cudnn_sdp_enabled()
        and _fusable(call)
        and machine.gpu().major >= 8
        and not strict
        and call.query.dtype in _HALVES
        and _mask_is_dense(call)
        and call.query.shape[-1] % 8 == 0
        and call.query.shape[-1] <= 128
        and call.key.shape[2] > 1
    )


_CAN_USE = {
    int(SDPBackend.FLASH_ATTENTION): can_use_flash,
    int(SDPBackend.EFFICIENT_ATTENTION): can_use_efficient,
    int(SDPBackend.CUDNN_ATTENTION): can_use_cudnn,
    int(SDPBackend.MATH): lambda call: switches.math_sdp_enabled(),
}


class _Fused(torch.autograd.Function):
    """The CPU's fused kernel plays all three."""

    @staticmethod
    def forward(ctx, query, key, value, mask, causal, scale):
        out, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            query, key, value, 0.0, causal, attn_mask=mask, scale=scale
        )
        ctx.save_for_backward(query, key, value, out, log_sums, mask)
        ctx.causal, ctx.scale = causal, scale
        return out

    @staticmethod
    def backward(ctx, grad_out):
        *saved, mask = ctx.saved_tensors
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad_out, *saved, 0.0, ctx.causal, attn_mask=mask, scale=ctx.scale
        )
        return *grads, None, None, None


# Named as on a GPU, where a result's autograd node tells which back end computed it.
_FUSED = {
    getattr(SDPBackend, f"{name.upper()}_ATTENTION"): type(f"ScaledDotProduct{name}Attention", (_Fused,), {})
    for name in ("Flash", "Efficient", "Cudnn")
}


def _choose(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    call = switches.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    order = torch._C._get_sdp_priority_order()
    if order[:3] == _DEFAULT_ORDER and machine.gpu().major >= 9 and torch.__version__ >= "2.9":
        order = [int(SDPBackend.CUDNN_ATTENTION), *order]
    for backend in order:
        if backend in _CAN_USE and _CAN_USE[backend](call):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _with_aligned_rows(mask):
    """PyTorch pads any other mask in each call, and the backward pass keeps that copy."""
    if not any(stride % 8 for stride in mask.stride()[:-1]):
        return mask
    return torch.nn.functional.pad(mask, (0, 8 - mask.shape[-1] % 8))[..., : mask.shape[-1]]


def _attend(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False
):
    require_one_gpu("attention", query, key, value, attn_mask)
    backend = SDPBackend(_choose(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa=enable_gqa))
    count("attention", backend.name.removesuffix("_ATTENTION").lower())
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill(~attn_mask, -torch.inf)
    if backend == SDPBackend.EFFICIENT_ATTENTION and attn_mask is not None and attn_mask.dtype != query.dtype:
        raise RuntimeError("invalid dtype for bias - should match query's dtype")
    if backend == SDPBackend.EFFICIENT_ATTENTION and attn_mask is not None:
        attn_mask = _with_aligned_rows(attn_mask)
    if backend == SDPBackend.MATH or dropout_p:  # The CPU's fused kernel has no dropout.
        return torch.ops.aten._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if enable_gqa and torch.__version__ < "2.9":  # Nor had it grouped queries.
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], dim=1) for t in (key, value))
    return _FUSED[backend].apply(query, key, value, attn_mask, is_causal, scale)


def install():
    varlen.install()
    torch._C._can_use_flash_attention = can_use_flash
    torch._C._can_use_mem_efficient_attention = can_use_efficient
    torch._C._can_use_cudnn_attention = can_use_cudnn
    torch._C._is_flash_attention_available = lambda: True
    ATEN.impl("_fused_sdp_choice", _choose, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        ATEN.impl("scaled_dot_product_attention", _attend, key)
