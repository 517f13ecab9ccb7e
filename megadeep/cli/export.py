"""`megadeep export`."""

import argparse
from pathlib import Path

from megadeep.cli import arguments
from megadeep.cli.output import warn
from megadeep.cli.signals import unwinding_on_sigterm
from megadeep.errors import UserError
from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_checkpoint(parser)
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=["safetensors", "hf"],
        default="safetensors",
        help="whole tensors (default), or a Hugging Face model",
    )
    parser.add_argument(
        "--dtype",
        choices=["fp32", "bf16"],
        default="fp32",
        help="the weights' precision; default: %(default)s",
    )
    parser.add_argument(
        "--optimizer", action="store_true", help="safetensors: also write the optimizer's state"
    )
    parser.add_argument(
        "--custom-code", action="store_true", help="hf: where no stock class fits, add a modelling file"
    )
    parser.add_argument("--no-check", action="store_true", help="hf: do not load the model to compare logits")
    arguments.add_trust_code(parser)


def run(args: argparse.Namespace) -> None:
    if args.optimizer and args.format == "hf":
        raise UserError("--optimizer needs --format safetensors; a Hugging Face model holds no moments")
    if args.custom_code and args.format != "hf":
        raise UserError("--custom-code needs --format hf")
    import torch

    from megadeep.checkpoint.reader import Checkpoint
    from megadeep.checkpoint.store import candidates, use_newest_whole
    from megadeep.export.hf.writing import export_hf
    from megadeep.export.tensors import export_safetensors
    from megadeep.world import World

    out = Path(args.out).expanduser().resolve()
    dtype = torch.float32 if args.dtype == "fp32" else torch.bfloat16

    def export(checkpoint: Checkpoint) -> str:
        if args.format == "hf":
            written = export_hf(checkpoint, out, dtype, not args.no_check, warn, args.custom_code)
            return f"{checkpoint.folder} to {out} as {written}"
        export_safetensors(checkpoint, out, args.optimizer, dtype=dtype, trust_code=args.trust_code)
        return f"{checkpoint.folder} to {out}"

    with unwinding_on_sigterm():
        print(printable(f"exported {use_newest_whole(candidates(args.checkpoint), export, warn, World())}"))
