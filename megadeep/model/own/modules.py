"""A user's module as a branch or as a residual rule. Every tensor rank holds all of it."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn

from megadeep.description.traced import TracedBranchSpec, TracedConnectionSpec
from megadeep.errors import UserError
from megadeep.model.context import Context
from megadeep.model.own.classes import OwnClass, give_constants, own_tensors, scale_by_beta
from megadeep.model.own.losses import check_terms, with_terms
from megadeep.model.rule import Rule
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec
from megadeep.parallel.linear import Branch
from megadeep.parallel.shard import Shard, ShardedModule, Slot
from megadeep.rules import Constants

Traced = TracedBranchSpec | TracedConnectionSpec


class OwnModule(ShardedModule):
    """Its module's parameters become views of the flat buffers, and autograd adds to their gradients."""

    def adopt(
        self, build: Callable[..., nn.Module], part: Traced, layer: int, spec: ModelSpec, runtime: Runtime
    ) -> nn.Module:
        """Builds the module, and declares the parameters that it has today, in the roles of its trace."""
        self.build, self.part, self.name = (
            build,
            part,
            f"{part.site.depth.stack}.layers.{layer}.{part.prefix}",
        )
        # Buffers are not saved, so a random one must come out the same wherever the model is built.
        module = build("buffers", self.name).to(runtime.backend.device)
        own = replace(part.trace, tensors=own_tensors(module)).with_roles_of(part.trace).tensors
        placed = spec.placed(map(part.described, own), part.site.depth, layer, part.name)
        for tensor, whole in zip(own, placed, strict=True):
            owner, _, attribute = tensor.path.rpartition(".")
            self.slots.append(Slot(module.get_submodule(owner), attribute, tensor.shape, (Shard.of(whole),)))
        return module

    def initial_values(self, seed: int) -> dict[str, Tensor]:
        """Flat, by whole name: what the constructor draws for this seed and sublayer, with a branch's β."""
        module = self.build(seed, "weights", self.name)
        if isinstance(self.part, TracedBranchSpec):
            scale_by_beta(module, self.part.trace, self.part.site)
        return {f"{self.name}.{path}": each.detach().flatten() for path, each in module.named_parameters()}


class OwnLayer(OwnModule):
    """A user's attention or feed-forward."""

    def __init__(self, branch: TracedBranchSpec, layer: int, spec: ModelSpec, runtime: Runtime) -> None:
        super().__init__()
        own = OwnClass(spec.config.own_branches[branch.name], spec.config)
        self.module = self.adopt(own.build, branch, layer, spec, runtime)
        self.setting, self.runtime, self.takes_mask = str(own), runtime, own.takes_mask(self.module)

    def forward(self, x: Tensor, context: Context) -> Branch:
        """Runs the module on [held tokens, hidden]. Each tensor rank computes all rows, and keeps its own."""
        # A context rank's rows go as one sequence, to a class whose trial has shown that it mixes no tokens.
        batch, mask, causal = (1, None, False) if context.routes else context.pattern[:3]
        group = self.runtime.group
        rows = (group.fan_out(x) if group.sequence else x).unflatten(0, (batch, -1))
        options = {"attn_mask": mask, "is_causal": causal} if self.takes_mask else {}
        in_16_bits = self.runtime.dtype != torch.float32
        with torch.autocast(x.device.type, self.runtime.dtype) if in_16_bits else nullcontext():
            out, terms = with_terms(lambda: self.module(rows, **options))
        if out.shape != rows.shape:  # The kernels would read past its end.
            raise UserError(f"{self.setting} turned {list(rows.shape)} into {list(out.shape)}")
        out = group.held(out.flatten(0, 1)).to(x.dtype).contiguous()
        if context.added_losses is not None:
            check_terms(terms, batch, self.setting)
            # The ranks' gradients are summed under sequence parallelism, and otherwise averaged.
            share = 1 / group.size
            out = context.added_losses.attach(out, terms, share, share if group.sequence else 1, self.setting)
        return Branch(out, None)


class OwnRule(OwnModule, Rule):
    """A user's residual rule."""

    def __init__(
        self, connection: TracedConnectionSpec, layer: int, index: int, spec: ModelSpec, runtime: Runtime
    ) -> None:
        """`index` is the sublayer's number in its stack."""
        super().__init__()
        build = partial(OwnClass("residual", spec.config).build, index=index)
        self.module = cast(Rule, self.adopt(build, connection, layer, spec, runtime))
        self.alpha, self.beta = connection.site.alpha, connection.site.beta
        give_constants(self.module, Constants(self.alpha, self.beta))

    def forward(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        return self.module(x, branch)

    def expand(self, embeddings: Tensor) -> Tensor:
        return self.module.expand(embeddings)

    def collapse(self, stream: Tensor) -> Tensor:
        return self.module.collapse(stream)
