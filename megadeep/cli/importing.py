"""`megadeep import`."""

import argparse
import shlex
from pathlib import Path

from megadeep.cli import arguments
from megadeep.cli.output import print_rows, warn
from megadeep.cli.signals import unwinding_on_sigterm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source", metavar="SOURCE", help="a Hugging Face name or folder, or one of our exports"
    )
    parser.add_argument("out", metavar="OUT", help="a new or empty folder, which becomes the run folder")
    arguments.add_overrides(parser, "data.seq_len=512")
    arguments.add_trust_code(parser)


def run(args: argparse.Namespace) -> None:
    from megadeep.convert.importing.run import import_model

    out = Path(args.out).expanduser().resolve()
    with unwinding_on_sigterm():
        saved = import_model(args.source, out, args.overrides, args.trust_code, warn)
    model, template = saved.spec.config, ", with a chat template" * ("chat_template" in saved.tokenizer)
    print_rows(
        {
            "imported": f"{args.source} to {out}",
            "model": f"{model.residual} {model.arch}, {model.layers:,} layers × {model.hidden:,}"
            f"{model.describe_streams()}{model.describe_experts()}{model.describe_window()}, "
            f"{saved.parameters:,} parameters, data.seq_len={saved.spec.seq_len}",
            "tokenizer": f"{saved.vocabulary.size:,} ids{template}",
            "train it": f"megadeep train {shlex.quote(str(out / 'config.yaml'))} data.train=PATH",
        }
    )
