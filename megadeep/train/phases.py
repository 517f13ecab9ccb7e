"""Checking a run's later phases before its first step."""

from collections.abc import Sequence
from itertools import pairwise

from megadeep.checkpoint.manifest import Manifest
from megadeep.config.programme import Stretch
from megadeep.data import Data
from megadeep.data.user_dataset import Dataset
from megadeep.errors import blaming
from megadeep.runtime.compute import ComputeRequest, choose_compute
from megadeep.runtime.session import Session
from megadeep.train.callback import import_callback
from megadeep.train.changes import refuse_incompatible
from megadeep.train.resume import continued_data
from megadeep.train.setup import Opened, open_inputs

_BEFORE = "the phase before"


def check_later_phases(
    phases: Sequence[Stretch],
    first: Opened,
    saved: Manifest | None,
    dataset: Dataset | None,
    session: Session,
) -> None:
    """Refuses now what the start of any of them would. It is collective, and only rank 0 needs `saved`."""
    world, opened, samples = session.world, first, saved.samples if saved else 0
    data = continued_data(first.data, saved) if saved else first.data
    for before, phase in pairwise(phases):
        samples += before.samples
        with blaming(f"phases.{phase.number - 1}"):
            earlier, opened = opened, _open(before, phase, opened, dataset, session)
            data = world.together(lambda: _continued(earlier, opened, data, samples, world.leads))  # noqa: B023
            world.together(lambda: list(map(import_callback, phase.config.train.callbacks)))  # noqa: B023


def _open(
    before: Stretch, phase: Stretch, earlier: Opened, dataset: Dataset | None, session: Session
) -> Opened:
    was, now = before.config, phase.config
    same = (
        earlier.data if (was.data, was.run.seed, was.model) == (now.data, now.run.seed, now.model) else None
    )
    opened = open_inputs(now, dataset, session, data=same)
    learned, given = earlier.data.tokenizer, opened.data.tokenizer
    if learned.fingerprint == given.fingerprint and learned.end_id != given.end_id:
        opened = open_inputs(now, dataset, session, learned)
    if (ComputeRequest.of(was), earlier.spec) != (ComputeRequest.of(now), opened.spec):
        config = now.model_copy(update={"model": opened.spec.config})
        choose_compute(config, session.launch, session.world, session.console.warn)
    return opened


def _continued(earlier: Opened, opened: Opened, data: Data, samples: int, leads: bool) -> Data:
    refuse_incompatible(earlier.record, opened.record, _BEFORE)
    return opened.data.continued(data.identity, earlier.record.config, samples) if leads else data
