"""megadeep's own callbacks. They use only what a user's callbacks are given."""

from megadeep.train.callback import Callback
from megadeep.train.callbacks.plateau import PlateauWarning
from megadeep.train.callbacks.spike_recovery import SpikeRecovery
from megadeep.train.callbacks.trackers import TrackerLog


def built_in() -> list[Callback]:
    """In the order of their calls, which follow those of the user's callbacks."""
    return [TrackerLog(), PlateauWarning(), SpikeRecovery()]
