"""`megadeep train`."""

import argparse
import functools
import os
from typing import TYPE_CHECKING

from megadeep.cli import arguments, migrate
from megadeep.errors import UserError
from megadeep.runtime.launch import launch_from
from megadeep.runtime.stopping import StopRequest

if TYPE_CHECKING:
    from megadeep.config.whole import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument(
        "--deepspeed_config",
        "--deepspeed-config",
        metavar="FILE",
        help="a ds_config.json, whose settings replace CONFIG's; key=value replaces both",
    )
    # DeepSpeed's scripts pass it alone, and Hugging Face's with the file.
    parser.add_argument("--deepspeed", nargs="?", help=argparse.SUPPRESS)
    migrate.add_accept(parser)


def run(args: argparse.Namespace) -> None:
    stop = StopRequest().listen()  # Before the slow imports, so that an early signal is a request too.

    config = functools.cache(lambda: _load(args))
    if launch_from(os.environ) is None:  # Under a launcher the ranks meet first, to show a mistake once.
        config()

    from megadeep.train.start import start
    from megadeep.train.trainer import Trainer

    start(lambda: Trainer(config()), stop)


def _load(args: argparse.Namespace) -> "Config":
    from megadeep.checkpoint.run_config import load_config
    from megadeep.migrate.run import load_with_deepspeed_config, pointing_to_migrate

    if args.deepspeed and args.deepspeed_config:
        raise UserError(f"--deepspeed {args.deepspeed} and --deepspeed_config both name a file; give one")
    if not (path := args.deepspeed_config or args.deepspeed):
        with pointing_to_migrate(args.config):
            return load_config(args.config, args.overrides)
    launch = launch_from(os.environ)
    config, translation = load_with_deepspeed_config(
        args.config, args.overrides, path, launch.size if launch else None, args.accept_differences
    )
    if not (launch and launch.rank):
        migrate.print_report(translation.report())
    return config
