"""When a run saves, and which of its checkpoints stay."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from megadeep.train.callback import Callback, Metrics

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer


class Checkpointer(Callback):
    """Asks for the saves of the `checkpoint` section, and tidies `checkpoints/` after each load."""

    def __init__(self) -> None:
        self.milestones: set[int] = set()  # They stay, whatever a later start's `keep_every`.

    def on_start(self, trainer: "Trainer") -> None:
        self._last_save, self._first_step = trainer.seconds, trainer.step + 1
        if trainer.restored.kind != "resume":
            self.milestones = set()
        trainer.world.on_leader(lambda: self._tidy(trainer))

    def on_rollback(self, trainer: "Trainer") -> None:
        trainer.world.on_leader(lambda: self._tidy(trainer))

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        config = trainer.config.checkpoint
        periods = [every for every in (config.every, config.keep_every) if every]
        late = (
            config.every_minutes is not None
            and trainer.seconds - self._last_save >= 60 * config.every_minutes
        )
        if late or any(trainer.step % every == 0 for every in periods):
            trainer.save()
        saves_on_the_way = config.every_minutes or any(every < trainer.steps for every in periods)
        if trainer.step == self._first_step and saves_on_the_way:
            trainer.saving.saver.prepare()

    def before_save(self, trainer: "Trainer") -> None:
        self._last_save, every = trainer.seconds, trainer.config.checkpoint.keep_every
        if every and trainer.step % every == 0:
            self.milestones.add(trainer.step)

    def kept_checkpoints(self) -> Collection[int]:
        return self.milestones

    def state_dict(self) -> dict[str, Any]:
        return {"milestones": sorted(self.milestones)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.milestones = set(state["milestones"])

    def _tidy(self, trainer: "Trainer") -> None:
        """Removals come before any write, so that a lower `keep` gets a run going on a full disk."""
        store, config, saved = trainer.store, trainer.config.checkpoint, trainer.restored.saved
        store.remove_leftovers()
        damaged = [store.set_aside(path) for path in trainer.restored.damaged]
        for step in store.steps():
            if step > trainer.step or trainer.restored.kind == "seed":  # A rollback has passed it over.
                store.remove(step)
                trainer.console.say(f"removed {store.path(step)}, which was saved after the spike")
        periods = config.keep_every, saved and saved.config.get("checkpoint", {}).get("keep_every")
        self.milestones |= {
            step for step in store.steps() for every in periods if every and step % every == 0
        }
        if trainer.step < trainer.steps and not trainer.stop_reason:
            store.prune(config.keep, trainer.hooks.kept_checkpoints())
        for path in damaged:
            trainer.console.warn(f"the damaged checkpoint is kept as {path}")
            trainer.folder.event("damaged", trainer.step, checkpoint=str(path))
