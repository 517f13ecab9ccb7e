"""What a callback is given: the run as it stands, and the things that it may ask for."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch import Tensor, nn

from megadeep.checkpoint.manifest import Progress
from megadeep.config.whole import Config
from megadeep.data import Batch
from megadeep.data.batch import Tokens
from megadeep.engine.results import StepResult
from megadeep.errors import RunError
from megadeep.runtime.session import Session
from megadeep.runtime.stopping import StopRequest
from megadeep.train import scoring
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
    """The `trainer` that each hook of a `Callback` is given: the run as it stands, and ways to steer it.

    Every rank has one. megadeep's own callbacks see the run through nothing else.
    """

    def __init__(self, config: Config) -> None:
        self._given, self._running = config, False
        self._latest: State | None = None

    @property
    def config(self) -> Config:
        """The settings of the present phase, such as `config.train.global_batch`. They are read-only."""
        return self._state.phase.config if self._running else self._given

    @property
    def rank(self) -> int:
        """The number of this process among all ranks of the job, from 0."""
        return self._state.session.world.rank

    @property
    def step(self) -> int:
        """The number of steps that are done, including those before a resume."""
        return self._state.progress.step

    @property
    def last_step(self) -> int:
        """The step at which the whole run ends, after all of its phases."""
        return self._state.phase.plan.phases[-1].stop

    @property
    def progress(self) -> Progress:
        """The run's counts so far: `step`, `samples`, `tokens_read`, and the `tokens` that had a label."""
        return self._state.progress

    @property
    def result(self) -> StepResult:
        """The latest step's `loss`, `grad_norm`, `tokens` and `flops`, which are the same on all ranks.

        `layers` holds each layer's gradient, update and activation statistics, on the steps that
        `monitor.layers_every` selects; a mixture's layer also has the list `expert_tokens`. `fault` is None
        unless the step changed no weight because a value was not finite. Before the first `on_step`,
        there is no result to read.
        """
        if self._state.result is None:
            raise RuntimeError("trainer.result is there from on_step on")
        return self._state.result

    @property
    def loaded(self) -> Loaded:
        """Where the weights were last loaded from: at the start, at a new phase or at a rollback.

        `kind` is "new", "resume", "init_from" or "branch_from". `moves_the_loss` is true if the data or a
        setting changed there, so that earlier losses cannot be compared with later ones.
        """
        phase = self._state.phase
        saved = phase.plan.source.continued
        is_reordered = saved is not None and "order" in saved.data and saved.data != phase.data.identity
        moves = is_reordered or phase.data.changed or any(map(moves_the_loss, phase.changes))
        return Loaded(phase.plan.source.kind, moves)

    @property
    def model(self) -> nn.Module:
        """This rank's share of the model, whose parameters you can read and whose layers you can hook.

        It may be a part of the layers or of each matrix, so use `score` to run the model. A new phase builds
        a new one. Its gradients are already cleared in `on_step`. Under `parallel.zero=3`, each matrix of a
        layer is the flat part of it that this rank owns, except during that layer's passes.
        """
        self._state.phase.engine.overlap.expose_parameters()
        return self._state.phase.engine.stage

    def checkpoint(self, step: int) -> Path:
        """Returns the folder of a step's checkpoint. It exists only if that was saved and not pruned."""
        return self._state.folder.checkpoint(step)

    def samples(self, numbers: Sequence[int]) -> Batch:
        """Returns training samples by their numbers, as the numpy arrays `inputs` and `targets`.

        A step trains on `train.global_batch` samples, from the `first_sample` that it logs. A target is
        negative where a token has no label. An encoder-decoder's samples also have a `source`.
        """
        return self._state.phase.data.train.batch(numbers)

    def evaluate(self, numbers: Sequence[int]) -> float:
        """Returns the mean cross-entropy on the training samples with these numbers, without dropout.

        All ranks must call it with the same numbers. It changes no state of the run.
        """
        phase = self._state.phase
        with self._state.failure.reading() as failed:
            return phase.engine.evaluate(*phase.batches.numbered(numbers, failed))

    def score(self, sequences: Iterable[Sequence[int] | Tokens | Tensor]) -> list[Tensor]:
        """Returns the log-probability of each token, given those before it, under the present weights.

        `score([[5, 9, 2], [7, 1]])` gives two fp32 tensors on the CPU, of 2 values and of 1, because a
        sequence's first token has none. A sequence is a list, array or tensor of at most `data.seq_len` + 1
        token ids, and no start token is added to it. The model must be a decoder.

        All ranks must call it with the same sequences, and all get the same result. It applies no dropout,
        and changes no state of the run. A mistake in the sequences raises `UserError` on all ranks.
        """
        if not self._running:
            raise RuntimeError("trainer.score works only while the run trains; use it in a callback's hooks")
        return scoring.score(self._state.phase, self._state.session, sequences)

    def say(self, text: str) -> None:
        """Adds a line to this rank's log file. Rank 0 also shows it on the console."""
        self._state.session.console.say(text)

    def warn(self, text: str) -> None:
        """Adds a warning to this rank's log file. Rank 0 also shows it on the console."""
        self._state.session.console.warn(text)

    def event(self, name: str, step: int | None = None, **details: Any) -> None:
        """Adds an event to events.jsonl, with JSON values as its `details`. Only rank 0's call does so.

        The event is recorded for `step`, or by default for the present step.
        """
        if self.rank == 0:
            self._state.folder.backlog.wait()  # The steps that led to it come first.
            self._state.folder.event(name, self.step if step is None else step, **details)

    def stop(self, reason: str = "a callback") -> None:
        """Makes the run save a checkpoint and stop after this step. A call on one rank is enough.

        `reason` is logged, and `fit` returns it as `stop_reason`.
        """
        self._state.stop.ask(reason)

    def save(self) -> None:
        """Makes the run save a checkpoint after this step. A call on one rank is enough."""
        self._state.save_asked = True

    def roll_back(self, to_step: int | None, skip: range = range(0)) -> None:
        """Makes the run return to its newest complete checkpoint that is no later than `to_step`.

        With None, it returns to the initial weights. That happens after this step's hooks, and a call on one
        rank is enough. Training then leaves out the samples whose numbers are in `skip`.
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
    """Points the view at this state. None releases the model, before the loop builds the next one."""
    view._latest, view._running = state, state is not None


def hide(view: TrainerView) -> None:
    """Ends the view's job: `config` is the given one again, and the model stays for inspection."""
    view._running = False
