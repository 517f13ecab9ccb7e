"""The hooks through which a run is watched and steered."""

import inspect
import json
import pkgutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from megadeep.errors import UserError
from megadeep.train.view import TrainerView

Metrics = dict[str, Any]
States = dict[str, dict[str, Any]]  # of callbacks, by their names


class Callback:
    """Override the hooks that you need. Each runs on every rank, at the same point of the same step."""

    def on_start(self, trainer: TrainerView) -> None:
        """Once in each start, before this callback's first step. The weights and its state are loaded."""

    def on_phase(self, trainer: TrainerView) -> None:
        """When `trainer.model` and `trainer.config` are new: after `on_start`, and in each later phase."""

    def before_step(self, trainer: TrainerView) -> None:
        """`trainer.step` is still that of the step before."""

    def on_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        """`metrics` is about to become the step's line of metrics.jsonl, with any number added to it."""

    def on_eval(self, trainer: TrainerView, metrics: Metrics) -> None:
        """After a validation, before that step's `on_step`. `metrics` holds the validation losses."""

    def before_save(self, trainer: TrainerView) -> None:
        """Just before `state_dict` is read for a checkpoint."""

    def on_save(self, trainer: TrainerView, checkpoint: Path) -> None:
        """Once a checkpoint is whole on disk. After a save in the background, that is some steps later."""

    def on_rollback(self, trainer: TrainerView) -> None:
        """The run has gone back to `trainer.step`, and this callback's state with it."""

    def on_end(self, trainer: TrainerView) -> None:
        """After the last save of a run that is done or stopped, but not after a failure."""

    def on_exit(self, trainer: TrainerView) -> None:
        """Last of all, also after a failure: the place to close files. It must not wait for other ranks."""

    def kept_checkpoints(self) -> Collection[int]:
        """The steps whose checkpoints pruning must leave."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """JSON values to keep in each checkpoint. Rank 0's are saved."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Gets on every rank what `state_dict` gave, at a resume and at a rollback."""


def import_callback(name: str) -> Callback:
    """An instance of a class that `train.callbacks` names."""
    try:
        kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"train.callbacks: cannot import {name}: {error}; is it on PYTHONPATH?") from None
    if not (isinstance(kind, type) and issubclass(kind, Callback)):
        raise UserError(f"train.callbacks: {name} is not a subclass of megadeep.Callback")
    try:
        inspect.signature(kind).bind()
    except TypeError as error:
        raise UserError(f"train.callbacks: {name} must take no arguments: {error}") from None
    return kind()


def state_of(callback: Callback) -> dict[str, Any]:
    """A copy of its state, as a checkpoint would give it back."""
    state, source = callback.state_dict(), f"{type(callback).__name__}.state_dict()"
    if not isinstance(state, dict):
        raise UserError(f"{source} must give a dict, not a {type(state).__name__}")
    return as_json(state, source)


def as_json(values: dict[str, Any], source: str) -> dict[str, Any]:
    """A copy in JSON's own types. A tensor or numpy value of one number becomes that number."""

    def number(value: Any) -> Any:
        if getattr(value, "ndim", None) != 0:
            raise TypeError(f"it holds a {type(value).__name__}")
        return value.item()

    copied: dict[str, Any] = {}
    for key, value in values.items():
        try:
            copied |= json.loads(json.dumps({key: value}, default=number))
        except (TypeError, ValueError) as error:
            raise UserError(f"{source} may hold only JSON values, but {key!r} is none: {error}") from None
    return copied
