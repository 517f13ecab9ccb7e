"""What a run does about a spike: go on, stop, or roll back and skip the batches around it."""

from collections.abc import Callable
from dataclasses import dataclass

from megadeep.checkpoint.manifest import Progress
from megadeep.checkpoint.saver import Saver
from megadeep.config.whole import Config
from megadeep.errors import RunError
from megadeep.monitor.spikes import MAX_ATTEMPTS, Spike, SpikeWatch
from megadeep.parallel.world import World
from megadeep.runtime.console import Console
from megadeep.train.resume import Restored, ResumeSource, set_aside_damaged
from megadeep.train.run_folder import RunFolder


@dataclass(frozen=True)
class Recovery:
    config: Config
    watch: SpikeWatch
    start: ResumeSource  # of this job, pinned: another run that it came from may have moved on
    load: Callable[[ResumeSource], Restored]
    saver: Saver
    folder: RunFolder
    console: Console
    world: World

    def answer(self, spike: Spike, progress: Progress) -> Restored | None:
        """The state that training goes on from, or None to go on as it is. All ranks call it together."""
        if self.world.leads:
            self.console.warn(f"spike: {spike}")
            self.folder.event("spike", **spike._asdict())
        if self.config.monitor.on_spike == "ignore":
            return None
        self.saver.wait()
        self.world.on_leader(lambda: self._give_up_if_due(spike))
        self.watch.skip_around(spike, progress.samples, self.config.train.global_batch)
        restored = self.load(self.world.on_leader(self._last_good_state))
        self.watch.rewind(restored.watch)
        self.world.on_leader(lambda: self._record(spike, restored))
        return restored

    def _give_up_if_due(self, spike: Spike) -> None:
        if self.config.monitor.on_spike == "stop":
            diagnosis = "monitor.on_spike=stop"
        elif self.watch.attempts >= MAX_ATTEMPTS:
            diagnosis = (
                f"{MAX_ATTEMPTS} rollbacks did not get past step {self.watch.troubled_step}, so single "
                "batches are not the cause. Lower optimizer.lr, lengthen optimizer.warmup_steps, or look "
                "at layers.jsonl; monitor.on_spike=ignore trains through spikes"
            )
        else:
            return
        store = self.saver.store
        kept = [f"the last good checkpoint is {store.path(step)}" for step in store.steps()[:1]]
        self.folder.event("stop", spike.step, reason="spike", diagnosis=diagnosis)
        raise RunError(f"{spike}: {diagnosis}; {kept[0] if kept else 'the run has no checkpoint'}")

    def _last_good_state(self) -> ResumeSource:
        """Never further back: that would replace checkpoints, and redo their steps under new settings."""
        store = self.saver.store
        saved = [store.path(step) for step in store.steps()]
        return ResumeSource("resume", saved) if saved else self.start

    def _record(self, spike: Spike, restored: Restored) -> None:
        store, step = self.saver.store, restored.progress.step
        set_aside_damaged(restored, store, self.folder, self.console)
        self.folder.rewind(step)
        self.folder.event(
            "rollback", spike.step, to_step=step, attempt=self.watch.attempts, skipped=self.watch.skipped
        )
        count = sum(stop - start for start, stop in self.watch.skipped)
        self.console.warn(f"rolled back to step {step}; the run now skips {count:,} sequences in all")
