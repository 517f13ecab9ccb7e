"""The residual connection around one sublayer, wired by the rule's row of data."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from megadeep import ops
from megadeep.config.model import ModelConfig
from megadeep.model.context import Context
from megadeep.model.norms import Norm
from megadeep.model.runtime import Runtime
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.rules import StreamNorm


class Stream(NamedTuple):
    """The residual stream stays in fp32: at depth, bf16 would round a branch away beside α·x."""

    exact: Tensor  # [held tokens, hidden]
    rounded: Tensor | None = None  # the copy for the next GEMM, where the fused op has written it


class Wiring(NamedTuple):
    stream_norm: StreamNorm | None
    alpha: float
    dropout_site: int


class Residual(nn.Module):
    """N(α·x + F(x)), α·N(x) + F(x) or x + F(x), where F may read x through a norm of its own."""

    def __init__(
        self, name: str, sublayer: nn.Module, wiring: Wiring, config: ModelConfig, runtime: Runtime
    ) -> None:
        super().__init__()
        self.sublayer, self.wiring, self.runtime = sublayer, wiring, runtime
        input_name = f"{name}_input_norm" if config.rule.stream_norm else f"{name}_norm"
        self.input_norm = Norm(input_name, config) if config.rule.input_norm else None
        self.norm = Norm(f"{name}_norm", config) if wiring.stream_norm else None
        self.settings = NormSettings(
            wiring.stream_norm == "skip", config.norm == "rmsnorm", wiring.alpha, config.eps
        )

    def forward(self, x: Stream, context: Context) -> Stream:
        branch, bias = self.sublayer(self._branch_input(x), context)
        if context.recorder is not None:
            with torch.no_grad():
                context.recorder.sublayer(branch if bias is None else branch + bias, self._skip(x.exact))
        norm, dropout = self.norm, context.dropout(self.wiring.dropout_site)
        if norm is None:
            return Stream(ops.add_branch(x.exact, branch, branch_bias=bias, dropout=dropout))
        parameters, with_copy = NormParameters(norm.weight, norm.bias, bias), self.input_norm is None
        return Stream(
            *self.runtime.backend.add_norm(x.exact, branch, parameters, self.settings, dropout, with_copy)
        )

    def without_branch(self, x: Tensor) -> Tensor:
        """The output if the sublayer added nothing."""
        skip = self._skip(x)
        return self.norm(skip) if self.norm is not None and self.wiring.stream_norm == "sum" else skip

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
        return self.runtime.for_gemms(value)
