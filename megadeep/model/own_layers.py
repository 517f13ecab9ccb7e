"""A user's module as a layer's attention or feed-forward branch. Every tensor rank holds all of it."""

import inspect
import pkgutil
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from megadeep import rng
from megadeep.config.model import ModelConfig
from megadeep.errors import UserError
from megadeep.model.context import Context
from megadeep.model.runtime import Runtime
from megadeep.nn import apply_beta
from megadeep.parallel.linear import Branch
from megadeep.parallel.shard import ParameterGroup, Shard, ShardedModule, Slot


@dataclass(frozen=True)
class OwnClass:
    """The class that a config key names."""

    key: str  # "attention_class" or "ffn_class"
    config: ModelConfig

    def __str__(self) -> str:
        return f"model.{self.key}={getattr(self.config, self.key)}"

    def build(self, *position: int | str) -> nn.Module:
        """An instance on the host, whose constructor drew from a generator seeded by `position`."""
        try:
            kind = pkgutil.resolve_name(getattr(self.config, self.key))
        except (ImportError, AttributeError) as error:
            raise UserError(f"{self} cannot be imported: {error}; is it on PYTHONPATH?") from None
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UserError(f"{self} is not a subclass of torch.nn.Module")
        try:
            inspect.signature(kind).bind(self.config)
        except TypeError as error:
            raise UserError(f"{self} must take the model's config as its one argument: {error}") from None
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(rng.key(*position))
            module = kind(self.config)
        for name, parameter in module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise UserError(f"{self} makes {name} lazily; give it its shape in the constructor")
            if parameter.dtype != torch.float32:
                raise UserError(f"{self} has {name} in {parameter.dtype}; parameters must be float32")
        return module

    def apply_beta(self, module: nn.Module, beta: float) -> str:
        """Scales the weights that the rule names. Returns why it could not, or nothing."""
        try:
            if beta != 1:
                apply_beta(module, beta, self.config.residual, roles=getattr(module, "beta_roles", None))
        except ValueError as obstacle:
            return str(obstacle)
        return ""

    def takes_mask(self, module: nn.Module) -> bool:
        wanted = {"attn_mask", "is_causal"}
        return self.key == "attention_class" and wanted <= inspect.signature(module.forward).parameters.keys()


class OwnLayer(ShardedModule):
    """The module's parameters become views of the flat buffers, and autograd adds to their gradients."""

    def __init__(self, own: OwnClass, name: str, beta: float, runtime: Runtime) -> None:
        super().__init__()
        self.own, self.name, self.beta, self.runtime = own, name, beta, runtime
        # Buffers are not saved, so a random one must come out the same wherever the model is built.
        self.module = own.build("buffers", name).to(runtime.backend.device)
        self.takes_mask = own.takes_mask(self.module)
        for path, parameter in self.module.named_parameters():
            if parameter.numel():
                owner, _, attribute = path.rpartition(".")
                shape = tuple(parameter.shape)
                shard = Shard.whole(f"{name}.{path}", shape if len(shape) in (1, 2) else (parameter.numel(),))
                group = ParameterGroup(decay=len(shape) > 1 and parameter.requires_grad)
                self.slots.append(Slot(self.module.get_submodule(owner), attribute, shape, (shard,), group))

    def initial_values(self, seed: int) -> dict[str, Tensor]:
        """Flat, by whole name: what the class's constructor draws for this seed and layer, with β applied."""
        module = self.own.build(seed, "weights", self.name)
        self.own.apply_beta(module, self.beta)
        return {f"{self.name}.{path}": each.detach().flatten() for path, each in module.named_parameters()}

    def forward(self, x: Tensor, context: Context) -> Branch:
        """Runs the module on [held tokens, hidden]. Each tensor rank computes all rows, and keeps its own."""
        group, (batch, mask, causal, _) = self.runtime.group, context.pattern
        rows = (group.fan_out(x) if group.sequence else x).unflatten(0, (batch, -1))
        in_16_bits = self.runtime.dtype != torch.float32
        with torch.autocast(x.device.type, self.runtime.dtype) if in_16_bits else nullcontext():
            out = (
                self.module(rows, attn_mask=mask, is_causal=causal) if self.takes_mask else self.module(rows)
            )
        if out.shape != rows.shape:  # The kernels would read past its end.
            raise UserError(f"{self.own} turned {list(rows.shape)} into {list(out.shape)}")
        return Branch(group.held(out.flatten(0, 1)).to(x.dtype).contiguous(), None)
