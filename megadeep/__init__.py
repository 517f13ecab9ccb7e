"""Pretrain very deep DeepNorm Transformers with tensor, pipeline and data parallelism."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megadeep.rules import deepnorm_constants
from megadeep.version import __version__

if TYPE_CHECKING:
    from megadeep import nn, ops
    from megadeep.checkpoint.run_config import load_config
    from megadeep.errors import RunError, UserError
    from megadeep.export.module import load, save
    from megadeep.model.loss import Loss
    from megadeep.model.own.losses import add_loss
    from megadeep.model.rule import Rule
    from megadeep.optim.interface import Optimizer
    from megadeep.train.callback import Callback
    from megadeep.train.trainer import Trainer
    from megadeep.train.view import TrainerView

__all__ = [
    "Callback",
    "Loss",
    "Optimizer",
    "Rule",
    "RunError",
    "Trainer",
    "TrainerView",
    "UserError",
    "__version__",
    "add_loss",
    "deepnorm_constants",
    "load",
    "load_config",
    "nn",
    "ops",
    "save",
]

_HOMES = {
    "Callback": "train.callback",
    "Loss": "model.loss",
    "Optimizer": "optim.interface",
    "Rule": "model.rule",
    "RunError": "errors",
    "Trainer": "train.trainer",
    "TrainerView": "train.view",
    "UserError": "errors",
    "add_loss": "model.own.losses",
    "load": "export.module",
    "load_config": "checkpoint.run_config",
    "save": "export.module",
}


def __getattr__(name: str) -> Any:
    """The parts load on first use, so that commands start quickly."""
    if name in _HOMES:
        return getattr(import_module(f"megadeep.{_HOMES[name]}"), name)
    if name in ("nn", "ops"):
        return import_module(f"megadeep.{name}")
    raise AttributeError(f"module 'megadeep' has no attribute {name!r}")
