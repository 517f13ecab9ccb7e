"""`megadeep migrate`."""

import argparse
import re
import sys
from collections.abc import Sequence

from megadeep.cli import arguments
from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE…] [options] [-- FLAGS…]"
    parser.epilog = (
        "FLAGS are Megatron-LM's, and replace a script's own. A script is read as text, and never run."
    )
    parser.add_argument("files", metavar="FILE", nargs="*", help="a launch script, or a ds_config.json")
    parser.add_argument(
        "--var",
        metavar="NAME=VALUE",
        type=_variable,
        action="append",
        default=[],
        help="the value of one of the script's variables, or of an argument, as in --var 1=data/web",
    )
    parser.add_argument(
        "--ranks",
        metavar="N",
        type=arguments.whole_number(1),
        help="the old job's number of ranks, if its batch depends on that",
    )
    parser.add_argument(
        "--base",
        metavar="CONFIG",
        help="for a DeepSpeed config alone: the config that has the model and the data",
    )
    add_accept(parser)


def add_accept(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--accept-differences",
        action="store_true",
        help="go on without the old settings that are refused or unknown, and list them",
    )


def run(args: argparse.Namespace) -> None:
    from megadeep.migrate.run import migrate

    text, translation = migrate(
        args.files,
        args.flags,
        variables=dict(args.var),
        ranks=args.ranks,
        base=args.base,
        accepts=args.accept_differences,
    )
    print_report(translation.report())
    sys.stdout.buffer.write(text.encode())  # A config is read as UTF-8, whatever the locale.


def print_report(lines: Sequence[str]) -> None:
    for line in lines:
        print(printable(line), file=sys.stderr)


def _variable(text: str) -> tuple[str, str]:
    if not (found := re.fullmatch(r"([A-Za-z_]\w*|[1-9]\d?)=(.*)", text, re.DOTALL)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return found[1], found[2]
