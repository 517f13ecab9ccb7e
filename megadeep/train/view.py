"""What a callback is given: the run as it stands, and the things that it may ask for."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch import nn

from megadeep.checkpoint.manifest import Progress
from megadeep.config.whole import Config
from megadeep.data import Batch
from megadeep.engine.results import StepResult
from megadeep.errors import RunError
from megadeep.runtime.session import Session
from megadeep.runtime.stopping import StopRequest
from megadeep.train.batches import Ranges
from megadeep.train.changes import moves_the_loss
from megadeep.train.held_failure import HeldFailure
from megadeep.train.phase import Phase
from megadeep.train.resume import Kind
from megadeep.train.run_folder import RunFolder


class Rollback(NamedTuple):
    to_step: int | None
    skip: range


class Loaded(NamedTuple):
    """Where the weights came from: at the start, in a new phase, or in a rollback."""

    kind: Kind
    moves_the_loss: bool  # The data or a setting has changed there, so earlier losses are no guide.


@dataclass
class State:
    """A run on one rank, from one load of its weights to the next."""

    session: Session
    folder: RunFolder
    stop: StopRequest
    failure: HeldFailure
    phase: Phase
    progress: Progress
    skipped: Ranges
    result: StepResult | None = None  # of the latest step
    save_asked: bool = False
    rollback: Rollback | None = None


class TrainerView:
    """The `trainer` of each hook. megadeep's own callbacks use nothing but this."""

    def __init__(self, config: Config) -> None:
        self._given, self._running = config, False
        self._latest: State | None = None

    @property
    def config(self) -> Config:
        """The present phase's settings."""
        return self._state.phase.config if self._running else self._given

    @property
    def rank(self) -> int:
        return self._state.session.world.rank

    @property
    def step(self) -> int:
        """The steps done."""
        return self._state.progress.step

    @property
    def last_step(self) -> int:
        """The step at which the whole run ends."""
        return self._state.phase.plan.phases[-1].stop

    @property
    def progress(self) -> Progress:
        """The steps, samples and tokens so far."""
        return self._state.progress

    @property
    def result(self) -> StepResult:
        """The latest step's loss, gradient norm and layer signals, and its fault if it changed no weight."""
        if self._state.result is None:
            raise RuntimeError("trainer.result is there from on_step on")
        return self._state.result

    @property
    def loaded(self) -> Loaded:
        phase = self._state.phase
        saved = phase.plan.source.continued
        is_reordered = saved is not None and "order" in saved.data and saved.data != phase.data.identity
        moves = is_reordered or phase.data.changed or any(map(moves_the_loss, phase.changes))
        return Loaded(phase.plan.source.kind, moves)

    @property
    def model(self) -> nn.Module:
        """This rank's share of the model."""
        self._state.phase.engine.overlap.await_weights()
        return self._state.phase.engine.stage

    def checkpoint(self, step: int) -> Path:
        """Where that step's checkpoint lies, if it has been saved and not pruned."""
        return self._state.folder.checkpoint(step)

    def samples(self, numbers: Sequence[int]) -> Batch:
        """Training samples by their numbers, which a step logs from `first_sample` on."""
        return self._state.phase.data.train.batch(numbers)

    def evaluate(self, numbers: Sequence[int]) -> float:
        """The model's mean loss on those training samples, without dropout. All ranks must call it."""
        phase = self._state.phase
        with self._state.failure.reading() as failed:
            return phase.engine.evaluate(*phase.batches.numbered(numbers, failed))

    def say(self, text: str) -> None:
        """Adds a line to this rank's log. Rank 0 shows it too."""
        self._state.session.console.say(text)

    def warn(self, text: str) -> None:
        self._state.session.console.warn(text)

    def event(self, name: str, step: int | None = None, **details: Any) -> None:
        """On rank 0, adds a line to events.jsonl, by default for the present step."""
        if self.rank == 0:
            self._state.folder.backlog.wait()  # The steps that led to it come first.
            self._state.folder.event(name, self.step if step is None else step, **details)

    def stop(self, reason: str = "a callback") -> None:
        """Has all ranks save and stop after this step. Any one rank may call it."""
        self._state.stop.ask(reason)

    def save(self) -> None:
        """Has all ranks save after this step. Any one rank may call it."""
        self._state.save_asked = True

    def roll_back(self, to_step: int | None, skip: range = range(0)) -> None:
        """Has all ranks return to the newest whole checkpoint up to a step or, with None, to the seed.

        That happens after this step's hooks. Training then passes over the samples in `skip`.
        """
        self._state.rollback = Rollback(to_step, skip)

    def fail(self, message: str) -> NoReturn:
        """Ends the run with a `RunError`, and does not save the present step. All ranks must call it."""
        error = RunError(message)
        error.known_to_all_ranks = True
        raise error

    @property
    def _state(self) -> State:
        if self._latest is None:
            raise RuntimeError("the trainer has no model at this moment; use it in a callback's hooks")
        return self._latest


def show(view: TrainerView, state: State | None) -> None:
    """For the loop: makes the view one of this state. None lets go of the model, before the next is built."""
    view._latest, view._running = state, state is not None


def hide(view: TrainerView) -> None:
    """For the end of a job: `config` is the one that was given again. The model stays, to be looked at."""
    view._running = False
