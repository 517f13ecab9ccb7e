"""What grows with depth, and what watching a run costs.

python -m benchmarks.scale [layers] [monitoring] [report]
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.runs import MEGADEEP, PUBLISHED, Settings, events, logged, print_table, train, words
from megadeep.report.logs import SIGNALS

DEEP = {"model.hidden": 32, "model.heads": 2, "data.seq_len": 16, "data.valid": 0, "parallel.pipeline": 2}
DEEP |= {"train.global_batch": 4, "train.micro_batch": 2, "train.steps": 5}


def start_up_seconds(folder: Path, settings: Settings) -> float:
    """Trains, and returns the time from the command to the beginning of its first step."""
    began, done = time.perf_counter(), len(logged(folder))
    command = [*MEGADEEP, "train", PUBLISHED, *words(settings | {"run.dir": folder})]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as job:
        while len(logged(folder)) == done and job.poll() is None:
            time.sleep(0.05)
        elapsed = time.perf_counter() - began
    if job.returncode:
        sys.exit(job.returncode)
    return elapsed - logged(folder)[done]["step_seconds"]


def layers(root: Path) -> None:
    columns = []
    for count in (1000, 10_000):
        folder, settings = root / str(count), DEEP | {"model.layers": count}
        first = start_up_seconds(folder, settings | {"train.stop_after": 4})
        resumed, lines = start_up_seconds(folder, settings), logged(folder)
        step = statistics.median(line["step_seconds"] for line in lines[1:4])
        save = min(event["seconds"] for event in events(folder, "save"))
        columns.append([first, resumed, step, save, max(line["peak_memory"] for line in lines) / 1e9])
    names = ["start-up, s", "start-up with a resume, s", "step, s", "save, s", "largest rank, GB"]
    rows = [
        [name, f"{a:.2f}", f"{b:.2f}", f"{b / a:.1f}×"] for name, a, b in zip(names, *columns, strict=True)
    ]
    print_table(["on 2 stages", "1,000 layers", "10,000 layers", "growth"], rows)


def monitoring(root: Path) -> None:
    """Each part is timed where it runs; two whole runs differ by more than 1% by chance."""
    from megadeep.monitor.spikes import SpikeWatch
    from megadeep.train.run_folder import JsonLines

    settings = {"model.layers": 1000, "model.hidden": 32, "train.global_batch": 8, "train.micro_batch": 8}
    train(root, settings | {"train.steps": 14, "monitor.layers_every": 2, "data.valid": 0})
    seconds = [line["step_seconds"] for line in logged(root)[2:]]
    plain, monitored = statistics.median(seconds[::2]), statistics.median(seconds[1::2])
    rows, watch = logged(root, "layers")[:1000], SpikeWatch()
    watch.begin(0, 3.0)
    began = time.perf_counter()
    JsonLines(root / "again.jsonl").append(*rows)
    for step in range(100):
        watch.judge(step, 3 + random.random() / 10, 1 + random.random(), step, lambda: 3.0)
    extra = monitored - plain + time.perf_counter() - began
    row = ["1,000 layers", f"{plain:.2f}", f"{monitored:.2f}", f"{extra / (100 * plain):.2%}"]
    print_table(["", "a step, s", "a monitored step, s", "cost at the defaults"], [row])


def report(root: Path) -> None:
    """A million steps of 1,000 layers, monitored at the default: 2 GB of logs."""
    with open(root / "metrics.jsonl", "w") as file:
        for step in range(1, 1_000_001):
            names = ("loss", "grad_norm", "lr", "step_seconds", "data_seconds", "tokens_per_second")
            print(json.dumps({"step": step} | dict.fromkeys(names, random.random())), file=file)
    rows = [
        {"stack": "decoder", "layer": n} | {name: random.random() for name in SIGNALS} for n in range(1000)
    ]
    lines = "".join(json.dumps({"step": "STEP"} | row) + "\n" for row in rows)
    with open(root / "layers.jsonl", "w") as file:
        file.writelines(lines.replace('"STEP"', str(step)) for step in range(100, 1_000_001, 100))
    began = time.perf_counter()
    subprocess.run([*MEGADEEP, "report", root, "--out", root / "page.html"], check=True, capture_output=True)
    row = [f"{time.perf_counter() - began:.1f}", f"{(root / 'page.html').stat().st_size / 1e6:.1f}"]
    print_table(["report, s", "page, MB"], [row])


if __name__ == "__main__":
    studies = {study.__name__: study for study in (layers, monitoring, report)}
    for name in sys.argv[1:] or studies:
        with tempfile.TemporaryDirectory() as folder:
            studies[name](Path(folder))
