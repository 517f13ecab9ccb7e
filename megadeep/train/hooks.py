"""A job's callbacks: calling them, and saving and loading their state."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any, cast

from megadeep.config.programme import PhasePlan
from megadeep.errors import UserError, blaming
from megadeep.model.stage import Stage
from megadeep.runtime.agreement import check_same
from megadeep.runtime.session import Session
from megadeep.train.callback import Callback, Metrics, States, as_json, import_callback, state_of
from megadeep.train.callbacks import built_in
from megadeep.train.held_failure import CutShort, HeldFailure
from megadeep.train.view import TrainerView


class Hooks:
    """Calls the user's callbacks, whose exceptions are held, and megadeep's own. Making one is collective.

    `first_states` keeps, from one `fit` to the next, the state that each callback came with.
    """

    def __init__(
        self,
        view: TrainerView,
        given: Sequence[Callback],
        phases: Sequence[PhasePlan],
        first_states: States,
        session: Session,
        failure: HeldFailure,
    ) -> None:
        self._view, self._given, self._first_states = view, given, first_states
        self._session, self._failure = session, failure
        self._ours = {f"megadeep.{type(callback).__name__}": callback for callback in built_in()}
        self._imported: dict[tuple[str, int], Callback] = {}  # by name, and how often it was named before
        self._started = list(self._ours.values())
        self._carried: States = {}  # of callbacks that this start lacks
        for phase in phases[1:]:
            with blaming(f"phases.{phase.number - 1}"):
                session.world.together(lambda: self._named(phase))  # noqa: B023
        self._users, self.has_before_step = self._of_phase(phases[0])

    @property
    def has_users(self) -> bool:
        return bool(self._users)

    def load(self, phase: PhasePlan, states: States) -> None:
        """Restores the callbacks' state. One that the checkpoint lacks goes back to its initial state."""
        self._users, self.has_before_step = self._of_phase(phase)
        named = self._users | self._ours
        for name, callback in _stateful(named).items():
            callback.load_state_dict(copy.deepcopy(states.get(name, self._first_states[name])))
        self._carried = {name: state for name, state in states.items() if name not in named}
        for name in self._carried:
            self._session.console.warn(
                f"the run had a callback {name}, and this start has none; its state is kept"
            )

    def start(self) -> None:
        """Calls `on_start` of the user's callbacks that have not had it, such as those that a phase adds."""
        new = [each for each in self._users.values() if not any(each is old for old in self._started)]
        self._started += new
        self._call(new, "on_start")

    def notify(self, hook: str, *arguments: Any) -> None:
        """Calls a hook of all callbacks. Afterwards all ranks know if one of the user's has failed."""
        self.notify_users(hook, *arguments)
        if self._users:
            self._failure.agree()
        self.notify_ours(hook, *arguments)

    def notify_users(self, hook: str, *arguments: Any) -> None:
        self._call(self._users.values(), hook, *arguments)

    def notify_ours(self, hook: str, *arguments: Any) -> None:
        for callback in self._ours.values():
            with suppress(CutShort):
                getattr(callback, hook)(self._view, *arguments)

    def loggable(self, metrics: Metrics) -> Metrics:
        """Returns the metrics without values that JSON cannot hold, which count as a callback's failure."""
        if not self._users:
            return metrics
        kept: Metrics = {}
        for key, value in metrics.items():
            with self._failure.holding():
                kept |= as_json({key: value}, "a step's metrics")
        return kept

    def for_a_save(self) -> tuple[States, set[int] | None]:
        """Returns the callbacks' state, and the steps that they keep from pruning.

        The steps are None if a callback fails to give them. All ranks must call it.
        """
        states, kept, answers = dict(self._carried), set[int](), 0
        stateful = _stateful(named := self._users | self._ours)
        for name, callback in named.items():
            with self._failure.holding():
                kept |= set(callback.kept_checkpoints())
                answers += 1
            with self._failure.holding():
                try:
                    states |= {name: state_of(callback)} if name in stateful else {}
                except UserError as error:
                    self._session.console.warn(f"{error}; this checkpoint is saved without that state")
        if self._users:
            self._failure.agree()
        return states, kept if answers == len(named) else None

    def close(self) -> None:
        """Calls `on_exit` of each callback that has started, even if another one fails."""
        with ExitStack() as closing:
            for callback in self._started:
                closing.callback(callback.on_exit, self._view)

    def _call(self, users: Iterable[Callback], hook: str, *arguments: Any) -> None:
        """Calls a hook, and shows what it prints. Changing a parameter's `requires_grad` is a failure."""
        for callback in users:
            with self._failure.holding(), self._session.console.on_screen():
                method = getattr(callback, hook)
                method(self._view, *arguments)
                if hook != "on_end" and getattr(method, "__func__", None) is not getattr(Callback, hook):
                    cast(Stage, self._view.model).refuse_changed_requires_grad(
                        f"{type(callback).__name__}.{hook}"
                    )

    def _of_phase(self, phase: PhasePlan) -> tuple[dict[str, Callback], bool]:
        """The user's callbacks, and whether one of them has a `before_step`."""
        world = self._session.world
        users = world.together(lambda: self._named(phase))
        check_same({"the callbacks": list(users)}, world, self._session.hosts)
        hooks = (getattr(each.before_step, "__func__", None) for each in users.values())
        return users, bool(world.max([any(hook is not Callback.before_step for hook in hooks)])[0])

    def _named(self, phase: PhasePlan) -> dict[str, Callback]:
        """Returns the user's callbacks by class name. A class's further instances get a number too."""
        listed = phase.config.train.callbacks
        keys = [(name, listed[:place].count(name)) for place, name in enumerate(listed)]
        self._imported |= {key: import_callback(key[0]) for key in keys if key not in self._imported}
        users: dict[str, Callback] = {}
        for callback in (*map(self._imported.__getitem__, keys), *self._given):
            name = type(callback).__name__
            names = (name if number == 1 else f"{name} {number}" for number in count(1))
            users[next(free for free in names if free not in users)] = callback
        for name, callback in _stateful(users | self._ours).items():
            if name not in self._first_states:
                self._first_states[name] = state_of(callback)
        return users


def _stateful(named: dict[str, Callback]) -> dict[str, Callback]:
    return {name: each for name, each in named.items() if type(each).state_dict is not Callback.state_dict}
