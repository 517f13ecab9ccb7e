"""One start of a run on one rank: its parts are built here, and handed to the loop."""

import gc
import time
from dataclasses import asdict
from pathlib import Path

import torch

from megadeep.checkpoint.manifest import Progress, RunRecord
from megadeep.checkpoint.saver import Saved, Saver
from megadeep.checkpoint.store import Store
from megadeep.config.whole import Config
from megadeep.data import Data
from megadeep.engine.engine import Compute, Engine
from megadeep.model.spec import ModelSpec
from megadeep.parallel.layout import Layout
from megadeep.parallel.world import World
from megadeep.train import devices, opening
from megadeep.train.batches import Batches
from megadeep.train.console import Console
from megadeep.train.inputs import vocabulary_of
from megadeep.train.loop import Loop
from megadeep.train.origin import Restored, find_origin, record_origin, restore
from megadeep.train.run_folder import RunFolder
from megadeep.train.stopping import StopRequest
from megadeep.version import __version__


class Job:
    """All ranks build it together. It then holds the state to train from, and has changed no file yet."""

    def __init__(
        self, config: Config, layout: Layout, data: Data, device: torch.device, world: World, console: Console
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
        origin = world.on_leader(lambda: find_origin(self.store, config.train))
        dtype = world.together(lambda: devices.choose_dtype(config.train.precision, device, world))
        self.kernels = world.together(
            lambda: devices.choose_kernels(
                config.run.kernels, config.model, device, dtype, world, console.warn
            )
        )
        compute = Compute(device, dtype, self.kernels.backend)
        self.engine = Engine(spec, layout, config.train, config.optimizer, compute)
        self.batches = Batches(data, config.train, config.run.seed, self.engine.data_rank, layout.data)
        if origin.kind == "seed":
            self.restored = Restored()
            self.engine.initialise(config.run.seed)
        else:
            self.restored = restore(origin, self.record, self.engine.holdings, world, console)
            self.engine.adopt_holdings(self.restored.progress.updates)

    def train(self, folder: RunFolder, stop: StopRequest, started: float | None = None) -> Progress:
        config, world = self.config, self.world
        owned = sum(
            len(shard.span) for held in self.engine.holdings if held.primary for shard, _ in held.shards
        )
        parameters = sum(world.all_gather(owned))
        world.on_leader(lambda: self._open(folder, parameters))
        saver = Saver(
            self.store,
            config.checkpoint,
            self.engine.holdings,
            self.record,
            self.data.tokenizer.definition,
            world,
            on_saved=lambda saved: self._on_saved(saved, folder),
        )
        started = time.monotonic() if started is None else started
        loop = Loop(config, self.engine, self.batches, saver, folder, self.console, world, stop, started)
        # A deep model is a million long-lived objects, which every full collection would walk.
        gc.freeze()
        try:
            return loop.run(self.restored.progress, is_saved=self.restored.kind == "resume")
        finally:
            gc.unfreeze()

    def _open(self, folder: RunFolder, parameters: int) -> None:
        config, compute, progress = self.config, self.engine.compute, self.restored.progress
        model, say = config.model, self.console.say
        precision = "bf16" if compute.dtype == torch.bfloat16 else "fp32"
        stages = opening.stage_summaries(self.engine.plans, model)
        factors = self.engine.rate_factors
        depth = "+".join(str(stack.layers) for stack in model.stacks)
        shape = f"{depth} layers × {model.hidden}"
        say(f"model: {model.residual} {model.arch}, {shape}, {parameters:,} parameters")
        say(f"ranks: {self.layout.ranks} ({self.layout}) on {compute.device.type} in {precision}")
        for summary in stages:
            say(opening.stage_line(summary))
        say(f"kernels: {self.kernels.backend} ({self.kernels.reason}); self-check {self.kernels.self_check}")
        say(f"optimizer: {self.engine.optimizer_description}")
        say("rate factors: " + ", ".join(f"{name} {factor:.3g}" for name, factor in factors.items()))
        samples = progress.samples + (config.train.steps - progress.step) * config.train.global_batch
        for line in self.data.describe(samples):
            say(line)
        self.store.remove_leftovers()
        record_origin(self.restored, self.store, folder, self.console)
        folder.write_config(config)
        folder.event(
            "start",
            progress.step,
            version=__version__,
            ranks=self.layout.ranks,
            layout=asdict(self.layout),
            device=compute.device.type,
            precision=precision,
            parameters=parameters,
            kernels=self.kernels.backend,
            kernels_reason=self.kernels.reason,
            optimizer=self.engine.optimizer_description,
            rate_factors=factors,
            stages=stages,
        )

    def _on_saved(self, saved: Saved, folder: RunFolder) -> None:
        details = {"mode": saved.mode, "pause_seconds": saved.pause_seconds, "seconds": saved.seconds}
        folder.event("save", saved.step, checkpoint=str(saved.path), **details)
        how = f"; training paused {saved.pause_seconds:.2f} s" if saved.mode == "background" else ", streamed"
        self.console.say(f"saved {saved.path} in {saved.seconds:.1f} s{how}")
