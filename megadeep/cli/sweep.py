"""`megadeep sweep`."""

import argparse
import os
import shlex
import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from megadeep.cli import arguments
from megadeep.errors import UserError
from megadeep.runtime.launch import launch_from
from megadeep.runtime.stopping import StopRequest
from megadeep.text import printable, table_lines

if TYPE_CHECKING:
    from megadeep.sweep.folder import Status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument("--out", metavar="DIR", required=True, help="the folder that holds the run folders")
    parser.add_argument(
        "--vary",
        metavar="KEY=A,B",
        action="append",
        default=[],
        help="values to try, such as optimizer.lr=5e-3,1e-2; repeat it for every combination of several "
        "keys, or vary keys together with model.layers,model.hidden=4:64,16:32",
    )
    count = arguments.whole_number(1)
    parser.add_argument(
        "--seeds", metavar="N", type=count, help="train each combination with N seeds, from run.seed up"
    )
    parser.add_argument(
        "--jobs",
        metavar="N",
        type=count,
        help="runs at once, each on its share of the GPUs and cores; default: 1, or no limit with --slurm",
    )
    parser.add_argument("--slurm", action="store_true", help="submit the runs as a Slurm job array")
    parser.add_argument(
        "--sbatch",
        metavar="OPTIONS",
        type=shlex.split,
        default=[],
        help="sbatch's options for each run, as in --sbatch='--gpus-per-task=1 --time=4:00:00'",
    )


def run(args: argparse.Namespace) -> int:
    from megadeep.config.section import resolve_path
    from megadeep.report.folders import SWEEP_LOG
    from megadeep.sweep import folder, local, slurm
    from megadeep.sweep.grid import plan_runs

    if launch_from(os.environ):
        raise UserError("sweep starts each run's ranks itself; start it without a launcher")
    if args.slurm:
        slurm.check_submission(args.sbatch)
    elif args.sbatch:
        raise UserError("--sbatch needs --slurm")
    try:
        out = Path(resolve_path(args.out))
    except ValueError as error:
        raise UserError(f"--out {error}") from None
    if files := [each for each in (out, *out.parents) if os.path.isfile(each)]:
        raise UserError(f"--out: {files[0]} is a file, not a folder")
    if (out / "events.jsonl").exists():
        raise UserError(f"--out {args.out} is a run folder; give a folder for the sweep's runs to lie in")

    runs = plan_runs(args.config, out, args.overrides, args.vary, args.seeds)
    queued = slurm.in_the_queue(runs)
    for each in runs:
        folder.refuse_other_settings(each, in_use=each.name in queued or folder.is_claimed(each))
    left = [each for each in runs if each.name not in queued and not folder.status_of(each).is_final]

    stop, ended = StopRequest(), {}
    if args.slurm:
        slurm.submit(left, args.sbatch, args.jobs, _say)
    elif left:
        slots = local.slots_for(left, args.jobs or 1)
        _say(f"training {len(left)} of {len(runs)} run(s) in {args.out}; each logs to its {SWEEP_LOG}")
        with stop.listening():
            ended = local.train_all(left, slots, stop, _say)

    statuses, queued = {}, slurm.in_the_queue(runs)
    for each in runs:
        status = ended.get(each.name) or folder.status_of(each)
        if not status.is_final and (each.name in queued or folder.is_claimed(each)):
            status = status._replace(state=queued.get(each.name, "running"))
        statuses[each.name] = status
    _print_summary(statuses, args.out)
    if stop.reason:
        return 128 + signal.Signals[stop.reason]
    return int(any(status.state in ("failed", "diverged") for status in statuses.values()))


def _say(text: str) -> None:
    with suppress(OSError):  # A closed terminal or pipe must not end the sweep in the middle of a save.
        print(printable(text), flush=True)


def _print_summary(statuses: "dict[str, Status]", out: str) -> None:
    rows = [
        [name, state, "" if step is None else f"{step:,}", "" if loss is None else f"{loss:.4f}"]
        for name, (state, step, loss) in statuses.items()
    ]
    _say("\n".join(["", *table_lines([["run", "state", "step", "validation loss"], *rows]), ""]))
    states = {status.state for status in statuses.values()}
    if states & {"waiting", "stopped", "failed"}:
        _say("Run the same command again to resume the runs that are unfinished or have failed.")
    if "diverged" in states:
        _say("A run that diverged is kept as a result. To train it again, delete its folder.")
    _say(f"To compare the runs: megadeep report {shlex.quote(out)}")
