"""The one decision at a start: new weights, the run's own checkpoint, or a checkpoint that the user names.

`plan_resume` only reads. Rank 0 calls it, and the other ranks get its result.
"""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from megadeep.checkpoint.identity import Identity
from megadeep.checkpoint.manifest import DamagedCheckpoint, History, Manifest, Progress, folder_name
from megadeep.checkpoint.mirror import Mirror, MirrorRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store, candidates
from megadeep.checkpoint.uploader import in_a_thread
from megadeep.checkpoint.url import Location, StoreError, Url
from megadeep.config.effects import refuse_without_effect
from megadeep.config.programme import PhasePlan, programme
from megadeep.config.whole import Config
from megadeep.data import TokenizerRecord
from megadeep.errors import MirrorUnavailable, UserError, blaming
from megadeep.train import ownership
from megadeep.train.batches import Ranges, skipped_after_rollback
from megadeep.train.history import settle

Kind = Literal["new", "resume", "init_from", "branch_from"]

_GLANCE_SECONDS = 10  # that a start waits for the mirror if it can go on without it
_PAUSE_SECONDS = 1


@dataclass(frozen=True)
class Source:
    """Where a load gets its state: the first of `checkpoints`, or else the seed."""

    kind: Kind = "new"
    checkpoints: Sequence[Location] = ()  # The others are to fall back on.
    saved: Manifest | None = None  # of the first, without its list of tensors
    tokenizer: TokenizerRecord | None = None
    damaged: Sequence[tuple[Location, str]] = ()  # those before it that were passed over, and why
    silent_mirror: str | None = None  # why the mirror's checkpoints are not among them

    @property
    def checkpoint(self) -> Location | None:
        return self.checkpoints[0] if self.checkpoints else None

    @property
    def continued(self) -> Manifest | None:
        """The checkpoint's manifest, unless only its weights are taken."""
        return None if self.kind == "init_from" else self.saved

    def first_readable(self) -> "Source":
        """Reads the first checkpoint that is not plainly damaged. A flipped bit shows only in the load."""
        source = self
        while source.checkpoint is not None:
            try:
                checkpoint = Checkpoint(source.checkpoint)
                checkpoint.check_sizes()
                definition = checkpoint.tokenizer_definition()
            except DamagedCheckpoint as damage:
                source = source._without_first(damage)
                continue
            saved, text = checkpoint.manifest, None if definition is None else definition.decode()
            tokenizer = TokenizerRecord(**saved.tokenizer, definition=text)
            return replace(source, saved=saved.model_copy(update={"tensors": {}}), tokenizer=tokenizer)
        return source

    def fallback(self, damage: DamagedCheckpoint) -> "Source":
        return self._without_first(damage).first_readable()

    def _without_first(self, damage: DamagedCheckpoint) -> "Source":
        damaged = (*self.damaged, (self.checkpoints[0], str(damage)))
        if len(self.checkpoints) > 1:
            return replace(self, checkpoints=self.checkpoints[1:], damaged=damaged)
        none = f"; none of the {len(damaged)} checkpoints is intact" if len(damaged) > 1 else ""
        if self.silent_mirror:
            raise MirrorUnavailable(f"{damage}{none}, and {self.silent_mirror}")
        advice = "Nothing was changed; restore it from a backup, or start in another run.dir"
        raise DamagedCheckpoint(f"{damage}{none}. {advice}")


class Undone(NamedTuple):
    """What a rollback leaves behind."""

    progress: Progress
    skipped: Ranges  # with the samples that it skips


@dataclass(frozen=True)
class ResumePlan:
    """The run's identity, its settings, and where its state comes from."""

    config: Config  # with all its phases
    identity: Identity
    history: History
    source: Source
    notes: Sequence[str] = ()  # for the log
    mirrored: Sequence[int] | None = None  # the mirror's steps, if it has answered
    is_presumed: bool = False  # Only its command says that this is the mirror's run.
    undone: Undone | None = None  # if the load is a rollback

    @property
    def progress(self) -> Progress:
        progress = saved.progress if (saved := self.source.continued) else Progress()
        if self.undone is None:
            return progress
        given_up = self.undone.progress.steps_given_up + self.undone.progress.step - progress.step
        return progress.model_copy(update={"steps_given_up": given_up})

    @property
    def skipped(self) -> Ranges:
        """The samples that training passes over."""
        skipped = saved.skipped if (saved := self.source.continued) else ()
        if self.undone is None:
            return skipped
        return skipped_after_rollback(skipped, self.undone.skipped, self.progress.samples)

    @cached_property
    def phases(self) -> list[PhasePlan]:
        """The one that trains next, and those after it."""
        return programme(self.config, self.progress.step, self.progress.tokens_read)

    @property
    def is_partial(self) -> bool:
        """Whether it takes only the tensors that match from another model's checkpoint."""
        return self.source.kind == "init_from" and self.config.train.init_partial

    def describe(self) -> str:
        kind, checkpoint = self.source.kind, self.source.checkpoint
        return {
            "new": f"starting a new run with new weights, from run.seed={self.config.run.seed}",
            "resume": f"resuming from {checkpoint}",
            "init_from": f"starting a new run at step 0, taking the weights from {checkpoint}",
            "branch_from": f"starting a new run at step {self.progress.step}, branching from {checkpoint}",
        }[kind]


def plan_resume(config: Config, progressed: Callable[[], None] = lambda: None) -> ResumePlan:
    """Decides where a job's weights come from, or refuses. `progressed` is called in a wait for a mirror."""
    folder, url = Path(config.run.dir), config.checkpoint.mirror
    identity, store = ownership.identity_of(folder), Store(folder)
    steps = _own_steps(store, identity)
    record, mirrored, silence = None, None, None
    if url is not None:
        ownership.check_mirror_place(config)
        is_needed = not steps or identity.mirror != url
        patience = config.checkpoint.mirror_seconds
        try:
            record, mirrored = _look(Mirror(Url(url)), patience if is_needed else None, progressed)
        except MirrorUnavailable as error:
            if is_needed:
                raise
            silence = str(error)
        if record is not None and mirrored is not None:
            newest = max(steps, default=None)
            identity = ownership.owner_of_mirror(config, identity, newest, record, max(mirrored, default=-1))
    identity = identity.model_copy(update={"mirror": url or identity.mirror})

    try:
        source = _source(config, store, own_checkpoints(config, steps, mirrored or ()), silence)
    except StoreError as error:
        raise MirrorUnavailable(str(error)) if mirrored else error from None
    saved, resumes = source.saved, source.kind == "resume"
    if resumes and saved is not None and isinstance(source.checkpoint, Path):
        ownership.refuse_shared_checkpoints(folder, saved.config["run"]["dir"])
        if source.checkpoint.name != folder_name(saved.step):
            raise UserError(
                f"{source.checkpoint} holds step {saved.step}; rename it to {folder_name(saved.step)}"
            )
    config, history, notes = settle(config, saved, source.kind == "init_from", resumes)
    is_presumed = record is not None and resumes and not ownership.is_known(folder, identity)
    if is_presumed and record is not None and saved is not None:
        ownership.refuse_another_command(config, history.given, [record.settings, saved.history.given])
    return ResumePlan(config, identity, history, source, notes, mirrored, is_presumed)


def own_checkpoints(config: Config, here: Sequence[int], mirrored: Sequence[int]) -> list[Location]:
    """The run folder's and the mirror's, newest first. Of one step, the run folder's comes first."""
    store, mirror = Store(Path(config.run.dir)), Mirror(Url(config.checkpoint.mirror or ""))
    found: list[tuple[int, Location]] = [(step, store.path(step)) for step in here]
    found += [(step, mirror.path(step)) for step in mirrored]
    return [path for _, path in sorted(found, key=lambda each: -each[0])]


def _own_steps(store: Store, identity: Identity) -> list[int]:
    """Returns the steps of this run's checkpoints, without older checkpoints of other runs.

    Another run's newer checkpoint is refused, because this run would later save under its name.
    """
    steps: list[int] = []
    for step in store.steps():
        if (found := store.inventory(step)) is None or identity.descends_from(found.run_id):
            steps.append(step)
        elif not steps:
            raise UserError(
                f"{store.path(step)} was saved by another run than this folder's. Move it away, or start "
                "from it with train.branch_from in another run.dir"
            )
    return steps


def _source(config: Config, store: Store, own: Sequence[Location], silent_mirror: str | None) -> Source:
    if own:
        return Source("resume", own, silent_mirror=silent_mirror).first_readable()
    if damaged := store.damaged():
        raise UserError(
            f"{store.folder} holds no intact checkpoint, only damaged ones such as {damaged[-1].name}; "
            "restore one from a backup, or start again in another run.dir"
        )
    refuse_without_effect("train.init_partial", [config])
    kind: Kind = "init_from" if config.train.init_from else "branch_from"
    if (named := config.train.init_from or config.train.branch_from) is None:
        return Source()
    with blaming(f"train.{kind}"):
        return Source(kind, candidates(named)).first_readable()


def _look(
    mirror: Mirror, patience: float | None, progressed: Callable[[], None]
) -> tuple[MirrorRecord | None, list[int]]:
    """The mirror's record and its complete steps. With no `patience`, it is asked once, and briefly."""

    def look() -> tuple[MirrorRecord | None, list[int]]:
        listing = mirror.listing()
        return (record, record.whole(listing)) if (record := mirror.record()) else (None, [])

    deadline, answer, trouble = time.monotonic() + (patience or _GLANCE_SECONDS), in_a_thread(look), None
    while time.monotonic() < deadline:
        progressed()
        if futures.wait([answer], _PAUSE_SECONDS).done:
            if not isinstance(trouble := answer.exception(), StoreError):
                return answer.result()
            if patience is None:
                break
            time.sleep(_PAUSE_SECONDS)
            answer = in_a_thread(look)
    raise MirrorUnavailable(
        f"checkpoint.mirror={mirror.url} has not answered{f' ({trouble})' if trouble else ''}, and it may "
        "hold a checkpoint to resume from. Nothing was changed; run the same command to try again"
    )
