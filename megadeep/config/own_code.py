"""Importing the classes and functions that settings name as `package.module:Name`."""

import inspect
import linecache
import pkgutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from megadeep.errors import ReportedError, UserError

T = TypeVar("T")
_NOT_THE_USERS = ("megadeep", "torch", "contextlib")


def import_named(setting: str) -> Any:
    """The object that a setting such as `optimizer.schedule=mine:steps_down` names."""
    try:
        return pkgutil.resolve_name(setting.partition("=")[2])
    except (ImportError, AttributeError) as error:
        advice = "; is it on PYTHONPATH?" if isinstance(error, ModuleNotFoundError) else ""
        raise UserError(f"{setting} cannot be imported: {error}{advice}") from None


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


@contextmanager
def reporting(failure: str, options: str = "model.options") -> Iterator[None]:
    """Turns an exception in a user's code into one message, which begins with `failure` and names the line.

    `options` is the setting from which that code reads its own arguments.
    """
    try:
        yield
    except ReportedError:
        raise
    except Exception as error:
        message = f"{failure}: {type(error).__name__}: {error}"
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_USERS:
                file = frame.f_code.co_filename
                message += f" ({file}, line {line})"
                if isinstance(error, KeyError) and "options" in linecache.getline(file, line):
                    message += f"; set {options}.{error.args[0]}"
                break
        raise UserError(message) from error
