"""`megadeep inspect RUN --batch STEP`."""

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from megadeep.cli.output import print_json
from megadeep.errors import UserError
from megadeep.text import printable

if TYPE_CHECKING:
    from megadeep.checkpoint.reader import Checkpoint
    from megadeep.checkpoint.url import Location
    from megadeep.data.resuming.history import PastSample

Record = dict[str, Any]


def run(path: str, step: int, *, as_json: bool) -> None:
    from megadeep.checkpoint.store import located
    from megadeep.checkpoint.upgrade import first_sample
    from megadeep.data.resuming.history import LabelledSample

    folder = located(path)
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"--batch needs a run folder or a mirror, and {folder} is neither")
    line = next((line for line in _records(folder / "metrics.jsonl") if line.get("step") == step), None)
    if line is None:
        raise UserError(f"{folder / 'metrics.jsonl'} has no step {step}")
    events = list(_records(folder / "events.jsonl"))
    if "first_sample" in line:
        first = line["first_sample"]
        before = [event for event in events if (event.get("to_step", event.get("step")) or 0) < step]
        data, config = _last("data", before, folder), _last("config", before, folder)
    else:
        saved = _newest(folder).manifest
        data, config = saved.data, saved.config
        first = first_sample(step, events, saved.step, saved.samples, config["train"]["global_batch"])
    numbers = range(first, first + config["train"]["global_batch"])
    try:
        samples = _samples(folder, data, config, numbers, config["data"]["train"])
    except UserError:  # The files may have moved, and a later start says where to.
        paths = _last("config", [{"config": config}, *events], folder)["data"]["train"]
        if paths == config["data"]["train"]:
            raise
        samples = _samples(folder, data, config, numbers, paths)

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
        if isinstance(sample, LabelledSample):
            print(f"  {sample.labels_text}")


def _records(path: "Location") -> Iterator[Record]:
    """Reads a JSONL log, and skips a line that a crash left unfinished."""
    try:
        with path.open("rb") as lines:
            for line in lines:
                try:
                    record = json.loads(line)
                except ValueError:
                    continue
                if isinstance(record, dict):
                    yield record
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror or 'it is missing'}") from None


def _last(field: str, events: list[Record], folder: "Location") -> Record:
    for event in reversed(events):
        if isinstance(value := event.get(field), dict):
            return value
    raise UserError(f"{folder / 'events.jsonl'} has lost the start that trained this step")


def _newest(folder: "Location") -> "Checkpoint":
    from megadeep.checkpoint.reader import Checkpoint
    from megadeep.checkpoint.store import candidates

    return Checkpoint(candidates(str(folder))[0])


def _samples(
    folder: "Location", saved: Record, config: Record, numbers: range, paths: Any
) -> list["PastSample"]:
    """`paths` is a data.train that holds their text today."""
    from megadeep.checkpoint.upgrade import data_position
    from megadeep.config.data import DataConfig
    from megadeep.data.build import open_data
    from megadeep.data.resuming.history import past_hops, past_items, past_samples
    from megadeep.data.tokenizer.loading import load_tokenizer

    settings, model = (
        DataConfig.model_validate(config["data"] | {"train": paths, "valid": 0}),
        config["model"],
    )
    if "items" in saved["train"][0]:
        return past_items(saved, settings.seq_len, numbers)
    if settings.is_hops:
        return past_hops(saved, settings.seq_len, numbers)
    try:
        stored = _newest(folder).tokenizer()
    except UserError:  # The run has saved nothing yet.
        stored = None
    tokenizer = stored or load_tokenizer(settings.tokenizer)
    data = open_data(settings, 0, model["vocab_size"], model["arch"], tokenizer)
    return past_samples(data_position(saved, config, data.tasks), numbers, data, tokenizer)
