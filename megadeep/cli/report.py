"""`megadeep report`."""

import argparse
from pathlib import Path

from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="run folders, finished or live")
    parser.add_argument("--out", metavar="FILE.html", default="report.html", help="default: %(default)s")


def run(args: argparse.Namespace) -> None:
    from megadeep.report.page import write_report

    out = Path(args.out).expanduser()
    write_report([Path(run).expanduser() for run in args.runs], out)
    print(printable(f"wrote {out}"))
