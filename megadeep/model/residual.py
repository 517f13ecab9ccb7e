"""The residual connection around one sublayer, and the built-in rules."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megadeep import ops
from megadeep.description.residual import NormConnectionSpec
from megadeep.model.context import Context
from megadeep.model.rule import Rule
from megadeep.model.runtime import Runtime
from megadeep.model.sublayers import Pieces
from megadeep.ops.fused_norm.formulas import NormParameters, NormSettings
from megadeep.ops.streams.formulas import Trail


class Stream(NamedTuple):
    """The residual stream stays in fp32: at depth, bf16 would round a branch away beside α·x."""

    exact: Tensor  # [held tokens, hidden], unless the rule has given it another shape
    rounded: Tensor | None = None  # the copy for the next GEMM, where the fused op has written it
    trail: Trail | None = None  # within a layer of several streams


class Residual(nn.Module):
    """Runs a sublayer through any rule's `forward`."""

    def __init__(self, sublayer: nn.Module, rule: Rule, dropout_site: int, runtime: Runtime) -> None:
        super().__init__()
        self.sublayer, self.rule, self.dropout_site, self.runtime = sublayer, rule, dropout_site, runtime

    def forward(self, x: Stream, context: Context) -> Stream:
        def branch(read: Tensor) -> Tensor:
            value, bias = self.sublayer(self.runtime.for_gemms(read).contiguous(), context)
            value = value.to(x.exact.dtype) if bias is None else value + bias
            if context.recorder is not None:
                context.recorder.sublayer(value, self.rule.alpha * x.exact.detach())
            return ops.apply_dropout(value, context.dropout(self.dropout_site))

        return Stream(self.rule(x.exact, branch))


class NormRule(Rule):
    """The built-in rules: N(α·x + F(x)), α·N(x) + F(x) or x + F(x), where F may read x through a norm."""

    def __init__(self, connection: NormConnectionSpec, make: Pieces) -> None:
        super().__init__()
        self.stream_norm, self.input_norm = connection.stream_norm, connection.site.rule.input_norm
        self.alpha, self.beta = connection.alpha, connection.site.beta
        self.branch_norm, self.norm = make.norm("input_norm"), make.norm("stream_norm")

    def forward(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        total = self.skip(x) + branch(x if self.branch_norm is None else self.branch_norm(x))
        return self.norm(total) if self.norm is not None and self.stream_norm == "sum" else total

    def skip(self, x: Tensor) -> Tensor:
        """What the branch is added to."""
        if self.norm is None:
            return x
        return self.alpha * (self.norm(x) if self.stream_norm == "skip" else x)


class FusedResidual(Residual):
    """The fast path of a `NormRule`: one kernel adds the bias, drops out, adds, normalises and rounds."""

    rule: NormRule

    def __init__(
        self, sublayer: nn.Module, rule: NormRule, dropout_site: int, make: Pieces, fp8: tuple[bool, bool]
    ) -> None:
        """`fp8` says whether this branch, and whether the next one, has FP8 GEMMs in that precision."""
        super().__init__(sublayer, rule, dropout_site, make.runtime)
        self.norms = rule.branch_norm, rule.norm  # A tuple is quicker to read than two modules' children.
        is_rms, eps = make.config.norm == "rmsnorm", make.config.eps
        self.settings = NormSettings(rule.stream_norm == "skip", is_rms, rule.alpha, eps)
        self.backend = make.runtime.backend
        # Under sequence parallelism, a GEMM reads gathered rows, and not what the op has written.
        if self.backend.fp8 and not make.runtime.group.sequence:
            self.backend = self.backend.casting_in_norm(output=fp8[1], gradient=fp8[0])

    def forward(self, x: Stream, context: Context) -> Stream:
        branch_norm, norm = self.norms
        if branch_norm is not None:
            read = branch_norm(x.exact)
        else:
            read = x.exact if x.rounded is None else x.rounded
        branch, bias = self.sublayer(self.runtime.for_gemms(read), context)
        if context.recorder is not None:
            with torch.no_grad():
                context.recorder.sublayer(branch if bias is None else branch + bias, self.rule.skip(x.exact))
        dropout = context.dropout(self.dropout_site)
        if norm is None:
            return Stream(ops.add_branch(x.exact, branch, branch_bias=bias, dropout=dropout))
        parameters, with_copy = NormParameters(norm.weight, norm.bias, bias), branch_norm is None
        backend, operands = self.backend, (x.exact, branch, parameters, self.settings, dropout)
        if with_copy and self.runtime.selective:
            return Stream(*backend.add_norm_sharing(*operands))
        return Stream(*backend.add_norm(*operands, with_copy))
