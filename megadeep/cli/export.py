"""`megadeep export`."""

import argparse
import signal
import sys
from pathlib import Path

from megadeep.cli.output import warn
from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", metavar="CKPT", help="a checkpoint, or a run folder for its newest")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument("--format", choices=["safetensors"], default="safetensors")
    parser.add_argument("--optimizer", action="store_true", help="also write Adam's moments")


def run(args: argparse.Namespace) -> None:
    from megadeep.checkpoint.reader import Checkpoint
    from megadeep.checkpoint.store import candidates, use_newest_whole
    from megadeep.export.tensors import export_safetensors
    from megadeep.parallel.world import World

    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that it cleans up
    out = Path(args.out).expanduser().resolve()

    def export(checkpoint: Checkpoint) -> None:
        export_safetensors(checkpoint, out, args.optimizer)
        print(printable(f"exported {checkpoint.folder} to {out}"))

    use_newest_whole(candidates(args.checkpoint), export, warn, World())
