"""The step loop: train, evaluate, log, decide together, save."""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from itertools import repeat
from typing import Any, NamedTuple

from megadeep.checkpoint.manifest import Progress
from megadeep.checkpoint.saver import Saver
from megadeep.config.whole import Config
from megadeep.data import Prefetcher
from megadeep.engine.engine import Engine, StepResult
from megadeep.model.cuts import model_flops
from megadeep.model.stage import MicroBatch
from megadeep.parallel.world import World
from megadeep.train import devices
from megadeep.train.batches import Batches
from megadeep.train.console import Console
from megadeep.train.run_folder import RunFolder
from megadeep.train.schedule import learning_rate
from megadeep.train.stopping import StopRequest

_PACE_SMOOTHING = 0.1


class Decision(NamedTuple):
    """The same on all ranks."""

    stop_reason: str | None
    save: bool
    peak_memory: int


@dataclass
class Loop:
    config: Config
    engine: Engine
    batches: Batches
    saver: Saver
    folder: RunFolder
    console: Console
    world: World
    stop: StopRequest
    started: float  # on the monotonic clock

    def __post_init__(self) -> None:
        self.last_save = time.monotonic()
        self.pace: float | None = None  # seconds a step
        self.peak_flops = devices.peak_flops(self.engine.compute.device, self.engine.compute.dtype)

    def run(self, progress: Progress, is_saved: bool) -> Progress:
        steps, saved_step = self.config.train.steps, progress.step if is_saved else None
        decision = self._decide(progress.step)
        with self._feed(progress) as feed:
            while progress.step < steps and not decision.stop_reason:
                progress, record = self._step(progress, feed)
                if self._evaluates(progress.step):
                    record["valid_loss"] = self._evaluate(progress.step)
                decision = self._decide(progress.step)
                if self.world.leads:
                    self.folder.metrics.append(record | {"peak_memory": decision.peak_memory})
                if decision.save and progress.step < steps and not decision.stop_reason:
                    self._save(progress)
        if progress.step != saved_step:
            self._save(progress, final=True)
        self._finish(progress.step, decision.stop_reason if progress.step < steps else None)
        return progress

    def _feed(self, since: Progress) -> AbstractContextManager[Iterator[list[MicroBatch]]]:
        if not self.engine.reads_data:
            return nullcontext(repeat([]))
        first, stop = since.step + 1, self.config.train.steps + 1
        return closing(Prefetcher(lambda step: self.batches.for_step(step, since), first, stop))

    def _step(self, before: Progress, feed: Iterator[list[MicroBatch]]) -> tuple[Progress, dict[str, Any]]:
        step, train = before.step + 1, self.config.train
        rate, began = learning_rate(self.config.optimizer, step, train.steps), time.perf_counter()
        micro_batches = next(feed)
        fetched = time.perf_counter()
        result = self.engine.step(micro_batches, rate)
        seconds = time.perf_counter() - began
        progress = Progress(
            step=step,
            updates=before.updates + result.applied,
            samples=before.samples + train.global_batch,
            tokens=before.tokens + result.tokens,
        )
        self._report(step, result, seconds)
        record = {"step": step, "loss": result.loss, "grad_norm": result.grad_norm, "lr": rate}
        record |= {"tokens": progress.tokens, "step_seconds": seconds, "data_seconds": fetched - began}
        record["tokens_per_second"] = result.tokens / seconds
        if self.peak_flops:
            flops = 3 * model_flops(self.engine.spec) * train.global_batch * self.engine.spec.seq_len
            record["mfu"] = flops / (seconds * self.peak_flops * self.world.size)
        return progress, record

    def _report(self, step: int, result: StepResult, seconds: float) -> None:
        steps = self.config.train.steps
        self.pace = seconds if self.pace is None else self.pace + _PACE_SMOOTHING * (seconds - self.pace)
        self.console.progress(step, steps, result.loss, result.tokens / self.pace, (steps - step) * self.pace)
        if not result.applied and self.world.leads:
            self.console.warn(f"step {step}: the gradient is not finite, so no weight was changed")
            self.folder.event("skip", step)

    def _evaluates(self, step: int) -> bool:
        train = self.config.train
        due = step == train.steps or (train.eval_every > 0 and step % train.eval_every == 0)
        return due and self.batches.held_out_count > 0

    def _evaluate(self, step: int) -> float:
        loss = self.engine.evaluate(self.batches.held_out(), self.batches.held_out_count)
        self.console.say(f"step {step}: held-out loss {loss:.4f}")
        return loss

    def _decide(self, step: int) -> Decision:
        """One small collective a step carries everything that ranks must act on together."""
        checkpoint, reason = self.config.checkpoint, self.stop.reason or self._reason_to_stop(step)
        minutes = (time.monotonic() - self.last_save) / 60
        save = checkpoint.every_minutes is not None and minutes >= checkpoint.every_minutes
        save |= any(step % every == 0 for every in (checkpoint.every, checkpoint.keep_every) if every)
        memory = devices.peak_memory(self.engine.compute.device)
        stop, save_due, save_failed, memory = self.world.max(
            [reason is not None, save, self.saver.failed, memory]
        )
        if save_failed:
            self.saver.wait()
        if stop:
            reason = next(filter(None, self.world.all_gather(reason)))
        return Decision(reason, bool(save_due), memory)

    def _reason_to_stop(self, step: int) -> str | None:
        train = self.config.train
        if train.stop_after is not None and step >= train.stop_after:
            return "train.stop_after"
        if train.stop_minutes is not None and time.monotonic() - self.started >= 60 * train.stop_minutes:
            return "train.stop_minutes"
        return "the STOP file" if self.world.leads and self.folder.stop_file.exists() else None

    def _save(self, progress: Progress, final: bool = False) -> None:
        # A checkpoint must never be ahead of the log on disk: its steps would not be logged again.
        self.folder.metrics.sync()
        self.saver.save(progress, final)
        self.last_save = time.monotonic()

    def _finish(self, step: int, stop_reason: str | None) -> None:
        self.console.close()
        if not self.world.leads:
            return
        self.folder.stop_file.unlink(missing_ok=True)
        if stop_reason is None:
            self.folder.event("end", step)
            self.console.say(f"done: all {step} steps are trained and saved in {self.folder.path}")
            return
        self.folder.event("stop", step, reason=stop_reason)
        advice = (
            "raise or remove it to go on" if stop_reason == "train.stop_after" else "the same command goes on"
        )
        self.console.say(f"stopped at step {step} by {stop_reason}; {advice}")
