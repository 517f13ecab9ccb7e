"""Pretrain very deep DeepNorm Transformers with tensor, pipeline and data parallelism."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from megadeep.rules import deepnorm_constants
from megadeep.version import __version__

if TYPE_CHECKING:
    from megadeep import nn, ops
    from megadeep.export.module import load

__all__ = ["__version__", "deepnorm_constants", "load", "nn", "ops"]


def __getattr__(name: str) -> Any:
    """The parts that need torch load on first use, so that commands start quickly."""
    if name == "load":
        return import_module("megadeep.export.module").load
    if name in ("nn", "ops"):
        return import_module(f"megadeep.{name}")
    raise AttributeError(f"module 'megadeep' has no attribute {name!r}")
