"""`megadeep average`."""

import argparse
from pathlib import Path

from megadeep.cli import arguments
from megadeep.cli.output import print_rows, warn
from megadeep.cli.signals import unwinding_on_sigterm
from megadeep.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "checkpoints", metavar="CKPT", nargs="+", help="checkpoints, or run folders for their newest"
    )
    parser.add_argument("--out", required=True, help="a new or empty folder, which becomes the run folder")
    arguments.add_trust_code(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.reader import Checkpoint
    from megadeep.checkpoint.store import candidates
    from megadeep.convert.average import average

    if len(args.checkpoints) < 2:
        raise UserError(
            "give two or more checkpoints; a run keeps several if checkpoint.every is below its steps"
        )
    # A damaged one is an error: an older checkpoint in its place would give another mean.
    checkpoints = [Checkpoint(candidates(name)[0]) for name in args.checkpoints]
    out = Path(args.out).expanduser().resolve()
    with unwinding_on_sigterm():
        latest = average(checkpoints, out, args.trust_code)
    if len({(each.manifest.run_id, len(each.manifest.phases)) for each in checkpoints}) > len(
        {each.manifest.run_id for each in checkpoints}
    ):
        warn("these checkpoints are of different phases of a run; `step-*` includes the end of each phase")
    steps = ", ".join(f"{each.manifest.step:,}" for each in checkpoints)
    print_rows(
        {
            "wrote": str(out),
            "weights": f"the mean of {len(checkpoints)} checkpoints, of steps {steps}",
            "the rest": f"settings, optimizer state and data position of {latest.folder}",
        }
    )
