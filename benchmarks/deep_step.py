"""A step through the engine beside the same model in a bare PyTorch loop, and the time to start.

python benchmarks/deep_step.py [key=value ...]
"""

import gc
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path

import torch
import torch.nn.functional as F

from megadeep.config.loading import load_config
from megadeep.model.whole import Transformer
from megadeep.train.console import Console
from megadeep.train.devices import choose_device, join_world
from megadeep.train.environment import Launch
from megadeep.train.inputs import checked_inputs

SHAPE = ["model.layers=1000", "model.hidden=32", "train.global_batch=8", "train.micro_batch=8"]
ROUNDS, WARM_UP, RATE = 15, 2, 1e-4


def start_up_seconds(overrides: list[str], folder: Path) -> float:
    """From typing the command to the beginning of its first step."""
    began, metrics = time.perf_counter(), folder / "metrics.jsonl"
    command = [sys.executable, "-m", "megadeep", "train", "tiny", *overrides, "train.stop_after=1"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while not (metrics.exists() and metrics.stat().st_size):
            if job.poll():
                sys.exit(job.returncode)
            time.sleep(0.02)
        elapsed = time.perf_counter() - began
    return elapsed - json.loads(metrics.read_text())["step_seconds"]


def contenders(overrides: list[str]) -> dict[str, Callable[[], float]]:
    """Each takes one step from the same weights and data, and returns the loss."""
    config = load_config("tiny", overrides)
    device = choose_device(config.run.device, Launch())
    world = join_world(Launch(), device)
    with redirect_stdout(sys.stderr):
        from megadeep.train.job import Job

        job = Job(config, *checked_inputs(config, 1), device, world, Console(leads=False))
    batches = job.batches.for_step(1, 0)
    model = Transformer(job.engine.spec)
    model.initialise(config.run.seed)
    adam = torch.optim.AdamW(model.to(device).parameters(), lr=RATE, fused=True)

    def bare() -> float:
        """It does not even clip."""
        adam.zero_grad()
        total = torch.zeros((), device=device)
        for inputs, targets in batches:
            logits = model(inputs.tokens.to(device))
            loss = F.cross_entropy(logits.flatten(0, 1), targets.to(device).flatten()) / len(batches)
            loss.backward()
            total += loss.detach()
        adam.step()
        return total.item()

    return {"engine": lambda: job.engine.step(batches, RATE).loss, "bare loop": bare}


def main() -> None:
    overrides = [*SHAPE, "train.precision=fp32", *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as folder:
        start_up = start_up_seconds([*overrides, f"run.dir={folder}/timed"], Path(folder, "timed"))
        steps = contenders([*overrides, f"run.dir={folder}/unused"])
    torch.testing.assert_close(*(step() for step in steps.values()), rtol=1e-4, atol=0)
    gc.freeze()  # As `train` does; both sides gain from it.
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(WARM_UP + ROUNDS):
        for name, step in steps.items():
            began = time.perf_counter()
            step()
            seconds[name].append(time.perf_counter() - began)
    medians = {name: statistics.median(times[WARM_UP:]) for name, times in seconds.items()}
    for name, times in seconds.items():
        spread = f"{min(times[WARM_UP:]):.3f} to {max(times[WARM_UP:]):.3f}"
        print(f"{name:<10} {medians[name]:.3f} s a step ({spread})")
    print(f"engine / bare loop: {medians['engine'] / medians['bare loop']:.2f}; start-up {start_up:.1f} s")


if __name__ == "__main__":
    main()
