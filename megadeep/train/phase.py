"""From a plan to the model, optimizer and data that train. All that is here is collective."""

import gc
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import TYPE_CHECKING

import torch

from megadeep.checkpoint import upgrade
from megadeep.checkpoint.manifest import DamagedCheckpoint, Manifest, RunRecord
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.url import StoreError
from megadeep.config.layout import BATCH, Layout
from megadeep.config.programme import PhasePlan
from megadeep.config.whole import Config
from megadeep.data import Data
from megadeep.data.sampling.outlook import Outlook
from megadeep.data.user_dataset import Dataset
from megadeep.data.vocabulary import Vocabulary
from megadeep.errors import MirrorUnavailable, UserError, blaming
from megadeep.parallel.shard import slots_of
from megadeep.runtime.attention import context_splits
from megadeep.runtime.compute import ComputeRequest, Warn, choose_compute
from megadeep.runtime.process_group import destroy_groups_but, process_groups
from megadeep.runtime.session import Session
from megadeep.train import changes, ownership
from megadeep.train.batches import Batches
from megadeep.train.inputs import Learned, Opened, open_inputs
from megadeep.train.partial import Match, match_tensors
from megadeep.train.resume import ResumePlan, Source

if TYPE_CHECKING:
    from megadeep.engine.engine import Engine


@dataclass(frozen=True)
class Phase:
    """The model, optimizer and data that train until the settings next change, loaded as `plan` says."""

    plan: ResumePlan
    layout: Layout
    record: RunRecord  # what its checkpoints say about the run
    engine: "Engine"
    batches: Batches
    changes: changes.Changes  # of the settings, since the checkpoint that it has loaded
    is_new: bool  # False after a rollback within it, which keeps the engine
    resources: ExitStack  # released with the engine
    match: Match | None = None  # what `train.init_partial` has loaded

    @property
    def steps(self) -> PhasePlan:
        return self.plan.phases[0]

    @property
    def config(self) -> Config:
        return self.steps.config

    @property
    def data(self) -> Data:
        return self.batches.data


class PhaseBuilder:
    """Builds each phase in turn. Making one writes nothing, and refuses what any phase's start would."""

    def __init__(self, plan: ResumePlan, dataset: Dataset | None, session: Session) -> None:
        self._dataset, self._session = dataset, session
        self._resources = session.resources.enter_context(ExitStack())
        self._warn_once = cache(session.console.warn)  # A later phase's kernels are checked twice.
        self._lasting_groups = process_groups()
        self._number, self._opened = plan.phases[0].number, self._open(plan)
        self._engine: Engine | None = None
        self._is_new = True
        # It is noted here, since a rollback to the seed's weights has no checkpoint to tell it from.
        saved = plan.source.continued
        self._predates_lanes = saved is not None and upgrade.predates_lanes(saved.data)
        data = session.world.together(lambda: self._check_first(plan) if session.world.leads else None)
        self._check_later(plan, data)

    @property
    def vocabulary(self) -> Vocabulary:
        """The vocabulary and its tokenizer, which are the same in all phases."""
        return self._opened.data.vocabulary

    def build(self, plan: ResumePlan) -> Phase:
        """Builds the plan's phase. If its checkpoint proves damaged, it falls back to the one before."""
        world = self._session.world
        while True:
            try:
                return self._build(plan)
            except DamagedCheckpoint as damage:
                source = world.on_leader(partial(plan.source.fallback, damage))
            self._session.console.warn(f"{source.damaged[-1][1]}; falling back to {source.checkpoint}")
            plan = replace(plan, source=source)

    def _build(self, plan: ResumePlan) -> Phase:
        steps, session = plan.phases[0], self._session
        if steps.number != self._number:
            self._release()
            self._number, self._opened = steps.number, self._open(plan)
        if self._engine is None:
            self._engine = build_engine(steps.config, self._opened, session, self._resources, self._warn_once)
        engine, (layout, data, record), saved = self._engine, self._opened, plan.source.continued
        data = self._planned(data, plan, steps)
        match, missed = None, dict[str, int]()
        if plan.source.checkpoint is None:
            engine.initialise(steps.config.run.seed)
        elif plan.is_partial:
            match = session.world.together(partial(self._load_matching, plan, engine))
            engine.adopt_optimizer_shards(0)
        else:
            data, missed = session.world.together(partial(self._load, plan, engine, data))
            engine.adopt_optimizer_shards(plan.progress.updates, missed)
        share = engine.mesh.index(*BATCH), engine.mesh.size(*BATCH)
        batches = Batches(data, steps.config.train, steps.config.run.seed, *share)
        changed = changes.changed_settings(saved, record) if saved else {}
        is_new, self._is_new = self._is_new, False
        record = record.model_copy(update={"data": data.identity, "missed_updates": missed})
        return Phase(plan, layout, record, engine, batches, changed, is_new, self._resources, match)

    def _planned(self, data: Data, plan: ResumePlan, phase: PhasePlan) -> Data:
        done, given_up = phase.number - plan.phases[0].number, plan.progress.samples_given_up
        trained = plan.progress.samples - given_up + sum(earlier.samples for earlier in plan.phases[:done])
        outlook = Outlook.of(plan.phases[done:], trained, given_up)
        return data.planned_for(None if self._predates_lanes else outlook)

    def _load(self, plan: ResumePlan, engine: "Engine", data: Data) -> tuple[Data, dict[str, int]]:
        """Fills this rank's share of the weights and the optimizer's state.

        It returns the data at the checkpoint's position, and the updates that thawed tensors have missed.
        """
        source = plan.source
        assert source.checkpoint is not None and source.saved is not None
        changes.refuse_unfit(source.saved, self._opened.record, source.checkpoint, source.kind == "init_from")
        try:
            checkpoint = Checkpoint(source.checkpoint)
            checkpoint.check_own_layers(shard for slot in slots_of(engine.stage) for shard in slot.shards)
            checkpoint.fill(engine.optimizer_shards, weights_only=source.kind == "init_from")
        except StoreError as error:
            raise MirrorUnavailable(str(error)) if source.kind == "resume" else error from None
        missed = checkpoint.manifest.missed_updates_in(engine.spec) if source.continued else {}
        return continued_data(data, source.continued), missed

    def _load_matching(self, plan: ResumePlan, engine: "Engine") -> Match:
        """Fills this rank's share of the weights from another model's checkpoint, and else from the seed."""
        match = _match(plan.source, self._opened.record)
        assert plan.source.checkpoint is not None
        names = {tensor.name for tensor in match.loaded}
        weights = [view for owned in engine.optimizer_shards for view in owned.views("weight")]
        engine.stage.initialise(
            plan.phases[0].config.run.seed, [w for w in weights if w[0].name not in names]
        )
        Checkpoint(plan.source.checkpoint).read_weights_of_another_model(
            w for w in weights if w[0].name in names
        )
        return match

    def _release(self) -> None:
        """Gives back a phase's memory, threads and process groups, before the next one takes its own."""
        on_gpu = self._session.device.type == "cuda"
        if self._engine is not None:
            self._engine.overlap.await_weights()
            self._engine.stage.watch(None)  # A callback that keeps the model must not keep its optimizer.
        if on_gpu:
            torch.cuda.synchronize()
        self._session.world.barrier()
        self._resources.close()
        self._engine, self._is_new = None, True
        gc.collect()
        if on_gpu:
            torch.cuda.empty_cache()
        destroy_groups_but(self._lasting_groups)

    def _open(self, plan: ResumePlan) -> Opened:
        """The plan's first phase, with what the run has derived and learned so far."""
        source, saved = plan.source, plan.source.saved
        if saved is None or source.tokenizer is None:
            return open_inputs(plan.phases[0].config, self._dataset, self._session)
        learned = Learned(source.tokenizer, saved, plan.is_partial)
        opened = open_inputs(plan.phases[0].config, self._dataset, self._session, learned)
        if plan.is_partial:  # The model may differ, so it has its own α, β and multipliers.
            self._session.world.together(lambda: _match(source, opened.record))
            return opened
        weights_only = source.kind == "init_from"
        self._session.world.together(
            lambda: changes.refuse_unfit(saved, opened.record, source.checkpoint, weights_only)
        )
        return opened._replace(record=changes.pinned(saved, opened.record, with_optimizer=not weights_only))

    def _check_first(self, plan: ResumePlan) -> Data:
        saved, record = plan.source.continued, self._opened.record
        data = continued_data(self._planned(self._opened.data, plan, plan.phases[0]), saved)
        changed = changes.changed_settings(saved, record) if saved else {}
        if plan.is_presumed and saved is not None and data.changed and not _brings_data(saved, record):
            ownership.refuse_as_another_run(plan.config, "other data under the same file names")
        _refuse_idle_reading(plan, self._opened.data)
        if self._dataset is not None:
            _refuse_other_training_data(plan, is_overridden="data.train" in changed)
        if saved is None or "train.profile" in changed:
            changes.refuse_idle_profile(plan.phases)
        if saved is not None and plan.source.kind == "resume":
            changes.refuse_idle_change(saved, record, data.changed, plan.source.checkpoint)
        return data

    def _check_later(self, plan: ResumePlan, data: Data | None) -> None:
        """Checks the later phases before training. Only rank 0 has the `data` that follows the checkpoint."""
        opened, samples = self._opened, plan.progress.samples
        for before, phase in pairwise(plan.phases):
            samples += before.samples
            with blaming(f"phases.{phase.number - 1}"):
                earlier, opened = opened, self._open_later(before.config, phase.config, opened)
                planned = opened._replace(data=self._planned(opened.data, plan, phase))
                data = self._session.world.together(partial(_follows, earlier, planned, data, samples))
            for notice in data.repeats if data else ():
                self._session.console.warn(f"from step {phase.start + 1:,} on, {notice}")

    def _open_later(self, was: Config, now: Config, earlier: Opened) -> Opened:
        session, is_same = (
            self._session,
            (was.data, was.run.seed, was.model) == (now.data, now.run.seed, now.model),
        )
        learned = Learned(earlier.data.tokenizer, earlier.record)
        opened = open_inputs(now, self._dataset, session, learned, earlier.data if is_same else None)
        before = ComputeRequest.of(was), earlier.spec, context_splits(was)
        if before != (ComputeRequest.of(now), opened.spec, context_splits(now)):
            config = now.model_copy(update={"model": opened.spec.config})
            choose_compute(config, session.launch, session.world, self._warn_once)
        return opened


def build_engine(
    config: Config, opened: Opened, session: Session, resources: ExitStack, warn: Warn
) -> "Engine":
    """Builds this rank's stage and optimizer, for as long as `resources` last."""
    config = config.model_copy(update={"model": opened.spec.config})
    compute = choose_compute(config, session.launch, session.world, warn)
    resources.enter_context(compute.applied())

    from megadeep.engine.engine import Engine  # DeepSpeed chatters, and picks its device, as it is imported.

    sections = config.parallel, config.train, config.optimizer
    engine = Engine(opened.spec, opened.layout, *sections, compute, opened.record.scaling)
    engine.connect()
    return engine


def continued_data(data: Data, saved: Manifest | None) -> Data:
    if saved is None or not saved.data:  # An imported model has read none.
        return data
    position = upgrade.data_position(saved.data, saved.config, data.tasks)
    return data.continued(position, saved.samples, saved.skipped)


def _match(source: Source, now: RunRecord) -> Match:
    assert source.saved is not None
    changes.refuse_other_tokens(source.saved, now, source.checkpoint)
    return match_tensors(source.saved.spec, now.spec, source.checkpoint)


def _follows(earlier: Opened, opened: Opened, data: Data | None, samples: int) -> Data | None:
    changes.refuse_incompatible(earlier.record, opened.record, "the phase before")
    changes.refuse_other_tensors(earlier.record.spec, opened.record.spec)
    return data and opened.data.continued(data.identity, samples)


def _brings_data(saved: Manifest, now: RunRecord) -> bool:
    """Whether a phase that changes the data begins just after the checkpoint."""
    begun = saved.phases[: max(0, len(saved.phases) - len(now.phases))]
    return any(key.startswith("data.") for phase in begun for key in phase["set"])


def _refuse_idle_reading(plan: ResumePlan, data: Data) -> None:
    """Refuses an override of how files are read if no such file is read, now or in a later phase."""
    if not any(key.startswith("data.") for phase in plan.phases[0].config.phases for key in phase.set):
        for key, needed in data.idle_settings.items():
            if plan.config.provenance.overrides.get(key) is not None:
                raise UserError(f"{key} would have no effect: it needs {needed}")


def _refuse_other_training_data(plan: ResumePlan, is_overridden: bool) -> None:
    """Refuses other training data beside a dataset object, which replaces `data.train` for the whole run."""
    reason = "would have no effect, as Trainer(dataset=...) replaces it"
    for number, phase in enumerate(plan.config.phases):
        if any(f"{key}.".startswith("data.train.") for key in phase.set):
            raise UserError(f"phases.{number}: data.train {reason}; train that phase in a start of its own")
    given = plan.history.overrides.get("data.train")
    if is_overridden and given is not None and given.step == plan.progress.step and given.typed is not None:
        raise UserError(f"the new data.train {reason}")
