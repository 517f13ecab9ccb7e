"""megadeep's built-in callbacks. They use the same interface as a user's callbacks."""

from megadeep.train.callback import Callback
from megadeep.train.callbacks.plateau import PlateauWarning
from megadeep.train.callbacks.spike_recovery import SpikeRecovery
from megadeep.train.callbacks.trackers import TrackerLog


def built_in() -> list[Callback]:
    """Returns the built-in callbacks in the order in which they run, which is after the user's."""
    return [TrackerLog(), PlateauWarning(), SpikeRecovery()]
