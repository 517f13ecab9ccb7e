"""`megadeep train`."""

import argparse
import functools
import os
import tempfile

from megadeep.cli import arguments
from megadeep.runtime.launch import Launch, launch_from
from megadeep.runtime.stopping import StopRequest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)


def run(args: argparse.Namespace) -> int:
    stop = StopRequest().listen()  # Before the slow imports, so that an early signal is a request too.
    from megadeep.config import yaml_text
    from megadeep.config.loading import load_config
    from megadeep.runtime.supervisor import supervise
    from megadeep.runtime.watchdog import watch_launchers
    from megadeep.train.inputs import checked_inputs

    load = functools.cache(lambda: load_config(args.config, args.overrides))
    if (launch := launch_from(os.environ)) is not None:
        watch_launchers(stop.ask)
    else:
        config = load()
        if config.parallel.tensor * config.parallel.pipeline * config.data_degree(None) > 1:
            ranks = checked_inputs(config, None)[0].ranks
            # The ranks get what was checked: the original may be a pipe, or be edited while they start.
            with tempfile.NamedTemporaryFile(
                "w", encoding="utf-8", prefix="megadeep-", suffix=".yaml"
            ) as file:
                print(yaml_text.dump(config.model_dump(mode="json")), file=file, flush=True)
                return supervise(["train", file.name], ranks, config.run.device, stop)

    from megadeep.train.rank import run_rank

    run_rank(load, launch or Launch(), stop)
    return 0
