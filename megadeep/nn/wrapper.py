"""Wraps any module in a residual connection that follows one of the residual rules."""

from typing import Any

import torch
from torch import Tensor, nn

from megadeep import ops
from megadeep.nn.checks import check_constant, check_positive
from megadeep.rules import find_rule

Norm = nn.LayerNorm | nn.RMSNorm

_NORMS: dict[str, type[Norm]] = {"layernorm": nn.LayerNorm, "rmsnorm": nn.RMSNorm}
_FUSED = {"sum": ops.residual_norm, "skip": ops.skip_norm}
_ROW_KEY_RANGE = 2**62


class DeepNorm(nn.Module):
    """Joins a sublayer F to the stream x, whose last dimension is `d_model`.

        deepnorm, post-ln   N(α·x + F(x))
        deepnorm-skip       α·N(x) + F(x)
        pre-ln              x + F(N(x))
        keel                N(α·x + F(N(x)))

    `dropout` acts on F's output. `norm` is "layernorm" or "rmsnorm", and `eps` defaults to the rule's own.
    `kernels` is "auto", "native" or "torch". The sublayer's weights are left as they are: see `apply_beta`.
    """

    def __init__(
        self,
        sublayer: nn.Module,
        d_model: int,
        alpha: float,
        rule: str = "deepnorm",
        *,
        dropout: float = 0.0,
        norm: str = "layernorm",
        eps: float | None = None,
        kernels: str = "auto",
    ) -> None:
        super().__init__()
        row = find_rule(rule)
        self.eps = row.eps if eps is None else eps
        if not isinstance(sublayer, nn.Module):
            raise TypeError(f"sublayer must be a torch.nn.Module, not a {type(sublayer).__name__}")
        check_positive("d_model", d_model)
        check_constant("alpha", alpha)
        check_positive("eps", self.eps)
        if row.stream_norm is None and alpha != 1:
            raise ValueError(f"alpha={alpha} must be 1 under rule={rule!r}, which does not scale the stream")
        if not 0 <= dropout < 1:
            raise ValueError(f"dropout={dropout} must be at least 0 and below 1")
        if norm not in _NORMS:
            raise ValueError(f"norm={norm!r} is not one of {', '.join(_NORMS)}")

        self.d_model, self.alpha, self.rule = d_model, float(alpha), rule
        self.dropout, self.norm_kind, self.kernels = dropout, norm, kernels
        self.placement = row.stream_norm
        self.input_norm = _NORMS[norm](d_model, self.eps) if row.input_norm else None
        self.norm = _NORMS[norm](d_model, self.eps) if row.stream_norm else None
        self.sublayer = sublayer

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Calls `sublayer(x, *args, **kwargs)`. In a tuple result, the stream replaces the first item."""
        if x.shape[-1:] != (self.d_model,):
            raise ValueError(f"x has shape {tuple(x.shape)}, but d_model={self.d_model} must come last")
        output = self._call_sublayer(x, args, kwargs)
        if not isinstance(output, tuple):
            return self._join(x, output)
        items = (self._join(x, output[0]), *output[1:])
        return output._make(items) if hasattr(output, "_make") else items

    def extra_repr(self) -> str:
        return f"rule={self.rule!r}, alpha={self.alpha:g}, dropout={self.dropout:g}"

    def _call_sublayer(self, x: Tensor, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.input_norm is None:
            return self.sublayer(x, *args, **kwargs)
        normalized = ops.plain_norm(x, *_parameters(self.input_norm), self.eps, self.norm_kind)
        # Self-attention is called as (x, x, x), and its keys and values must be normalised like its queries.
        return self.sublayer(
            normalized,
            *(normalized if value is x else value for value in args),
            **{name: normalized if value is x else value for name, value in kwargs.items()},
        )

    def _join(self, x: Tensor, branch: object) -> Tensor:
        if not isinstance(branch, Tensor):
            raise TypeError(
                f"{type(self.sublayer).__name__} must return a tensor, or a tuple that starts with one, "
                f"but gave a {type(branch).__name__}"
            )
        x, dropout = _widen_under_autocast(x), self._draw_dropout(x)
        if self.placement is None or self.norm is None:
            return ops.add_branch(x, branch, dropout=dropout)
        operands = (x, branch, *_parameters(self.norm), self.alpha, self.eps)
        return _FUSED[self.placement](*operands, dropout=dropout, norm=self.norm_kind, kernels=self.kernels)

    def _draw_dropout(self, x: Tensor) -> ops.Dropout | None:
        if not self.training or self.dropout == 0:
            return None
        # Keys from torch's generator make the mask follow manual_seed and activation checkpointing.
        return ops.Dropout(self.dropout, torch.randint(_ROW_KEY_RANGE, x.shape[:-1], device=x.device), site=0)


def _parameters(norm: Norm) -> tuple[Tensor, Tensor | None]:
    return norm.weight, norm.bias if isinstance(norm, nn.LayerNorm) else None


def _widen_under_autocast(x: Tensor) -> Tensor:
    """Casts a 16-bit stream to fp32. At depth a branch is so much smaller than α·x that it would be lost."""
    is_half = x.dtype in (torch.bfloat16, torch.float16)
    return x.float() if is_half and not x.is_meta and torch.is_autocast_enabled(x.device.type) else x
