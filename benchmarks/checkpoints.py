"""The pause per save beside DeepSpeed's own, loads across layouts, size, and growth with depth.

    python -m benchmarks.checkpoints [FOLDER]

It runs CPU ranks through the tests' launcher, takes about 10 GB of memory, and writes 8 GB under FOLDER.
"""

import argparse
import io
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from megadeep.checkpoint.manifest import Progress
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.saver import Saver
from megadeep.checkpoint.store import Store
from megadeep.config.whole import Config
from megadeep.world import World
from tests.ranks import on_ranks
from tests.runs import build_phase, layout, small_config

WIDE = {"model.layers": 16, "model.hidden": 1024, "model.heads": 16}
WIDE |= {"train.precision": "bf16", "checkpoint.keep": 1}
LAYOUTS = {"pipeline 2": layout(pipeline=2), "tensor 2": layout(tensor=2), "data 2": layout(data=2)}
ROUNDS = 3
_RUN_ID = "benchmark"


class Rig:
    """A rank's training state, with the ways to save and load it."""

    def __init__(self, world: World, config: Config) -> None:
        with redirect_stdout(io.StringIO()):
            self.job = job = build_phase(world, config)
        Path(config.run.dir).mkdir(parents=True, exist_ok=True)
        self.world, self.step = world, job.plan.progress.step
        store, shards = Store(Path(config.run.dir), [_RUN_ID]), job.engine.optimizer_shards
        self.saver = Saver(store, config.checkpoint, shards, None, world, lambda _: store.prune(1, ()))

    def seconds(self, action: Callable[[], object]) -> float:
        """Until the slowest rank is done."""
        self.world.barrier()
        began = time.perf_counter()
        action()
        return max(self.world.all_gather(time.perf_counter() - began))

    def save(self, final: bool = False) -> None:
        self.step += 1
        ids = {"run_id": _RUN_ID, "checkpoint_id": str(self.step)}
        self.saver.save(
            Progress(step=self.step).model_dump() | self.job.record.model_dump(mode="json") | ids, final
        )

    def load(self, run: Path) -> None:
        Checkpoint(next(run.glob("checkpoints/step-*"))).fill(self.job.engine.optimizer_shards)


def deepspeed_engine(rig: Rig) -> Any:
    """A stock engine with ZeRO-1 and as much state as the rank has, in a few flat tensors."""
    import deepspeed

    ours = rig.job.engine
    flats = nn.ParameterList(held.weights.bfloat16().clone() for held in ours.optimizer.memory)
    settings = {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 1},
    }
    with redirect_stdout(io.StringIO()):
        engine, *_ = deepspeed.initialize(
            model=flats, optimizer=torch.optim.AdamW(flats), mpu=ours.pipeline.module.mpu(), config=settings
        )
        engine.backward(sum(flat.sum() for flat in flats))
        engine.step()  # It makes the moments.
    return engine


def pauses(world: World, config: Config) -> tuple[list[float], list[float]]:
    rig, theirs_folder = Rig(world, config), Path(config.run.dir, "deepspeed")
    peer, ours, theirs = deepspeed_engine(rig), [], []
    rig.saver.prepare()  # As `train` does after its first step.
    rig.saver.wait()
    for _ in range(ROUNDS):
        ours.append(rig.seconds(rig.save))
        rig.saver.wait()
        theirs.append(rig.seconds(partial(peer.save_checkpoint, str(theirs_folder))))
        world.on_leader(lambda: shutil.rmtree(theirs_folder))
    return ours, theirs


def save_once(world: World, config: Config) -> None:
    Rig(world, config).save(final=True)


def loads(world: World, config: Config, runs: dict[str, Path]) -> dict[str, float]:
    rig = Rig(world, config)
    rounds = [[rig.seconds(partial(rig.load, run)) for run in runs.values()] for _ in range(ROUNDS)]
    return dict(zip(runs, map(statistics.median, zip(*rounds, strict=True)), strict=True))


def save_and_load(world: World, config: Config) -> tuple[float, float]:
    rig = Rig(world, config)
    save = statistics.median(rig.seconds(partial(rig.save, final=True)) for _ in range(ROUNDS))
    return save, statistics.median(
        rig.seconds(partial(rig.load, Path(config.run.dir))) for _ in range(ROUNDS)
    )


def report(root: Path) -> None:
    runs = {name: root / name for name in LAYOUTS}
    first, *others = LAYOUTS
    ours, theirs = on_ranks(2, pauses, small_config(runs[first], WIDE, LAYOUTS[first]), timeout=900)[0]
    peer, later = statistics.median(theirs), statistics.median(ours[1:])
    print(
        f"DeepSpeed's save_checkpoint pauses {peer:.2f} s; ours {later:.2f} s ({later / peer:.0%}),", end=" "
    )
    print(f"the first time {ours[0]:.2f} s ({ours[0] / peer:.0%})")
    for name in others:
        on_ranks(2, save_once, small_config(runs[name], WIDE, LAYOUTS[name]), timeout=900)
    for name, run in runs.items():
        folder = next(run.glob("checkpoints/step-*"))
        parameters = Checkpoint(folder).manifest.parameters
        size = sum(file.stat().st_size for file in folder.iterdir())
        seconds = on_ranks(2, loads, small_config(root / "new", WIDE, LAYOUTS[name]), runs, timeout=900)[0]
        across = ", ".join(
            f"from {other} {seconds[other] / seconds[name]:.2f}×" for other in runs if other != name
        )
        print(f"{name}: {size / parameters:.4f} bytes for each of {parameters:,} parameters")
        print(f"  loads its own in {seconds[name]:.2f} s, {across}")
    for layers in (250, 1000, 4000):
        config = small_config(root / str(layers), {"model.layers": layers, "checkpoint.keep": 1})
        save, load = on_ranks(1, save_and_load, config, timeout=900)[0]
        per_tensor = 1e6 / (16 * layers + 2)
        print(f"{layers} layers: save {save:.2f} s ({save * per_tensor:.0f} µs a tensor),", end=" ")
        print(f"load {load:.2f} s ({load * per_tensor:.0f} µs a tensor)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as scratch:
        report(Path(scratch))
