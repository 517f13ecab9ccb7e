"""How much each phase of a run trains, and on what."""

from collections.abc import Iterator, Sequence
from typing import Any

from megadeep.config.programme import PhasePlan
from megadeep.errors import UserError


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
