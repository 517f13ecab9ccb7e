"""The hooks through which a run is watched and steered, and the saving of their state."""

import copy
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
        """Once the weights and this callback's state are loaded, before the first step."""

    def before_step(self, trainer: "Trainer") -> None:
        """`trainer.step` is still that of the step before."""

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        """`metrics` is about to become the step's line of metrics.jsonl, with any number added to it."""

    def on_eval(self, trainer: "Trainer", metrics: Metrics) -> None:
        """After a validation, before that step's `on_step`. `metrics` holds `valid_loss`."""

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
    return kind()


class CallbackList:
    """A run's callbacks, ours and the user's, in the order in which they are called."""

    def __init__(self, callbacks: Sequence[Callback], users: Sequence[Callback], console: Console) -> None:
        self.users, self.console = users, console
        self.named: dict[str, Callback] = {}  # by class, and numbered from a class's second instance on
        for callback in callbacks:
            name = f"{'' if self._is_users(callback) else 'megadeep.'}{type(callback).__name__}"
            names = (name if number == 1 else f"{name} {number}" for number in count(1))
            self.named[next(free for free in names if free not in self.named)] = callback
        self._first_states = self._states()
        self._carried: States = {}

    def notify(self, hook: Callable[[Callback], None], reverse: bool = False) -> None:
        """Calls a hook of each. What the user's own print reaches the screen."""
        for callback in list(self.named.values())[:: -1 if reverse else 1]:
            with self.console.on_screen() if self._is_users(callback) else nullcontext():
                hook(callback)

    def kept_checkpoints(self) -> set[int]:
        return {step for callback in self.named.values() for step in callback.kept_checkpoints()}

    def manifest_fields(self) -> dict[str, Any]:
        states = self._carried | self._states()
        return {"monitor": states.pop(_SPIKE_STATE), "callbacks": states}

    def load(self, saved: "Manifest | None") -> None:
        """A callback of which the checkpoint knows nothing goes back to the state that it came with."""
        states = {} if saved is None else saved.callbacks | {_SPIKE_STATE: saved.monitor}
        for name, callback in self.named.items():
            if state := states.get(name) or self._first_states.get(name):
                callback.load_state_dict(copy.deepcopy(state))
        self._carried = {name: state for name, state in states.items() if name not in self.named}
        for name in self._carried:
            self.console.warn(f"the run had a callback {name}, and this start has none; its state is kept")

    def _states(self) -> States:
        return {name: state for name, callback in self.named.items() if (state := state_of(callback))}

    def _is_users(self, callback: Callback) -> bool:
        return any(callback is own for own in self.users)


def state_of(callback: Callback) -> dict[str, Any]:
    """A copy of its state, as a checkpoint would give it back."""
    state = callback.state_dict()
    try:
        return dict(json.loads(json.dumps(state)))
    except (TypeError, ValueError) as error:
        raise UserError(
            f"{type(callback).__name__}.state_dict() must give a dict of JSON values, since checkpoints "
            f"hold no pickles: {error}"
        ) from None
