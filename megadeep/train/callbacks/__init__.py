"""What a run does besides its steps, through the same hooks as a user's own callbacks."""

from collections.abc import Sequence

from megadeep.train.callback import Callback
from megadeep.train.callbacks.banner import Banner
from megadeep.train.callbacks.checkpointing import Checkpointer
from megadeep.train.callbacks.checks import DriftAudit, PlateauWarning
from megadeep.train.callbacks.cuda_graphs import CudaGraphs
from megadeep.train.callbacks.layout_advice import LayoutAdvice
from megadeep.train.callbacks.logs import MetricsLog, TrackerLog
from megadeep.train.callbacks.profiling import Profiler
from megadeep.train.callbacks.spike_recovery import SpikeRecovery
from megadeep.train.callbacks.validation import Validation


def with_built_in(users: Sequence[Callback], mirror: Callback | None) -> list[Callback]:
    """In the order of their calls: the logs follow all that adds to the metrics, and a rollback is last."""
    first = [mirror] if mirror else []
    first += [Checkpointer(), Banner(), LayoutAdvice(), CudaGraphs(), Profiler(), Validation()]
    return [*first, *users, DriftAudit(), MetricsLog(), TrackerLog(), PlateauWarning(), SpikeRecovery()]
