"""What an optimizer declares about itself. A checkpoint records it, so no reader has to import the class."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING

from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.own_code import import_class, reporting
from megadeep.errors import UserError

if TYPE_CHECKING:
    from megadeep.optim.interface import Optimizer

_RESERVED = ("weight", "gradient")


@dataclass(frozen=True)
class OptimizerTraits:
    state: tuple[str, ...]  # the names of the fp32 tensors that it keeps beside each master weight
    whole_matrices: bool  # It trains only the layers' matrices, and AdamW trains the rest.
    takes_eps: bool = False


BUILT_IN = {
    "adamw": OptimizerTraits(("exp_avg", "exp_avg_sq"), whole_matrices=False, takes_eps=True),
    "muon": OptimizerTraits(("momentum",), whole_matrices=True),
}


def optimizer_traits(config: OptimizerConfig) -> OptimizerTraits:
    """Returns what the optimizer in `optimizer.name` declares about itself.

    It imports a user's class. For a built-in optimizer it needs no torch.
    """
    if config.name in BUILT_IN:
        return BUILT_IN[config.name]
    optimizer, setting = own_optimizer(config), f"optimizer.name={config.name}"
    names = optimizer.state
    if not isinstance(names, tuple | list) or not all(isinstance(n, str) and n.isidentifier() for n in names):
        raise UserError(f'{setting} must give `state` as a tuple of names, such as ("m",), not {names!r}')
    if len({*names, *_RESERVED}) != len(names) + len(_RESERVED):
        raise UserError(f"{setting} has the state {names!r}; the names must differ, and not be {_RESERVED}")
    takes_eps = "eps" in inspect.signature(optimizer.update).parameters
    return OptimizerTraits(tuple(names), bool(optimizer.whole_matrices), takes_eps)


def own_optimizer(config: OptimizerConfig) -> "Optimizer":
    """A new instance of the class that `optimizer.name` names."""
    from megadeep.optim.interface import Optimizer

    setting = f"optimizer.name={config.name}"
    kind = import_class(setting, Optimizer, "the optimizer's config as its one argument", arguments=1)
    with reporting(f"{setting} could not be built", "optimizer.options"):
        return kind(config)
