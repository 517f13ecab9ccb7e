"""The number of ranks of a run, which all its phases share."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext

from megadeep.config.programme import PhasePlan, programme
from megadeep.config.whole import Config
from megadeep.errors import UserError, blaming

_SHARED = "all phases run on the same ranks"


def ranks_to_start(config: Config, to_come: Callable[[Config], Sequence[PhasePlan]] = programme) -> int:
    """Without a launcher: the ranks of the config's own layout, or else the fewest that suit all phases.

    `to_come` finds the phases that are not over. It is called only if a phase may change the layout.
    """
    own = config.layout().ranks
    if not any(key.startswith("parallel.") for phase in config.phases for key in phase.set):
        return own
    phases = to_come(config)
    needs = [_fewest_ranks(phase) for phase in phases]
    if not any(_obstacle(phase, own) for phase in phases):
        return own
    # More ranks than these would only be more data ranks, for the batches to divide among.
    first, ranks = phases[0], math.lcm(*needs)
    if first.config.parallel.data:
        ranks = needs[0]
    elif obstacle := _obstacle(first, ranks):
        raise UserError(
            f"{_SHARED}, and the later ones need {ranks}. On those, the first phase's {obstacle}; change its "
            "batch, or give it the later phases' layout"
        )
    _check_later(phases, ranks, is_launched=False)
    return ranks


def check_launched_ranks(phases: Sequence[PhasePlan], ranks: int) -> None:
    phases[0].config.layout(ranks)
    _check_later(phases, ranks, is_launched=True)


def _check_later(phases: Sequence[PhasePlan], ranks: int, is_launched: bool) -> None:
    for phase in phases[1:]:
        fewest, parallel = _fewest_ranks(phase), phase.config.parallel
        if not (obstacle := _obstacle(phase, ranks)):
            continue
        least = parallel.layout(parallel.expert).ranks
        if ranks % least:
            remedy = "choose degrees that divide the ranks, or "
            if is_launched:
                remedy += f"launch a multiple of {least}"
            else:
                remedy += "leave parallel.data unset in all phases"
        elif parallel.data:
            remedy = "set `parallel.data: null` in that phase"
        else:
            remedy = "change that phase's batch or layout"
        if parallel.data or ranks % fewest:
            obstacle = phase.config.needed_ranks
        origin = f"the launcher started {ranks}" if is_launched else f"the run starts on {ranks}"
        raise UserError(f"phases.{phase.number - 1}: {_SHARED}, and {origin}, but {obstacle}; {remedy}")


def _fewest_ranks(phase: PhasePlan) -> int:
    """It refuses a phase whose batch suits no number of ranks."""
    with blaming(f"phases.{phase.number - 1}") if phase.number else nullcontext():
        return phase.config.layout().ranks


def _obstacle(phase: PhasePlan, ranks: int) -> str | None:
    try:
        phase.config.layout(ranks)
    except UserError as error:
        return str(error)
    return None
