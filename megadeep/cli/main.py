"""The `megadeep` command."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import NoReturn

from megadeep.cli import (
    average,
    doctor,
    evaluate,
    export,
    generate,
    grow,
    importing,
    inspect,
    migrate,
    plan,
    prepare,
    probe,
    report,
    sweep,
    train,
)
from megadeep.errors import ReportedError
from megadeep.runtime.streams import open_closed_streams
from megadeep.text import printable
from megadeep.version import __version__

_COMMANDS = {
    "train": (train, "train, or go on from the run folder's newest whole checkpoint"),
    "sweep": (sweep, "train one run for each combination of some settings and seeds"),
    "prepare": (prepare, "tokenise text into Megatron's .bin and .idx"),
    "plan": (plan, "work out a config's size and memory, and the layouts that fit"),
    "probe": (probe, "try the config's first steps, and say whether the model collapses"),
    "report": (report, "draw runs in one HTML page"),
    "inspect": (inspect, "describe a checkpoint or a dataset"),
    "eval": (evaluate, "measure a checkpoint's loss on data"),
    "generate": (generate, "continue or translate a prompt"),
    "grow": (grow, "add layers or streams to a checkpoint, and make a run that goes on with it"),
    "average": (average, "write the mean of several checkpoints' weights"),
    "export": (export, "write a checkpoint as whole tensors, or as a Hugging Face model"),
    "import": (importing, "make a run folder from a Hugging Face model, or from an export"),
    "migrate": (migrate, "turn Megatron-LM's flags or a DeepSpeed config into a YAML config"),
    "doctor": (doctor, "report versions, devices, kernels and optimizer"),
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("megadeep", description="Pretrain very deep DeepNorm Transformers.")
    parser.add_argument("--version", action="version", version=f"megadeep {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    # The deepspeed launcher adds --local_rank=N, which the environment says too.
    words = [word for word in (sys.argv[1:] if arguments is None else arguments) if not _is_local_rank(word)]
    open_closed_streams()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    args = _parse(words)
    try:
        status = args.run(args)
        sys.stdout.flush()
    except ReportedError as error:
        print(f"megadeep: error: {printable(str(error))}", file=sys.stderr)
        status = error.exit_status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # As in `megadeep inspect RUN | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    sys.exit(status or 0)


def _parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser()
    # What follows `--` is Megatron-LM's.
    own = words.index("--") if words[:1] == ["migrate"] and "--" in words else len(words)
    args, rest = parser.parse_known_args(words[:own])
    args.flags = words[own + 1 :]
    # argparse gives up on positional arguments that follow a flag.
    further = "files" if args.command == "migrate" else "overrides"
    if rest and (not hasattr(args, further) or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}{_advice(args.command, rest)}")
    if rest:
        setattr(args, further, [*getattr(args, further), *rest])
    args.words = words
    return args


def _advice(command: str, words: list[str]) -> str:
    from megadeep.migrate.megatron.flags import is_known

    if command not in ("train", "plan", "probe", "migrate") or not any(map(is_known, words)):
        return ""
    return "\nMegatron-LM's flags become a config with `megadeep migrate -- FLAGS… > run.yaml`"


def _is_local_rank(word: str) -> bool:
    return re.fullmatch(r"--local[_-]rank=\d+", word) is not None
