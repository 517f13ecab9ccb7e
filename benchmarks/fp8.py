"""Trains one deep model in bf16 and in FP8 from the same seeds, and compares the losses at the end."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.runs import logged, print_table, train

_LAST_STEPS = 100


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.fp8", description=__doc__)
    parser.add_argument("--layers", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--hidden", type=int, default=64, help="a multiple of 64; default: %(default)s")
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=8, help="sequences of 64 bytes; default: %(default)s")
    parser.add_argument("--seeds", type=int, default=3, help="default: %(default)s")
    parser.add_argument("--out", type=Path, help="keep the runs here, and go on with those that it holds")
    args = parser.parse_args()
    settings = {
        "model.layers": args.layers,
        "model.hidden": args.hidden,
        "data.valid": 0.05,
        "data.valid_samples": 512,
        "train.steps": args.steps,
        "train.global_batch": args.batch,
        "train.micro_batch": args.batch,
        "train.eval_every": 0,
    }
    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        for seed in range(args.seeds):
            losses = []
            for precision in ("bf16", "fp8"):
                folder = (args.out or Path(temporary)) / f"{precision}-{seed}"
                train(folder, settings | {"run.seed": seed, "train.precision": precision}, "tiny")
                steps = logged(folder)
                last = statistics.fmean(step["loss"] for step in steps[-_LAST_STEPS:])
                losses.append((steps[-1]["valid_loss"], last))
            row = [str(seed)]
            for bf16, fp8 in zip(*losses, strict=True):
                row += [f"{bf16:.4f}", f"{fp8:.4f}", f"{fp8 - bf16:+.4f}"]
            rows.append(row)
    names = "validation loss", f"training loss of the last {_LAST_STEPS} steps"
    print_table(["seed", *(each for name in names for each in (f"{name}, bf16", "FP8", "difference"))], rows)


if __name__ == "__main__":
    main()
