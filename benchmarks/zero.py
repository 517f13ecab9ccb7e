"""ZeRO's stages on two data ranks: their memory, and stage 3's speed beside FSDP2 and DeepSpeed's ZeRO-3.

    python -m benchmarks.zero [memory] [speed] [--shapes deep wide] [--precisions fp32 bf16]

The state is what a rank's tensors hold of weights, gradients and optimizer state, pools included. Times are
medians, with the quartiles in brackets.
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

from benchmarks.memory import beside_plan, sized
from benchmarks.peers.shape import SHAPES
from benchmarks.runs import events, logged, print_table, run_studies, train
from benchmarks.speed import figures, ours, peer, settings_of
from benchmarks.turns import take_turns
from megadeep.text import byte_size

TWO = {"parallel.data": 2}
SPLITS = {"one process": {}} | {f"stage {stage}": TWO | {"parallel.zero": stage} for stage in (1, 2, 3)}
PEERS = "FSDP2", "FSDP2, compiled", "ZeRO-3", "ZeRO-3, compiled"


def memory(root: Path, args: argparse.Namespace) -> None:
    for precision in args.precisions:
        rows, whole = [], 0
        for name, split in SPLITS.items():
            settings = sized(48, 512, 128, 4, 1) | split | {"train.precision": precision}
            with tempfile.TemporaryDirectory(dir=root) as folder:
                train(Path(folder), settings)
                state = events(Path(folder), "start")[0]["state_bytes"]
                peak = logged(Path(folder))[-1]["peak_memory"]
            whole = whole or state
            rows.append([name, byte_size(state), f"{state / whole:.1%}", *beside_plan(settings, peak)])
        header = [f"48 × 512, {precision}", "state", "of one process's", "planned peak", "measured", "error"]
        print_table(header, rows)


def speed(root: Path, args: argparse.Namespace) -> None:
    print_table(["shape", "precision", "contender", "seconds a step", "over megadeep's", "loss"], [])
    for shape, precision in product(args.shapes, args.precisions):
        folder, split = root / f"{shape} {precision}", {"train.micro_batch": SHAPES[shape].batch // 2}
        contenders = [
            ours("megadeep", folder / "ours", settings_of(shape, precision) | SPLITS["stage 3"] | split)
        ]
        contenders += [peer(name, folder / name, shape, precision, 2) for name in args.peers]
        take_turns(contenders, args.rounds, args.steps)
        for each in contenders:
            print(
                f"| {' | '.join([shape, precision, each.name, *figures(each, contenders[0])])} |", flush=True
            )


STUDIES = {study.__name__: study for study in (memory, speed)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["deep", "wide"])
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed in each round")
    run_studies(parser, STUDIES)


if __name__ == "__main__":
    main()
