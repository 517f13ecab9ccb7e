"""`train.profile`: a trace of chosen steps, and how their time divides."""

import json
from contextlib import ExitStack
from typing import TYPE_CHECKING

from torch.profiler import ProfilerActivity, profile, record_function

from megadeep.checkpoint.files import named_failure
from megadeep.monitor.time_shares import STEP, time_shares
from megadeep.train.callback import Callback, Metrics

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer

_MOST_ROWS = 16


class Profiler(Callback):
    """Traces the steps of `train.profile`."""

    def __init__(self) -> None:
        self._tracing = ExitStack()

    def on_start(self, trainer: "Trainer") -> None:
        trainer.session.resources.push(self._tracing)

    def before_step(self, trainer: "Trainer") -> None:
        if trainer.step + 1 in trainer.config.train.profile:
            on_gpu = trainer.session.device.type == "cuda"
            activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
            self._trace = self._tracing.enter_context(profile(activities=activities))
            trainer.world.barrier()  # Else one rank's slow start would show as the others' wait.
            self._tracing.enter_context(record_function(STEP))

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        if (step := trainer.step) not in trainer.config.train.profile:
            return
        self._tracing.close()
        path = trainer.folder.path / "profile" / f"step-{step}-rank-{trainer.rank}.json"
        with named_failure("write", path):
            path.parent.mkdir(exist_ok=True)
            self._trace.export_chrome_trace(str(path))
            shares = time_shares(json.loads(path.read_bytes())["traceEvents"])
        if ranks := trainer.world.gather(shares):
            trainer.folder.event("profile", step, seconds=ranks)
            trainer.console.say(f"step {step} is traced in {path.parent}; tracing slows it\n{_table(ranks)}")


def _table(ranks: list[dict[str, float]]) -> str:
    lines = ["rank  seconds  " + "  ".join(ranks[0])]
    for rank, shares in list(enumerate(ranks))[:: -(-len(ranks) // _MOST_ROWS)]:
        total = sum(shares.values())
        cells = [f"{seconds / total:>{len(part)}.0%}" for part, seconds in shares.items()]
        lines.append("  ".join([f"{rank:>4}", f"{total:>7.3f}", *cells]))
    return "\n".join(lines)
