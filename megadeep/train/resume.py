"""Where a start gets its state: the run's own newest whole checkpoint, another run's, or the seed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import TypeAdapter

from megadeep.checkpoint.manifest import KINDS, DamagedCheckpoint, Progress, RunRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store, candidates, folder_name, use_newest_whole
from megadeep.config.training import TrainConfig
from megadeep.errors import UserError
from megadeep.monitor.spikes import SpikeWatch
from megadeep.parallel.shard import OptimizerShard
from megadeep.parallel.world import World
from megadeep.runtime.console import Console
from megadeep.train.changes import Changes, changed_settings, moves_the_loss, refuse_incompatible
from megadeep.train.run_folder import RunFolder

Kind = Literal["seed", "resume", "init_from", "branch_from"]


class ResumeSource(NamedTuple):
    kind: Kind
    checkpoints: Sequence[Path] = ()  # to try in this order


@dataclass(frozen=True)
class Restored:
    kind: Kind = "seed"
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None
    damaged: Sequence[Path] = ()  # newer ones that were passed over
    changes: Changes = field(default_factory=dict)
    data_changed: bool = False
    watch: SpikeWatch = field(default_factory=SpikeWatch)

    @property
    def origin(self) -> ResumeSource:
        """Loads this same state again."""
        return ResumeSource(self.kind, [self.checkpoint] if self.checkpoint else [])


def find_resume_source(store: Store, config: TrainConfig) -> ResumeSource:
    if steps := store.steps():
        return ResumeSource("resume", [store.path(step) for step in steps])
    if damaged := store.damaged():
        raise UserError(
            f"{store.folder} holds no whole checkpoint, only damaged ones such as {damaged[-1].name}; "
            "restore one from a backup, or start again in another run.dir"
        )
    kind: Kind = "init_from" if config.init_from else "branch_from"
    if (source := config.init_from or config.branch_from) is None:
        return ResumeSource("seed")
    try:
        return ResumeSource(kind, candidates(source))
    except UserError as error:
        raise UserError(f"train.{kind}: {error}") from None


def refuse_unfit(origin: ResumeSource, run: RunRecord) -> None:
    """What `restore` would refuse, before a model is built for it. Damage is left for it to report."""
    if origin.checkpoints:
        with suppress(DamagedCheckpoint):
            check = partial(_check_fit, kind=origin.kind, run=run)
            use_newest_whole(list(origin.checkpoints), check, lambda warning: None, World())


def _check_fit(checkpoint: Checkpoint, kind: Kind, run: RunRecord) -> None:
    saved, path = checkpoint.manifest, checkpoint.folder
    refuse_incompatible(saved, run, path)
    if kind == "resume" and path.name != folder_name(saved.step):
        raise UserError(f"{path} holds step {saved.step}; give it its own name back")
    if kind != "init_from" and saved.step > (steps := run.config["train"]["steps"]):
        raise UserError(f"train.steps={steps} is before the checkpoint {path}")


def restore(
    origin: ResumeSource,
    run: RunRecord,
    optimizer_shards: list[OptimizerShard],
    world: World,
    console: Console,
) -> Restored:
    """Fill the optimizer_shards from the first of the origin's checkpoints that is whole."""

    def load(checkpoint: Checkpoint) -> Restored:
        saved, path = checkpoint.manifest, checkpoint.folder
        _check_fit(checkpoint, origin.kind, run)
        if world.leads:
            checkpoint.check_sizes()
            checkpoint.tokenizer_definition()
        if origin.kind == "init_from":
            checkpoint.fill(optimizer_shards, KINDS[:1])
            return Restored(origin.kind, checkpoint=path)
        checkpoint.fill(optimizer_shards)
        damaged = origin.checkpoints[: origin.checkpoints.index(path)] if origin.kind == "resume" else ()
        changes = changed_settings(saved, run)
        data_changed, watch = saved.data != run.data, TypeAdapter(SpikeWatch).validate_python(saved.monitor)
        if data_changed or any(map(moves_the_loss, changes)):
            watch.window = []
        return Restored(origin.kind, saved.progress, path, damaged, changes, data_changed, watch)

    try:
        return use_newest_whole(list(origin.checkpoints), load, console.warn, world)
    except DamagedCheckpoint as damage:
        damage.args = (
            f"{damage}. Nothing was changed; restore it from a backup, or start in another run.dir",
        )
        raise


def set_aside_damaged(restored: Restored, store: Store, folder: RunFolder, console: Console) -> None:
    for path in restored.damaged:
        aside = store.set_aside(path)
        console.warn(f"the damaged checkpoint is kept as {aside}")
        folder.event("damaged", restored.progress.step, checkpoint=str(aside))


def record_resume(restored: Restored, store: Store, folder: RunFolder, console: Console) -> None:
    """On the leader, once the state is loaded: tidy the run folder to match it, and say what happened."""
    step = restored.progress.step
    repeated = folder.rewind(step)
    set_aside_damaged(restored, store, folder, console)
    if restored.kind == "seed":
        if repeated:
            console.warn(
                f"starting again from step 0: the run logged {repeated} step(s) but has no checkpoint"
            )
        return
    verb = {"resume": "resuming", "init_from": "taking the weights", "branch_from": "branching"}[
        restored.kind
    ]
    console.say(
        f"{verb} from {restored.checkpoint}" + (f"; {repeated} step(s) will repeat" if repeated else "")
    )
    for key, change in restored.changes.items():
        console.say(f"changed {key}: {json.dumps(change['from'])} -> {json.dumps(change['to'])}")
    if restored.data_changed:
        console.say(f"the data has changed; going on from sample {restored.progress.samples:,} of its order")
    details = {"changes": restored.changes, "data_changed": restored.data_changed}
    folder.event(restored.kind, step, checkpoint=str(restored.checkpoint), **details)
