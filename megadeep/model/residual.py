"""The residual connection around one sublayer, wired by the rule's row of data."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megadeep import ops
from megadeep.config.model import ModelConfig
from megadeep.model.context import Context
from megadeep.model.runtime import Runtime
from megadeep.ops.direct import direct_norm
from megadeep.parallel.shard import ParameterGroup, Shard, ShardedModule
from megadeep.rules import StreamNorm


class Stream(NamedTuple):
    """The residual stream stays in fp32: at depth, bf16 would round a branch away beside α·x."""

    exact: Tensor
    rounded: Tensor | None = None  # the copy for the next product, where the fused op has written it


class Norm(ShardedModule):
    weight: Tensor
    bias: Tensor | None

    def __init__(self, name: str, config: ModelConfig, rate_group: str | None = None) -> None:
        super().__init__()
        self.kind, self.eps = config.norm, config.eps
        shape, treatment = (config.hidden,), ParameterGroup(rate_group=rate_group)
        self.declare("weight", shape, treatment, Shard.whole(f"{name}.weight", shape, mean=1.0))
        if self.kind == "layernorm":
            self.declare("bias", shape, treatment, Shard.whole(f"{name}.bias", shape))
        else:
            self.bias = None

    def forward(self, x: Tensor) -> Tensor:
        return ops.plain_norm(x, self.weight, self.bias, self.eps, self.kind)


class Wiring(NamedTuple):
    stream_norm: StreamNorm | None
    alpha: float
    norm_rate_group: str | None
    dropout_site: int


_FUSED = {"sum": ops.residual_norm, "skip": ops.skip_norm}
_FUSED_WITH_COPY = {"sum": ops.residual_norm_with_copy, "skip": ops.skip_norm_with_copy}


class Residual(nn.Module):
    """N(α·x + F(x)), α·N(x) + F(x) or x + F(x), where F may read x through a norm of its own."""

    def __init__(
        self, name: str, sublayer: nn.Module, wiring: Wiring, config: ModelConfig, runtime: Runtime
    ) -> None:
        super().__init__()
        self.sublayer, self.wiring, self.runtime = sublayer, wiring, runtime
        input_name = f"{name}_input_norm" if config.rule.stream_norm else f"{name}_norm"
        self.input_norm = Norm(input_name, config) if config.rule.input_norm else None
        self.norm = Norm(f"{name}_norm", config, wiring.norm_rate_group) if wiring.stream_norm else None

    def forward(self, x: Stream, context: Context) -> Stream:
        branch, bias = self.sublayer(self._branch_input(x), context)
        if context.recorder is not None:
            context.recorder.sublayer(branch.detach() + bias.detach(), self._skip(x.exact))
        return self._join(x.exact, branch, bias, context.dropout(self.wiring.dropout_site))

    def _join(self, x: Tensor, branch: Tensor, bias: Tensor, dropout: ops.Dropout | None) -> Stream:
        placement, alpha, norm = self.wiring.stream_norm, self.wiring.alpha, self.norm
        if placement is None or norm is None:
            return Stream(ops.add_branch(x, branch, branch_bias=bias, dropout=dropout))
        with_copy = self.input_norm is None
        if self.runtime.fused and norm.runs_direct():
            rate, row_keys, site = dropout or (0.0, None, 0)
            settings = placement == "skip", norm.kind == "rmsnorm", alpha, norm.eps, rate, site
            out, copy = direct_norm(x, branch, (norm.weight, norm.bias, bias), row_keys, settings, with_copy)
            return Stream(out, copy if with_copy else None)
        operands = (x, branch, norm.weight, norm.bias, alpha, norm.eps)
        options: dict[str, Any] = {
            "branch_bias": bias,
            "dropout": dropout,
            "norm": norm.kind,
            "kernels": self.runtime.kernels,
        }
        if with_copy and branch.dtype != x.dtype:
            return Stream(*_FUSED_WITH_COPY[placement](*operands, **options))
        return Stream(_FUSED[placement](*operands, **options))

    @torch.no_grad()
    def _skip(self, x: Tensor) -> Tensor:
        """What the branch is added to. The fused op never writes it out."""
        if self.norm is None:
            return x
        return self.wiring.alpha * (self.norm(x) if self.wiring.stream_norm == "skip" else x)

    def _branch_input(self, x: Stream) -> Tensor:
        if self.input_norm is not None:
            value = self.input_norm(x.exact)
        else:
            value = x.exact if x.rounded is None else x.rounded
        return self.runtime.for_products(value)
