"""`megadeep inspect`."""

import argparse
from pathlib import Path
from typing import Any

from megadeep.cli import arguments, inspect_batch, inspect_dataset, inspect_rates
from megadeep.cli.output import print_json, print_rows, warn
from megadeep.errors import UserError
from megadeep.text import byte_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a checkpoint, a run folder, a mirror or a .bin/.idx dataset"
    )
    what = parser.add_mutually_exclusive_group()
    what.add_argument("--verify", action="store_true", help="read and check every byte")
    what.add_argument("--rates", action="store_true", help="list each tensor's learning rate, eps and decay")
    what.add_argument(
        "--batch",
        metavar="STEP",
        type=arguments.whole_number(1),
        help="show what this step of a run trained on",
    )
    parser.add_argument("--trust-code", action="store_true", help="accepted; inspect imports no user's code")
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.config.section import is_url

    if args.batch:
        inspect_batch.run(args.path, args.batch, as_json=args.json)
        return
    if inspect_dataset.is_dataset(args.path):
        if args.rates:
            raise UserError(f"--rates needs a checkpoint or a run folder, and {args.path} is a dataset")
        inspect_dataset.run(args.path, verify=args.verify, as_json=args.json)
        return
    if not is_url(args.path) and not Path(args.path).expanduser().is_dir():
        raise UserError(f"{args.path} is not a checkpoint, a run folder or a .bin/.idx dataset")
    from megadeep.checkpoint.store import candidates, use_newest_whole
    from megadeep.checkpoint.summary import summarise
    from megadeep.world import World

    # A check must fail on damage, so it does not fall back to an older checkpoint.
    paths = candidates(args.path)[: 1 if args.verify else None]
    if args.rates:
        inspect_rates.show(use_newest_whole(paths, lambda checkpoint: checkpoint, warn, World()), args.json)
        return
    summary = use_newest_whole(paths, lambda checkpoint: summarise(checkpoint, args.verify), warn, World())
    if args.json:
        print_json(summary)
    else:
        print_rows(_rows(summary))


def _rows(summary: dict[str, Any]) -> dict[str, str]:
    from megadeep.config.model import ModelConfig

    model = summary["config"]["model"]
    config = ModelConfig.model_validate(model)
    stacks = {
        name: f"{stack['layers']} layers, α {stack['alpha']:.6f}, β {stack['beta']:.6f}"
        for name, stack in summary["stacks"].items()
    }
    versions = f"format {summary['format_version']}, megadeep {summary['megadeep']}"
    return {
        "checkpoint": f"{summary['path']} ({versions})",
        "step": f"{summary['step']:,} ({summary['samples']:,} sequences, {summary['tokens']:,} tokens)",
        "model": f"{model['residual']} {model['arch']}, hidden {model['hidden']}, {model['heads']} heads"
        + f", {model['streams']} streams" * (model["streams"] > 1)
        + config.describe_experts()
        + config.describe_window(),
        **stacks,
        "parameters": f"{summary['parameters']:,} in {summary['tensors']:,} tensors"
        + f", {summary['active_parameters']:,} of them active for a token" * bool(model["experts"]),
        "tokenizer": f"{summary['tokenizer']['name']}, {summary['vocab_size']:,} ids",
        "saved by": " × ".join(f"{axis} {degree}" for axis, degree in summary["layout"].items()),
        "size": f"{byte_size(summary['bytes'])} in {summary['files']} file(s)",
        "checked": "every byte" if summary["verified"] else "manifest and sizes; --verify reads it all",
    }
