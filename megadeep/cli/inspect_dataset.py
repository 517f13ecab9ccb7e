"""`megadeep inspect` on a .bin/.idx pair."""

import dataclasses
import os
from typing import TYPE_CHECKING

from megadeep.cli.output import print_json, print_rows

if TYPE_CHECKING:
    from megadeep.data.indexed.summary import Lengths, Summary

_SAMPLE_IDS_SHOWN = 16


def is_dataset(path: str) -> bool:
    """True for half a pair too, so that `run` can say which half is missing."""
    from megadeep.data.indexed import files

    return files.is_dataset(os.path.expanduser(path))


def run(path: str, *, verify: bool, as_json: bool) -> None:
    from megadeep.data.indexed.summary import summarise

    summary = summarise(os.path.expanduser(path), verify=verify)
    if as_json:
        print_json({"kind": "dataset", **dataclasses.asdict(summary)})
    else:
        print_rows(_rows(summary))


def _rows(summary: "Summary") -> dict[str, str]:
    if summary.sides:
        count = {"pairs": f"{summary.documents:,}"}
        lengths = {f"{name} lengths": side.lengths for name, side in summary.sides.items()}
        samples = {f"first {name}": side.sample_text for name, side in summary.sides.items()}
    else:
        in_sequences = (
            f" in {summary.sequences:,} sequences" if summary.sequences != summary.documents else ""
        )
        count = {"examples" if summary.examples else "documents": f"{summary.documents:,}{in_sequences}"}
        lengths, samples = {"lengths": summary.lengths}, {"sample": summary.sample_text}
    rows = {
        "dataset": summary.path,
        **count,
        "tokens": f"{summary.tokens:,}",
        "type": summary.dtype,
        **{name: _spread(value) for name, value in lengths.items()},
        "tokenizer": "none on record",
        "first ids": " ".join(map(str, summary.sample_ids[:_SAMPLE_IDS_SHOWN])),
    }
    if summary.tokenizer is not None:
        rows["tokenizer"] = "{name} ({vocab_size:,} ids, end token {end_id})".format(**summary.tokenizer)
    rows |= {name: text.replace("\n", "\\n") for name, text in samples.items() if text is not None}
    if summary.verified:
        rows["checked"] = f"every byte; the largest id is {summary.largest_id:,}"
    return rows


def _spread(lengths: "Lengths") -> str:
    return ", ".join(f"{name} {round(tokens, 1):,}" for name, tokens in dataclasses.asdict(lengths).items())
