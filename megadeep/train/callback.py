"""The hooks through which a run is watched and steered, and the saving of their state."""

import copy
import inspect
import json
import pkgutil
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megadeep.errors import UserError
from megadeep.runtime.console import Console

if TYPE_CHECKING:
    from megadeep.checkpoint.manifest import Manifest
    from megadeep.train.trainer import Trainer

Metrics = dict[str, Any]
States = dict[str, dict[str, Any]]

_SPIKE_STATE = "megadeep.SpikeRecovery"  # The manifest has a field of its own for it.


class Callback:
    """Override the hooks that you need. Each runs on every rank, at the same point of the same step."""

    def on_start(self, trainer: "Trainer") -> None:
        """Once the weights and this callback's state are loaded: before the first step, and each phase's."""

    def before_step(self, trainer: "Trainer") -> None:
        """`trainer.step` is still that of the step before."""

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        """`metrics` is about to become the step's line of metrics.jsonl, with any number added to it."""

    def on_eval(self, trainer: "Trainer", metrics: Metrics) -> None:
        """After a validation, before that step's `on_step`. `metrics` holds the validation losses."""

    def before_save(self, trainer: "Trainer") -> None:
        """Just before `state_dict` is read for a checkpoint."""

    def on_save(self, trainer: "Trainer", checkpoint: Path) -> None:
        """Once a checkpoint is whole on disk. After a save in the background, that is some steps later."""

    def on_rollback(self, trainer: "Trainer") -> None:
        """The run has gone back to `trainer.step`, and this callback's state with it."""

    def on_end(self, trainer: "Trainer") -> None:
        """After the last save of a run that is done or stopped, but not after a failure."""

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


class CallbackList:
    """A run's callbacks, ours and the user's, in the order in which they are called."""

    def __init__(
        self, callbacks: Sequence[Callback], users: Sequence[Callback], first_states: States, console: Console
    ) -> None:
        """`first_states` keeps, from one `fit` to the next, the state that each callback came with."""
        self.users, self.console = users, console
        self.named: dict[str, Callback] = {}  # by class, and numbered from a class's second instance on
        for callback in callbacks:
            name = f"{'' if self._is_users(callback) else 'megadeep.'}{type(callback).__name__}"
            names = (name if number == 1 else f"{name} {number}" for number in count(1))
            self.named[next(free for free in names if free not in self.named)] = callback
        self._stateful = {
            name: each
            for name, each in self.named.items()
            if type(each).state_dict is not Callback.state_dict
        }
        for name, callback in self._stateful.items():
            first_states.setdefault(name, state_of(callback))
        self._first_states = first_states
        self._carried: States = {}

    def notify(self, hook: Callable[[Callback], None], reverse: bool = False) -> None:
        """Calls a hook of each. What the user's own print reaches the screen."""
        for callback in list(self.named.values())[:: -1 if reverse else 1]:
            with self.console.on_screen() if self._is_users(callback) else nullcontext():
                hook(callback)

    def kept_checkpoints(self) -> set[int]:
        return {step for callback in self.named.values() for step in callback.kept_checkpoints()}

    def manifest_fields(self) -> dict[str, Any]:
        """The callbacks' state, for a checkpoint. One that cannot be saved must not cost the weights."""
        states = dict(self._carried)
        for name, callback in self._stateful.items():
            try:
                states[name] = state_of(callback)
            except UserError as error:
                self.console.warn(f"{error}; this checkpoint is saved without that state")
        return {"monitor": states.pop(_SPIKE_STATE), "callbacks": states}

    def load(self, saved: "Manifest | None") -> None:
        """A callback of which the checkpoint knows nothing goes back to the state that it came with."""
        self.load_fields(None if saved is None else {"monitor": saved.monitor, "callbacks": saved.callbacks})

    def load_fields(self, fields: dict[str, Any] | None) -> None:
        """Takes what `manifest_fields` gave."""
        states = {} if fields is None else fields["callbacks"] | {_SPIKE_STATE: fields["monitor"]}
        for name, callback in self._stateful.items():
            callback.load_state_dict(copy.deepcopy(states.get(name, self._first_states[name])))
        self._carried = {name: state for name, state in states.items() if name not in self.named}
        for name in self._carried:
            self.console.warn(f"the run had a callback {name}, and this start has none; its state is kept")

    def _is_users(self, callback: Callback) -> bool:
        return any(callback is own for own in self.users)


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
