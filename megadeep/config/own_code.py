"""Importing the classes and functions that settings name as `package.module:Name`."""

import inspect
import pkgutil
from typing import Any, TypeVar

from megadeep.errors import UserError

T = TypeVar("T")


def import_named(setting: str) -> Any:
    """The object that a setting such as `optimizer.schedule=mine:steps_down` names."""
    try:
        return pkgutil.resolve_name(setting.partition("=")[2])
    except (ImportError, AttributeError) as error:
        raise UserError(f"{setting} cannot be imported: {error}; is it on PYTHONPATH?") from None


def import_class(setting: str, base: type[T], takes: str, arguments: int) -> type[T]:
    """The same for a subclass of `base`, whose constructor `takes` so many `arguments`."""
    kind = import_named(setting)
    if not (isinstance(kind, type) and issubclass(kind, base)):
        home = "megadeep" if base.__module__.startswith("megadeep") else "torch.nn"
        raise UserError(f"{setting} is not a subclass of {home}.{base.__name__}")
    try:
        inspect.signature(kind).bind(*[None] * arguments)
    except TypeError as error:
        raise UserError(f"{setting} must take {takes}: {error}") from None
    return kind
