"""A trainer's saves: the callbacks' part in each, and the rescue of a run whose folder is gone."""

import time
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from megadeep.checkpoint.files import named_failure
from megadeep.checkpoint.saver import Saved, Saver
from megadeep.checkpoint.store import Store
from megadeep.errors import RunError
from megadeep.train.run_folder import RunFolder

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer


class Saving:
    """Saves a trainer's state with that of its callbacks. Its methods are collective."""

    def __init__(self, trainer: "Trainer") -> None:
        self.trainer = trainer
        shards, tokenizer = trainer.engine.optimizer_shards, trainer.data.tokenizer.definition
        self.saver = Saver(
            trainer.store,
            trainer.config.checkpoint,
            shards,
            trainer.record,
            tokenizer,
            trainer.world,
            self._log,
        )
        self._in_flight: Path | None = None

    def save(self, stream: bool = False) -> None:
        """Saves the present step, unless it is on disk. With `stream`, it returns only once it is."""
        trainer = self.trainer
        self.rescue_if_gone()
        self.wait()
        if trainer.saved_step == trainer.step:
            return
        trainer.hooks.notify(lambda callback: callback.before_save(trainer))
        self._write(stream)
        trainer.saved_step, self._in_flight = trainer.step, trainer.store.path(trainer.step)
        if stream:
            self.wait()

    def wait(self) -> None:
        """Until no save is in flight. It raises a save's failure."""
        self.saver.wait()
        checkpoint, self._in_flight = self._in_flight, None
        if checkpoint is not None:
            self.trainer.hooks.notify(lambda callback: callback.on_save(self.trainer, checkpoint))

    def rescue_if_gone(self) -> None:
        world, folder = self.trainer.world, self.trainer.folder
        if world.leads:
            folder.backlog.add(folder.look)
            folder.backlog.wait()
        if world.max([folder.gone])[0]:
            self._rescue()

    def _rescue(self) -> NoReturn:
        """Ends the run. Its memory may be all that is left of it, so that goes to a new folder first."""
        world, lost = self.trainer.world, self.trainer.folder.path
        with suppress(RunError):
            self.saver.wait()

        def make_folder() -> Path:
            path = lost.with_name(f"{lost.name}.rescued-{time.strftime('%Y%m%d-%H%M%S')}")
            with named_failure(f"save, now that run.dir={lost} is gone, to", path):
                path.mkdir(parents=True)
            with closing(RunFolder(path)) as rescued:
                rescued.write_config(self.trainer.programme)
                rescued.event("rescue", self.trainer.step, run=str(lost))
            return path

        self.saver.store = Store(folder := world.on_leader(make_folder))
        self._write(stream=True)
        error = RunError(
            f"run.dir={lost} was moved, deleted or emptied during the run. Step {self.trainer.step} "
            f"is saved in {folder}; its config.yaml goes on"
        )
        error.known_to_all_ranks = True
        raise error

    def close(self) -> None:
        self.saver.close()

    def _write(self, stream: bool) -> None:
        trainer = self.trainer
        states = trainer.hooks.manifest_fields()
        self.saver.run = trainer.record
        trainer.engine.overlap.await_weights()
        self.saver.save(trainer.progress, states, stream, trainer.hooks.kept_checkpoints())

    def _log(self, saved: Saved) -> None:
        """Records a whole checkpoint, from the saver's thread: the event need not wait for a step's end."""
        details = {"mode": saved.mode, "pause_seconds": saved.pause_seconds, "seconds": saved.seconds}
        self.trainer.folder.event("save", saved.step, checkpoint=str(saved.path), **details)
        how = f"; training paused {saved.pause_seconds:.2f} s" if saved.mode == "background" else ", streamed"
        self.trainer.console.say(f"saved {saved.path} in {saved.seconds:.1f} s{how}")
