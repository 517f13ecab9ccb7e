"""`megadeep train`."""

import argparse
import functools
import os

from megadeep.cli import arguments
from megadeep.runtime.launch import launch_from
from megadeep.runtime.stopping import StopRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)


def run(args: argparse.Namespace) -> None:
    stop = StopRequest().listen()  # Before the slow imports, so that an early signal is a request too.

    from megadeep.checkpoint.run_config import load_config

    config = functools.cache(lambda: load_config(args.config, args.overrides))
    if launch_from(os.environ) is None:  # Under a launcher the ranks meet first, to show a mistake once.
        config()

    from megadeep.train.start import start
    from megadeep.train.trainer import Trainer

    start(lambda: Trainer(config()), stop)
