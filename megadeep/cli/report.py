"""`megadeep report`."""

import argparse
from pathlib import Path

from megadeep.errors import UserError
from megadeep.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN", nargs="+", help="run folders or mirrors' URLs, finished or live"
    )
    parser.add_argument(
        "--out", metavar="FILE.html", default="report.html", help="the page to write; default: %(default)s"
    )


def run(args: argparse.Namespace) -> None:
    try:
        from megadeep.report.page import write_report
    except ModuleNotFoundError as error:
        raise UserError(f"report needs {error.name}, which is missing: pip install plotly pyarrow") from None

    from megadeep.checkpoint.store import located

    out = Path(args.out).expanduser()
    write_report([located(run) for run in args.runs], out)
    print(printable(f"wrote {out}"))
