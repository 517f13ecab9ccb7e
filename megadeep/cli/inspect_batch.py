"""`megadeep inspect RUN --batch STEP`."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megadeep.cli.output import print_json
from megadeep.errors import UserError
from megadeep.text import printable, without_credentials

Record = dict[str, Any]
_ORDER_KEYS = ("data.", "run.seed", "train.global_batch")


def run(path: str, step: int, *, as_json: bool) -> None:
    from megadeep.data.resuming.history import past_samples

    folder = Path(path).expanduser()
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"--batch needs a run folder on a disk, and {without_credentials(path)} is none")
    line = next((line for line in _records(folder / "metrics.jsonl") if line.get("step") == step), None)
    if line is None:
        raise UserError(f"{folder / 'metrics.jsonl'} has no step {step}")
    events = list(_records(folder / "events.jsonl"))
    if "first_sample" in line:
        first = line["first_sample"]
        before = [event for event in events if (event.get("to_step", event.get("step")) or 0) < step]
        data, config = _last("data", before, folder), _last("config", before, folder)
    else:
        data, config = _unchanged_run(folder, events)
        first = (step - 1) * config["train"]["global_batch"]
    numbers = range(first, first + config["train"]["global_batch"])
    try:
        samples = past_samples(data, config, numbers, config["data"]["train"])
    except UserError:  # The files may have moved, and a later start says where to.
        paths = _last("config", [{"config": config}, *events], folder)["data"]["train"]
        if paths == config["data"]["train"]:
            raise
        samples = past_samples(data, config, numbers, paths)

    if as_json:
        print_json({"step": step, "samples": [dataclasses.asdict(sample) for sample in samples]})
        return
    for sample in samples:
        print(
            printable(
                f"sample {sample.sample:,}: {sample.source}, tokens {sample.start:,} to {sample.stop:,}"
            )
        )
        if sample.ids is not None:
            text = " ".join(map(str, sample.ids)) if sample.text is None else sample.text
            print("  " + printable(text.replace("\n", "\\n")))


def _records(path: Path) -> Iterator[Record]:
    """A line that a crash left unfinished is passed over."""
    try:
        with open(path, "rb") as lines:
            for line in lines:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if isinstance(record, dict):
                    yield record
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None


def _last(field: str, events: list[Record], folder: Path) -> Record:
    for event in reversed(events):
        if isinstance(value := event.get(field), dict):
            return value
    raise UserError(f"{folder / 'events.jsonl'} has lost the start that trained this step")


def _unchanged_run(folder: Path, events: list[Record]) -> tuple[Record, Record]:
    """The first release logged no sample numbers. They follow from the step, if nothing ever moved them."""
    from megadeep.checkpoint.manifest import read_manifest
    from megadeep.checkpoint.store import candidates

    saved = read_manifest(candidates(str(folder))[0])
    moved = any(
        event.get("event") == "rollback"
        or event.get("data_changed")
        or any(key.startswith(_ORDER_KEYS) for key in event.get("changes", ()))
        for event in events
    )
    if moved or saved.samples != saved.step * saved.config["train"]["global_batch"]:
        raise UserError(
            "this step was trained by megadeep 0.1, which logged no sample numbers, and they cannot be "
            "worked out: the run has rolled back, or changed its data, seed or batch size"
        )
    return saved.data, saved.config
