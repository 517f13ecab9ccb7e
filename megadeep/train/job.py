"""One start of a run on one rank: its parts are built here, and handed to the loop."""

import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path

from megadeep.checkpoint.manifest import RunRecord
from megadeep.checkpoint.saver import Saved, Saver
from megadeep.checkpoint.store import Store
from megadeep.config.whole import Config
from megadeep.data import Data
from megadeep.engine.engine import Engine
from megadeep.garbage import sparing_older_objects
from megadeep.model.cuts import model_flops
from megadeep.model.spec import ModelSpec
from megadeep.monitor.plateau import PlateauWatch
from megadeep.monitor.trackers import Trackers
from megadeep.parallel.layout import Layout
from megadeep.parallel.world import World
from megadeep.runtime.compute import choose_compute
from megadeep.runtime.console import Console
from megadeep.runtime.device import peak_flops
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import outlast_heartbeat
from megadeep.runtime.stopping import StopRequest
from megadeep.train import banner
from megadeep.train.batches import Batches
from megadeep.train.inputs import vocabulary_of
from megadeep.train.loop import Ending, Loop
from megadeep.train.memory_check import fit_warning
from megadeep.train.profiler import Profiler
from megadeep.train.recovery import Recovery
from megadeep.train.resume import (
    Restored,
    ResumeSource,
    find_resume_source,
    record_resume,
    refuse_unfit,
    restore,
)
from megadeep.train.run_folder import RunFolder
from megadeep.train.step_log import StepLog
from megadeep.version import __version__


class Job:
    """All ranks build it together. It then holds the state to train from, and has changed no file yet."""

    def __init__(
        self, config: Config, layout: Layout, data: Data, launch: Launch, world: World, console: Console
    ) -> None:
        self.config, self.layout, self.data, self.world, self.console = config, layout, data, world, console
        self.store = Store(Path(config.run.dir))
        spec = ModelSpec(config.model, vocabulary_of(data), config.data.seq_len)
        self.record = RunRecord(
            megadeep=__version__,
            config=config.model_dump(mode="json"),
            layout=asdict(layout),
            vocabulary=spec.vocabulary,
            tokenizer=data.tokenizer.to_json(),
            data=data.identity,
        )
        origin = world.on_leader(lambda: find_resume_source(self.store, config.train))
        world.on_leader(lambda: refuse_unfit(origin, self.record))
        compute = choose_compute(config, launch, world, console.warn)
        if warning := fit_warning(config, spec, layout, compute.device, world):
            console.warn(warning)
        self.engine = Engine(spec, layout, config.parallel, config.train, config.optimizer, compute)
        outlast_heartbeat(config.run)
        share = self.engine.data_rank, layout.data
        self.batches = Batches(data, config.train, config.run.seed, *share, self.engine.least_micro_batches)
        self.restored = self.load(origin)

    def load(self, origin: ResumeSource) -> Restored:
        if origin.kind == "seed":
            self.engine.initialise(self.config.run.seed)
            return Restored()
        restored = restore(origin, self.record, self.engine.optimizer_shards, self.world, self.console)
        self.engine.adopt_optimizer_shards(restored.progress.updates)
        return restored

    def train(
        self,
        folder: RunFolder,
        stop: StopRequest,
        started: float | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        owned = [shard for held in self.engine.optimizer_shards if held.primary for shard, _ in held.shards]
        parameters = sum(self.world.all_gather(sum(len(shard.span) for shard in owned)))
        self.world.on_leader(lambda: self._open(folder, parameters))
        loop = self._build_loop(folder, stop, time.monotonic() if started is None else started, on_progress)
        with sparing_older_objects(), closing(loop.log.trackers):
            ending = loop.run(self.restored)
        self.console.close()
        self.world.on_leader(lambda: self._close(folder, ending))

    def _build_loop(
        self, folder: RunFolder, stop: StopRequest, started: float, on_progress: Callable[[], None]
    ) -> Loop:
        config, engine, world, watch = self.config, self.engine, self.world, self.restored.watch
        definition, on_saved = self.data.tokenizer.definition, partial(self._on_saved, folder)
        saver = Saver(
            self.store, config.checkpoint, engine.optimizer_shards, self.record, definition, world, on_saved
        )
        recovery = Recovery(
            config, watch, self.restored.origin, self.load, saver, folder, self.console, world
        )
        flops = 3 * model_flops(engine.spec) * config.train.global_batch * config.data.seq_len
        peak = peak_flops(engine.compute.device, engine.compute.dtype)
        at_peak = flops / (peak * world.size) if peak else None
        trackers = Trackers(config.monitor, folder.path, self.record.config, self.console.warn)
        plateau = PlateauWatch(self.batches.unigram_entropy)
        log = StepLog(folder, self.console, config.train.steps, at_peak, plateau, trackers)
        profiler = Profiler(config.train.profile, folder, engine.compute.device, world, self.console)
        parts = self.batches, saver, watch, recovery, log, profiler, folder
        return Loop(config, engine, *parts, world, stop, started, on_progress)

    def _open(self, folder: RunFolder, parameters: int) -> None:
        config, compute, progress = self.config, self.engine.compute, self.restored.progress
        model, say = config.model, self.console.say
        stages = banner.stage_summaries(self.engine.plans, model)
        factors = self.engine.lr_multipliers
        depth = "+".join(str(stack.layers) for stack in model.stacks)
        shape = f"{depth} layers × {model.hidden}"
        say(f"model: {model.residual} {model.arch}, {shape}, {parameters:,} parameters")
        say(f"ranks: {self.layout.ranks} ({self.layout}) on {compute.device.type} in {compute.precision}")
        for summary in stages:
            say(banner.stage_line(summary))
        for line in compute.describe(config):
            say(line)
        say(f"optimizer: {self.engine.optimizer_description}")
        say("rate factors: " + ", ".join(f"{name} {factor:.3g}" for name, factor in factors.items()))
        samples = progress.samples + (config.train.steps - progress.step) * config.train.global_batch
        for line in self.data.describe(samples):
            say(line)
        self.store.remove_leftovers()
        record_resume(self.restored, self.store, folder, self.console)
        folder.write_config(config)
        folder.event(
            "start",
            progress.step,
            version=__version__,
            ranks=self.layout.ranks,
            layout=asdict(self.layout),
            **compute.facts(config),
            parameters=parameters,
            optimizer=self.engine.optimizer_description,
            lr_multipliers=factors,
            stages=stages,
        )

    def _on_saved(self, folder: RunFolder, saved: Saved) -> None:
        details = {"mode": saved.mode, "pause_seconds": saved.pause_seconds, "seconds": saved.seconds}
        folder.event("save", saved.step, checkpoint=str(saved.path), **details)
        how = f"; training paused {saved.pause_seconds:.2f} s" if saved.mode == "background" else ", streamed"
        self.console.say(f"saved {saved.path} in {saved.seconds:.1f} s{how}")

    def _close(self, folder: RunFolder, ending: Ending) -> None:
        step, reason = ending
        folder.remove_stop_file()
        if reason is None:
            folder.event("end", step)
            self.console.say(f"done: all {step} steps are trained and saved in {folder.path}")
            return
        folder.event("stop", step, reason=reason)
        advice = "raise or remove it to go on" if reason == "train.stop_after" else "the same command goes on"
        self.console.say(f"stopped at step {step} by {reason}; {advice}")
