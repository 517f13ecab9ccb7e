"""A step under each pipeline schedule. The runs take turns, so that they meet the same machine.

python -m benchmarks.schedules [--rounds N] [--steps N] [key=value ...]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.runs import MEGADEEP, PUBLISHED, Settings, logged, print_table, words
from benchmarks.turns import Contender, take_turns

# 2 pipeline ranks and 4 micro-batches. The layers divide evenly over 2, 4 and 8 stages.
MODEL: Settings = {
    "model.layers": 16,
    "model.hidden": 256,
    "model.heads": 4,
    "data.seq_len": 128,
    "parallel.pipeline": 2,
    "train.global_batch": 16,
    "train.micro_batch": 4,
    "train.precision": "fp32",
    "train.steps": 10**6,
    "train.eval_every": 0,
    "monitor.layers_every": 0,
}
SCHEDULES: dict[str, Settings] = {
    "1f1b": {"parallel.schedule": "1f1b"},
    "interleaved, 4 chunks": {"parallel.schedule": "interleaved", "parallel.chunks": 4},
    "zero-bubble, 2 chunks": {"parallel.schedule": "zero-bubble", "parallel.chunks": 2},
    "zero-bubble, 4 chunks": {"parallel.schedule": "zero-bubble", "parallel.chunks": 4},
}


def contender(name: str, folder: Path, changes: list[str]) -> Contender:
    settings = words(MODEL | SCHEDULES[name] | {"run.dir": folder})
    return Contender(name, folder, [([*MEGADEEP, "train", PUBLISHED, *settings, *changes], {})])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=3, help="timed in each round")
    parser.add_argument("changes", nargs="*", metavar="key=value", help="settings for all runs")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        runs = [contender(name, Path(root, str(n)), arguments.changes) for n, name in enumerate(SCHEDULES)]
        take_turns(runs, arguments.rounds, arguments.steps)
        losses = [logged(run.folder)[arguments.rounds * arguments.steps]["loss"] for run in runs]
    rows = [
        [run.name, str(run), f"{1 - run.median / runs[0].median:.1%}", f"{loss:.5f}"]
        for run, loss in zip(runs, losses, strict=True)
    ]
    print_table(["schedule", "step, s: median (quartiles)", "shorter than 1f1b", "loss at one step"], rows)


if __name__ == "__main__":
    main()
