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
    """A callback watches or steers a run. Subclass it, and override the hooks that you need.

    Pass an instance to `Trainer`, or name the class in `train.callbacks`. Each hook runs on every rank, at
    the same point of the same step. If one raises an exception, the run saves a checkpoint and then fails.
    """

    def on_start(self, trainer: TrainerView) -> None:
        """Runs once each time that the run starts or resumes, when the weights and the state are loaded.

        A callback that a later phase adds gets it at the start of that phase.
        """

    def on_phase(self, trainer: TrainerView) -> None:
        """Runs after `on_start`, and again at the start of each later phase.

        `trainer.model` and `trainer.config` are new then, so this is the place to hook the model's layers.
        """

    def before_step(self, trainer: TrainerView) -> None:
        """Runs before each step, while `trainer.step` is still the number of the step before."""

    def on_step(self, trainer: TrainerView, metrics: Metrics) -> None:
        """Runs after each step. `metrics` becomes its line of metrics.jsonl, with what you add to it."""

    def on_eval(self, trainer: TrainerView, metrics: Metrics) -> None:
        """Runs after each validation, before that step's `on_step`. What you add to `metrics` is logged.

        `metrics` holds `valid_loss` and each `valid_loss/NAME` if the run has validation data,
        `benchmark/NAME` for each of `train.benchmarks`, and each `wrong/hops-K` on `builtin:hops`.
        """

    def before_save(self, trainer: TrainerView) -> None:
        """Runs before a checkpoint is saved, just before `state_dict` is read for it."""

    def on_save(self, trainer: TrainerView, checkpoint: Path) -> None:
        """Runs once the folder `checkpoint` is complete, which may be some steps after its save began."""

    def on_rollback(self, trainer: TrainerView) -> None:
        """Runs after a rollback. The run and this callback's state have gone back to `trainer.step`."""

    def on_end(self, trainer: TrainerView) -> None:
        """Runs after the last save of a run that is done or stopped, but not after a failure."""

    def on_exit(self, trainer: TrainerView) -> None:
        """Runs last of all, even after a failure, so it is the place to close files.

        It must not wait for other ranks, and so must not call `trainer.score` or `trainer.evaluate`.
        """

    def kept_checkpoints(self) -> Collection[int]:
        """Returns the steps whose checkpoints must stay when older checkpoints are deleted."""
        return ()

    def state_dict(self) -> dict[str, Any]:
        """Returns the callback's state as JSON values. Each checkpoint stores those of rank 0."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores what `state_dict` returned. It runs on every rank, at a resume and at a rollback."""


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
