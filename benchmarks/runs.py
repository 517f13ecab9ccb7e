"""Training runs through the real command, and what they logged."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

MEGADEEP = [sys.executable, "-m", "megadeep"]
PUBLISHED = str(Path(__file__).with_name("published.yaml"))
Settings = dict[str, Any]
T = TypeVar("T")


def words(settings: Settings) -> list[str]:
    return [f"{key}={json.dumps(value, default=str)}" for key, value in settings.items()]


def train(folder: Path, settings: Settings, config: str = PUBLISHED, threads: int | None = None) -> None:
    """Goes on from the folder's checkpoint, if it has one."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [*MEGADEEP, "train", config, *words(settings | {"run.dir": folder})]
    job = subprocess.run(command, env=environment, capture_output=True, text=True)
    if job.returncode:
        raise RuntimeError(f"{folder} ended with status {job.returncode}:\n{job.stderr}")


def logged(folder: Path, name: str = "metrics") -> list[dict[str, Any]]:
    path = folder / f"{name}.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def events(folder: Path, kind: str) -> list[dict[str, Any]]:
    return [event for event in logged(folder, "events") if event["event"] == kind]


def in_new_process(measure: Callable[..., T], *arguments: Any) -> T:
    """For a figure, such as peak memory, that this process's past would spoil."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(measure, *arguments).result()


def run_studies(
    parser: argparse.ArgumentParser, studies: Mapping[str, Callable[[Path, argparse.Namespace], None]]
) -> None:
    """Runs those that the command line names, or else all, each in a folder of its own."""
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(studies))
    args = parser.parse_args()
    for name in args.studies or studies:
        with tempfile.TemporaryDirectory() as root:
            studies[name](Path(root), args)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """In Markdown."""
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |", flush=True)
