"""What the leader writes and says about each step."""

from dataclasses import dataclass
from typing import Any

from megadeep.checkpoint.manifest import Progress
from megadeep.engine.results import StepResult
from megadeep.monitor.plateau import PlateauWatch
from megadeep.monitor.trackers import Trackers
from megadeep.runtime.console import Console
from megadeep.train.run_folder import RunFolder

_PACE_SMOOTHING = 0.1


@dataclass(frozen=True)
class Step:
    progress: Progress  # after it
    result: StepResult
    rate: float
    seconds: float
    data_seconds: float


@dataclass
class StepLog:
    folder: RunFolder
    console: Console
    steps: int
    seconds_at_peak: float | None  # that a step would take at the devices' peak rate
    plateau: PlateauWatch
    trackers: Trackers
    pace: float | None = None  # seconds a step

    def write(self, step: Step, valid_loss: float | None, peak_memory: int) -> None:
        number, result = step.progress.step, step.result
        record: dict[str, Any] = {
            "step": number,
            "loss": result.loss,
            "grad_norm": result.grad_norm,
            "lr": step.rate,
            "tokens": step.progress.tokens,
            "step_seconds": step.seconds,
            "data_seconds": step.data_seconds,
            "tokens_per_second": result.tokens / step.seconds,
            "peak_memory": peak_memory,
        }
        if self.seconds_at_peak:
            record["mfu"] = self.seconds_at_peak / step.seconds
        if valid_loss is not None:
            record["valid_loss"] = valid_loss
        self.folder.layers.append(*({"step": number} | layer for layer in result.layers))
        self.folder.metrics.append(record)
        self.trackers.log(record, result.layers)

        pace = self.pace = step.seconds + (1 - _PACE_SMOOTHING) * ((self.pace or step.seconds) - step.seconds)
        self.console.progress(
            number, self.steps, result.loss, result.tokens / pace, (self.steps - number) * pace
        )
        if valid_loss is not None:
            self.console.say(f"step {number}: held-out loss {valid_loss:.4f}")
        if result.fault is not None:
            self.console.warn(f"step {number} changed no weight: {result.fault}")
            self.folder.event("skip", number, **result.fault._asdict())
        elif (entropy := self.plateau.observe(result.loss)) is not None:
            self.console.warn(
                f"the loss is stuck at the data's unigram entropy ({entropy:.2f}): the model has learned how "
                "often tokens occur and nothing more. Lower optimizer.branch_rate or optimizer.lr"
            )
            self.folder.event("plateau", number, unigram_entropy=entropy)
