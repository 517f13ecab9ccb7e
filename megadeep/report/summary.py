"""Sums up a run: how it stands, what it has cost, and where its losses ended."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from megadeep.checkpoint.url import Location
from megadeep.model.cuts import idle_parameters
from megadeep.monitor.plateau import NEAR_ENTROPY
from megadeep.report.cost import Cost, cost_of
from megadeep.report.expert_loads import ExpertLoads, read_expert_loads
from megadeep.report.failures import cause_in_message, cause_in_output
from megadeep.report.folders import SWEEP_LOG, named_runs
from megadeep.report.logs import RunLogs, is_number, read_run
from megadeep.report.settings import Settings, read_settings, stretches

State = Literal["finished", "stopped", "unfinished", "not started", "collapsed", "diverged", "failed"]

LOST = ("collapsed", "diverged", "failed")
COUNTERS = ("tokens", "tokens_read", "first_sample", "step_seconds", "data_seconds")
BUILT_IN = ("loss", "valid_loss", "grad_norm", "lr", "tokens_per_second", "mfu", "peak_memory")
_MOST_AVERAGED = 100  # steps


@dataclass(frozen=True, eq=False)
class Run:
    name: str
    logs: RunLogs
    settings: Settings
    cost: Cost
    state: State
    reason: str | None  # for that state

    @property
    def is_lost(self) -> bool:
        """Whether its losses say nothing of what its settings can reach."""
        return self.state in LOST

    @property
    def has_result(self) -> bool:
        """Whether it has trained as far as it was told to, which may be only to `train.stop_after`."""
        is_at_limit = self.logs.last_step == self.settings.get("train.stop_after")
        return self.state == "finished" or (self.state == "stopped" and is_at_limit)

    @property
    def seed(self) -> Any:
        return self.settings.get("run.seed")

    @cached_property
    def parameters(self) -> int | None:
        if starts := stretches(self.logs):
            return int(count) if is_number(count := starts[-1].start.get("parameters", "")) else None
        return sum(each.numel for each in saved.spec.tensors()) if (saved := self.logs.manifest) else None

    @cached_property
    def active_parameters(self) -> int | None:
        """Those that one token passes through. Only a mixture has others."""
        if starts := stretches(self.logs):
            count = starts[-1].start.get("active_parameters", "")
            return int(count) if is_number(count) else self.parameters
        saved = self.logs.manifest
        return self.parameters - idle_parameters(saved.spec) if saved and self.parameters else None

    @cached_property
    def expert_loads(self) -> ExpertLoads | None:
        return read_expert_loads(self.logs.folder) if self.settings.get("model.experts") else None

    @cached_property
    def figures(self) -> dict[str, Any]:
        """The run's row of the summary. A figure that is not known, or not finite, is None."""
        logs, valid, loads = self.logs, self.logs.curve("valid_loss"), self.expert_loads
        tokens, flops, seconds = (row[-1] for row in (self.cost.tokens, self.cost.flops, self.cost.seconds))
        return {
            "step": logs.last_step,
            "parameters": self.parameters,
            "active_parameters": self.active_parameters,
            "tokens": round(tokens) if math.isfinite(tokens) else None,
            "flops": float(flops) if math.isfinite(flops) else None,
            "training_seconds": float(seconds),
            "loss": logs.curve("loss").at(logs.last_step),
            "mean_loss": _mean_loss(logs),
            "valid_loss": float(valid.values[-1]) if len(valid.steps) else None,
            "valid_step": int(valid.steps[-1]) if len(valid.steps) else None,
            "largest_expert_load": loads.largest if loads else None,
            "smallest_expert_load": loads.smallest if loads else None,
            "dead_experts": loads.dead if loads else None,
        }

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The last finite value of each other key, such as a benchmark or a metric of the user's own."""
        curves = self.logs.curves.items()
        return {key: float(curve.values[-1]) for key, curve in curves if key not in (*COUNTERS, *BUILT_IN)}


def read_runs(folders: Sequence[Location]) -> list[Run]:
    runs = []
    for name, folder in named_runs(folders).items():
        settings = read_settings(logs := read_run(folder))
        runs.append(Run(name, logs, settings, cost_of(logs, settings), *_state(logs)))
    return runs


def _mean_loss(logs: RunLogs) -> float | None:
    """The mean training loss of the last tenth of the steps, or of the last 100 if that is fewer."""
    steps, values = logs.curve("loss")
    recent = values[steps > logs.last_step - min(max(len(logs.steps) // 10, 1), _MOST_AVERAGED)]
    return float(recent.mean()) if len(recent) else None


def _state(logs: RunLogs) -> tuple[State, str | None]:
    last = (logs.events_of("start", "stop", "end") or [{"event": None}])[-1]
    loss = _mean_loss(logs)
    if last["event"] == "stop" and last.get("reason") == "spike":
        return "diverged", f"the run gave up at step {last['step']:,}: {last.get('diagnosis')}"
    if loss is None and len(logs.steps):
        return "diverged", "the loss is not finite"
    # A model can leave the plateau again, so the warning alone does not condemn it.
    for plateau in logs.events_of("plateau")[-1:]:
        entropy = plateau.get("unigram_entropy", "")
        if loss is not None and is_number(entropy) and loss * (1 + NEAR_ENTROPY) >= entropy:
            return "collapsed", f"the loss is stuck at the data's unigram entropy, {entropy:.2f}"
    if last["event"] == "end":
        return "finished", None
    if last["event"] == "stop":
        return "stopped", f"by {last.get('reason')}"
    if failure := _failure(logs.folder, last.get("time")):
        return "failed", failure
    if last["event"] or len(logs.steps):
        return "unfinished", "it is still training, or it was killed"
    if failure := _failure_in_a_sweep(logs.folder):
        return "failed", failure
    return "not started", None


def _failure(folder: Location, since: object) -> str | None:
    """Quotes the newest failure notice, unless the run has started again after it."""
    notices = sorted(folder.glob("logs/failure-*.log")) if isinstance(folder, Path) else []
    with suppress(OSError, LookupError, ValueError):
        newest = max(notices, key=lambda notice: notice.stat().st_mtime)
        if not since or newest.stat().st_mtime >= datetime.fromisoformat(str(since)).timestamp():
            _, _, message = newest.read_text(encoding="utf-8", errors="replace").partition("\n")
            return f"{cause_in_message(message)} (logs/{newest.name})"
    return None


def _failure_in_a_sweep(folder: Location) -> str | None:
    """A run that is refused before it claims its folder leaves no notice, but a sweep keeps its output."""
    with suppress(OSError):
        if cause := cause_in_output((folder / SWEEP_LOG).read_bytes().decode(errors="replace")):
            return f"{cause} ({SWEEP_LOG})"
    return None
