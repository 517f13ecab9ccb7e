"""The step loop: train, judge, evaluate, decide together, log, save."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import asdict, dataclass, field
from itertools import repeat
from typing import NamedTuple

from torch.profiler import record_function

from megadeep.checkpoint.manifest import Progress
from megadeep.checkpoint.saver import Saver
from megadeep.config.whole import Config
from megadeep.data import Prefetcher
from megadeep.engine.engine import Engine
from megadeep.model.stage import MicroBatch
from megadeep.monitor.spikes import Spike, SpikeWatch
from megadeep.monitor.time_shares import DATA_WAIT
from megadeep.optim.lr_schedule import learning_rate
from megadeep.parallel.world import World
from megadeep.runtime.device import peak_memory
from megadeep.runtime.stopping import StopRequest
from megadeep.train.batches import Batches
from megadeep.train.profiler import Profiler
from megadeep.train.recovery import Recovery
from megadeep.train.resume import Restored
from megadeep.train.run_folder import RunFolder
from megadeep.train.step_log import Step, StepLog

_AUDIT_EVERY = 100


class Decision(NamedTuple):
    """The same on all ranks."""

    spike: Spike | None
    stop_reason: str | None
    save: bool
    peak_memory: int


class Ending(NamedTuple):
    step: int
    stop_reason: str | None


@dataclass
class Loop:
    config: Config
    engine: Engine
    batches: Batches
    saver: Saver
    watch: SpikeWatch
    recovery: Recovery
    log: StepLog
    profiler: Profiler
    folder: RunFolder
    world: World
    stop: StopRequest
    started: float  # on the monotonic clock
    on_progress: Callable[[], None]
    last_save: float = field(default_factory=time.monotonic)

    def run(self, restored: Restored) -> Ending:
        outcome: Restored | Ending = restored
        while isinstance(outcome, Restored):
            outcome = self._train_from(outcome)
        return outcome

    def _train_from(self, restored: Restored) -> Restored | Ending:
        """Until the end, a stop, or a rollback, whose state it returns."""
        steps, progress = self.config.train.steps, restored.progress
        if self.world.leads:
            self.log.trackers.start(progress.step)
        decision = self._decide(progress.step, None)
        with self._feed(progress) as feed:
            while progress.step < steps and not decision.stop_reason:
                self.on_progress()
                with self.profiler.tracing(progress.step + 1):
                    step = self._step(progress, feed)
                progress = step.progress
                spike = self.watch.observe(progress.step, step.result.loss, step.result.grad_norm)
                valid_loss = self._evaluate_if_due(progress.step)
                decision = self._decide(progress.step, spike)
                if self.world.leads:
                    self.log.write(step, valid_loss, decision.peak_memory)
                if decision.spike and (rolled_back := self.recovery.answer(decision.spike, progress)):
                    return rolled_back
                if decision.save and progress.step < steps and not decision.stop_reason:
                    self._save(progress)
                elif _is_due(progress.step, _AUDIT_EVERY):
                    self.engine.audit(self.world)
                if progress.step == restored.progress.step + 1 and self._saves_on_the_way():
                    self.saver.prepare()
        if progress.step > restored.progress.step or restored.kind != "resume":
            self._save(progress, final=True)
        return Ending(progress.step, decision.stop_reason if progress.step < steps else None)

    def _feed(self, since: Progress) -> AbstractContextManager[Iterator[list[MicroBatch]]]:
        if not self.engine.reads_data:
            return nullcontext(repeat([]))
        train = self.config.train

        def fetch(step: int) -> list[MicroBatch]:
            first = self.watch.first_sample(since.samples, train.global_batch, later=step - since.step - 1)
            return self.batches.for_step(step, first)

        return closing(Prefetcher(fetch, since.step + 1, train.steps + 1))

    def _step(self, before: Progress, feed: Iterator[list[MicroBatch]]) -> Step:
        step, train = before.step + 1, self.config.train
        rate, began = learning_rate(self.config.optimizer, step, train.steps), time.perf_counter()
        with record_function(DATA_WAIT):
            micro_batches = next(feed)
        fetched = time.perf_counter()
        result = self.engine.step(micro_batches, rate, _is_due(step, self.config.monitor.layers_every))
        progress = Progress(
            step=step,
            updates=before.updates + (result.fault is None),
            samples=self.watch.first_sample(before.samples, train.global_batch) + train.global_batch,
            tokens=before.tokens + result.tokens,
        )
        return Step(progress, result, rate, time.perf_counter() - began, fetched - began)

    def _evaluate_if_due(self, step: int) -> float | None:
        train, count = self.config.train, self.batches.held_out_count
        due = step == train.steps or _is_due(step, train.eval_every)
        return self.engine.evaluate(self.batches.held_out(), count) if due and count else None

    def _decide(self, step: int, spike: Spike | None) -> Decision:
        """One small collective a step carries everything that ranks must act on together."""
        checkpoint, reason = self.config.checkpoint, self.stop.reason or self._reason_to_stop(step)
        minutes = (time.monotonic() - self.last_save) / 60
        save = checkpoint.every_minutes is not None and minutes >= checkpoint.every_minutes
        save |= _is_due(step, checkpoint.every) or _is_due(step, checkpoint.keep_every)
        memory = peak_memory(self.engine.compute.device)
        flags = [spike is not None, reason is not None, save, self.saver.failed, memory]
        spiked, stopping, saving, save_failed, memory = self.world.max(flags)
        if save_failed:
            self.saver.wait()
        if spiked:
            spike = next(filter(None, self.world.all_gather(spike)))
        if stopping:
            reason = next(filter(None, self.world.all_gather(reason)))
        return Decision(spike, reason, bool(saving), memory)

    def _reason_to_stop(self, step: int) -> str | None:
        train = self.config.train
        if train.stop_after is not None and step >= train.stop_after:
            return "train.stop_after"
        if train.stop_minutes is not None and time.monotonic() - self.started >= 60 * train.stop_minutes:
            return "train.stop_minutes"
        return "the STOP file" if self.world.leads and self.folder.stop_file.exists() else None

    def _saves_on_the_way(self) -> bool:
        checkpoint = self.config.checkpoint
        periods = filter(None, (checkpoint.every, checkpoint.keep_every))
        return bool(checkpoint.every_minutes) or any(every < self.config.train.steps for every in periods)

    def _save(self, progress: Progress, final: bool = False) -> None:
        self.engine.audit(self.world)
        # A checkpoint must never be ahead of the logs on disk: its steps would not be logged again.
        self.folder.sync()
        self.saver.save(progress, asdict(self.watch), final)
        self.last_save = time.monotonic()


def _is_due(step: int, every: int | None) -> bool:
    return step % every == 0 if every else False
