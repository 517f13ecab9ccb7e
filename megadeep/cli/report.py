"""`megadeep report`."""

import argparse
import sys
from pathlib import Path

from megadeep.cli.output import print_json, warn
from megadeep.errors import UserError
from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        metavar="RUN",
        nargs="+",
        help="run folders, finished or live; folders of runs, such as a sweep's; or mirrors' URLs",
    )
    parser.add_argument("--out", metavar="FILE.html", help="the page to write; default: report.html")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print each run's summary, and write a page only if --out is given",
    )


def run(args: argparse.Namespace) -> None:
    writes_page = args.out is not None or not args.json
    try:
        from megadeep.report.groups import summary
        from megadeep.report.summary import read_runs

        if writes_page:
            from megadeep.report.page import write_report
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise UserError(f"report needs {package}, which is missing: pip install {package}") from None

    from megadeep.checkpoint.store import located

    folders = [located(run) for run in args.runs]
    if writes_page:
        out = Path("report.html" if args.out is None else args.out).expanduser()
        runs = write_report(folders, out)
        print(printable(f"wrote {out}"), file=sys.stderr if args.json else sys.stdout)
    else:
        runs = read_runs(folders)
    for each in runs:
        if each.expert_loads and (warning := each.expert_loads.warning):
            warn(f"{each.name}: {warning}")
    if args.json:
        print_json(summary(runs))
