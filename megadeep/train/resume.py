"""Where a start gets its state: the run's own newest whole checkpoint, another run's, or the seed."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from torch import nn

from megadeep.checkpoint.manifest import DamagedCheckpoint, Manifest, Progress, RunRecord
from megadeep.checkpoint.mirror import folder_name
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store, candidates, use_newest_whole
from megadeep.checkpoint.url import Location
from megadeep.config.training import TrainConfig
from megadeep.data import Data, TokenizerRecord
from megadeep.errors import UserError
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.shard import slots_of
from megadeep.train.batches import Ranges
from megadeep.train.changes import (
    Changes,
    changed_settings,
    pinned,
    refuse_idle_change,
    refuse_incompatible,
    refuse_other_optimizer,
)
from megadeep.world import World

Kind = Literal["seed", "resume", "init_from", "branch_from"]


class ResumeSource(NamedTuple):
    kind: Kind
    checkpoints: Sequence[Location] = ()  # to try in this order


@dataclass(frozen=True)
class Restored:
    """What came with the weights that a start or a rollback has loaded."""

    data: Data  # going on from there
    kind: Kind = "seed"
    checkpoint: Location | None = None
    progress: Progress = field(default_factory=Progress)
    saved: Manifest | None = None  # unless only the weights were taken
    damaged: Sequence[Path] = ()  # newer checkpoints that were passed over
    changes: Changes = field(default_factory=dict)

    @property
    def skipped(self) -> Ranges:
        """The samples that rollbacks have given up."""
        return self.saved.monitor.get("skipped", ()) if self.saved else ()

    @property
    def order_changed(self) -> bool:
        """Whether a sample's number now stands for other text than it did in the checkpoint's run."""
        return self.saved is not None and "order" in self.saved.data and self.saved.data != self.data.identity


def find_resume_source(store: Store, config: TrainConfig, mirrored: Sequence[Location] = ()) -> ResumeSource:
    if own := [store.path(step) for step in store.steps()] or mirrored:
        return ResumeSource("resume", own)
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


def first_readable(source: ResumeSource) -> Checkpoint | None:
    """The checkpoint to check the settings against. Damage is left for `restore` to report."""
    for path in source.checkpoints:
        with suppress(DamagedCheckpoint):
            return Checkpoint(path)
    return None


def tokenizer_with_another_end(checkpoint: Checkpoint | None, run: RunRecord) -> TokenizerRecord | None:
    """The checkpoint's, if it is `run`'s but for the end token: the weights have learned that one."""
    saved = checkpoint.manifest.tokenizer if checkpoint else run.tokenizer
    if (
        checkpoint
        and saved["fingerprint"] == run.tokenizer["fingerprint"]
        and saved["end_id"] != run.tokenizer["end_id"]
    ):
        with suppress(DamagedCheckpoint):
            return tokenizer.record if (tokenizer := checkpoint.tokenizer()) else None
    return None


def continued_record(checkpoint: Checkpoint | None, kind: Kind, run: RunRecord, data: Data) -> RunRecord:
    """`run`, with the constants of the checkpoint that it goes on from. It refuses what `restore` would."""
    if checkpoint is None:
        return run
    _check_fit(checkpoint, kind, run)
    # Its chat template and special tokens' roles stay, unless this start has others.
    run = run.model_copy(update={"tokenizer": checkpoint.manifest.tokenizer | run.tokenizer})
    if kind != "init_from":
        data_changed = continued_data(data, checkpoint.manifest).changed
        if kind == "resume":
            refuse_idle_change(checkpoint.manifest, run, data_changed, checkpoint.folder)
    return pinned(checkpoint.manifest, run, with_optimizer=kind != "init_from")


def _check_fit(checkpoint: Checkpoint, kind: Kind, run: RunRecord) -> None:
    saved, path = checkpoint.manifest, checkpoint.folder
    refuse_incompatible(saved, run, path, weights_only=kind == "init_from")
    if kind == "resume" and path.name != folder_name(saved.step):
        raise UserError(f"{path} holds step {saved.step}; give it its own name back")
    if kind == "init_from":
        return
    if saved.updates:
        refuse_other_optimizer(saved, run, path)
    train, read = TrainConfig.model_validate(run.config["train"]), saved.progress.tokens_read
    last_step = saved.config["train"]["global_batch"] * saved.spec.seq_len  # It may pass `train.tokens`.
    if saved.step > train.steps if train.steps is not None else read - last_step >= (train.tokens or 0):
        raise UserError(f"{train.length} is before the checkpoint {path}")


def continued_data(data: Data, saved: Manifest) -> Data:
    if not saved.data:  # An imported model has read none.
        return data
    return data.continued(saved.data, saved.config, saved.samples, saved.monitor.get("skipped", ()))


def restore(
    source: ResumeSource,
    run: RunRecord,
    data: Data,
    shards: list[OptimizerShard],
    stage: nn.Module,
    world: World,
    warn: Callable[[str], None],
) -> Restored:
    """Fills this rank's optimizer shards from the first of the source's checkpoints that is whole."""

    def load(checkpoint: Checkpoint) -> Restored:
        saved, path = checkpoint.manifest, checkpoint.folder
        _check_fit(checkpoint, source.kind, run)
        checkpoint.check_own_layers(shard for slot in slots_of(stage) for shard in slot.shards)
        if world.leads:
            checkpoint.check_sizes()
            checkpoint.tokenizer_definition()
        if source.kind == "init_from":
            checkpoint.fill(shards, weights_only=True)
            return Restored(data, source.kind, path)
        checkpoint.fill(shards)
        passed_over = source.checkpoints[: source.checkpoints.index(path)] if source.kind == "resume" else ()
        return Restored(
            continued_data(data, saved),
            source.kind,
            path,
            saved.progress,
            saved,
            damaged=[each for each in passed_over if isinstance(each, Path)],
            changes=changed_settings(saved, run),
        )

    try:
        return use_newest_whole(list(source.checkpoints), load, warn, world)
    except DamagedCheckpoint as damage:
        advice = "Nothing was changed; restore it from a backup, or start in another run.dir"
        damage.args = (f"{damage}. {advice}",)
        raise
