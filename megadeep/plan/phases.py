"""What each phase of a run trains on: its layout on a cluster, and its data."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from megadeep.config.effects import refuse_without_effect
from megadeep.config.loading import phase_configs
from megadeep.config.phases import PhaseConfig
from megadeep.config.programme import PhasePlan
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.plan.search import Choice, Search, fits

_CLEARLY_FASTER = 1.05


class PhaseLayout(NamedTuple):
    choice: Choice | None  # If none fits, it is the leanest. None: no layout uses all the devices.
    overrides: list[str]  # that give the phase this layout; none if it inherits it


def overrides_in(phase: PhasePlan, choice: Choice) -> list[str]:
    """The overrides that give this phase the layout."""
    prefix = f"phases.{phase.number - 1}.set." if phase.number else ""
    return [prefix + override for override in choice.overrides]


def layouts_in_turn(
    phases: Sequence[PhasePlan], searches: Sequence[Search], first: Choice | None
) -> Iterator[PhaseLayout]:
    """Each phase's layout, if the first phase takes `first`, which is its best that fits.

    A phase keeps what it inherits, unless that is invalid, does not fit, or is clearly slower than another.
    """
    before: Config | None = None  # the previous phase on its layout, if it has one that fits
    for place, (phase, search) in enumerate(zip(phases, searches, strict=True)):
        best, kept = first, None
        if place:
            kept = before and _inherited(before, phases[place - 1].config.phases[0], search)
            within = kept[1].speed.seconds / _CLEARLY_FASTER if kept else math.inf
            best = next(iter(search.fastest(1, within)), None)
        if best:
            before = _with(phase.config, best.settings)
            yield PhaseLayout(best, overrides_in(phase, best))
        elif kept:
            before = kept[0]
            yield PhaseLayout(kept[1], [])
        else:
            before, leanest = None, search.leanest()
            yield PhaseLayout(leanest, overrides_in(phase, leanest) if leanest else [])


def _inherited(before: Config, entry: PhaseConfig, search: Search) -> tuple[Config, Choice] | None:
    """The phase that `entry` makes of the one before, if that is valid on the cluster, and fits."""
    try:
        config = _with(before, entry.set)
        layout = config.layout(search.cluster.devices)
        if "parallel.chunks" in entry.set:  # The schedule that they were meant for may be gone.
            refuse_without_effect("parallel.chunks", [config])
    except UserError:
        return None
    own = replace(search.base, parallel=config.parallel, layout=layout, micro_batch=config.train.micro_batch)
    choice = search.judge(own)
    return (config, choice) if fits(choice.peak_memory, search.cluster.device_memory) else None


def _with(config: Config, settings: Mapping[str, object]) -> Config:
    """One phase with these settings. The later ones are left out, as they may not suit it yet."""
    only = PhaseConfig.model_validate({"after_step": 0, "set": settings})
    return phase_configs(config.model_copy(update={"phases": (only,)}))[-1]


def epochs_by_phase(phases: Sequence[PhasePlan]) -> Iterator[dict[str, Any]]:
    """The epochs of each source that each phase reads; or, from the first whose data fails on, the reason."""
    from megadeep.data.build import open_data

    data, samples, config, problem = None, 0, phases[0].config, None
    for phase in phases:
        before, config = config, phase.config
        try:
            if problem is None and (data is None or (before.data, before.run) != (config.data, config.run)):
                opened = open_data(config.data, config.run.seed, config.model.vocab_size, config.model.arch)
                data = opened.continued(data.identity, samples) if data else opened
        except UserError as error:
            problem = str(error)
        if data is None or problem:
            yield {"epochs": None, "epochs_unknown": problem}
            continue
        done, samples = data.epochs(samples), samples + phase.samples
        yield {"epochs": {name: epochs - done[name] for name, epochs in data.epochs(samples).items()}}
