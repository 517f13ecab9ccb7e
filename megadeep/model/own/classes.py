"""Building an instance of a class that the `model` section names."""

import inspect
from dataclasses import dataclass

import torch
from torch import nn

from megadeep import rng
from megadeep.config.model import ModelConfig
from megadeep.config.own_code import import_class, reporting
from megadeep.description.sublayer import Site
from megadeep.description.traced import OwnTensor, Trace
from megadeep.errors import UserError
from megadeep.model.rule import Rule
from megadeep.nn import apply_beta
from megadeep.rules import Constants


@dataclass(frozen=True)
class OwnClass:
    """The class that a config key names."""

    key: str  # "attention_class", "ffn_class" or "residual"
    config: ModelConfig

    def __str__(self) -> str:
        return f"model.{self.key}={getattr(self.config, self.key)}"

    def imported(self) -> type:
        if self.key == "residual":
            return import_class(str(self), Rule, "the model's config and the sublayer's index", arguments=2)
        return import_class(str(self), nn.Module, "the model's config as its one argument", arguments=1)

    def build(self, *position: int | str, index: int | None = None) -> nn.Module:
        """An instance on the host, whose constructor drew from a generator seeded by `position`."""
        kind = self.imported()
        with torch.random.fork_rng(devices=[]), reporting(f"{self} could not be built"):
            torch.default_generator.manual_seed(rng.key(*position))
            module: nn.Module = kind(self.config) if index is None else kind(self.config, index)
        if not hasattr(module, "training"):
            raise UserError(f"{self} must call super().__init__() in its constructor")
        for name, parameter in module.named_parameters():
            if nn.parameter.is_lazy(parameter):
                raise UserError(f"{self} makes {name} lazily; give it its shape in the constructor")
            if parameter.dtype != torch.float32:
                raise UserError(f"{self} has {name} in {parameter.dtype}; parameters must be float32")
        return module

    def takes_mask(self, module: nn.Module) -> bool:
        wanted = {"attn_mask", "is_causal"}
        return self.key == "attention_class" and wanted <= inspect.signature(module.forward).parameters.keys()


def give_constants(rule: Rule, constants: Constants) -> None:
    """Sets a rule's `alpha` and `beta`, unless it has attributes of its own by those names."""
    for name, value in constants._asdict().items():
        if not hasattr(rule, name):
            setattr(rule, name, value)


def own_tensors(module: nn.Module) -> tuple[OwnTensor, ...]:
    """A module's parameters, without the roles that only a trace can tell."""
    biases = {id(getattr(part, "bias", None)) for part in module.modules()}
    return tuple(
        OwnTensor.of(path, tuple(parameter.shape), id(parameter) in biases, parameter.requires_grad)
        for path, parameter in module.named_parameters()
        if parameter.numel()
    )


@torch.no_grad()
def scale_by_beta(module: nn.Module, trace: Trace, site: Site) -> str:
    """Scales a branch's initial weights as the rule says. Returns why it could not, or nothing."""
    if site.beta == 1 or site.config.init_std:
        return ""
    if any(tensor.role == "down" for tensor in trace.tensors):
        for tensor in trace.tensors:
            if tensor.kind in ("matrix", "array"):
                module.get_parameter(tensor.path).mul_(site.gain(tensor.role))
        return ""
    try:
        apply_beta(module, site.beta, site.rule, roles=getattr(module, "beta_roles", None))
    except ValueError as obstacle:
        return str(obstacle)
    return ""
