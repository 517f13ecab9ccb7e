"""`megadeep inspect` on a .bin/.idx pair."""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from megadeep.data.summary import Summary

_SAMPLE_IDS_SHOWN = 16


def is_dataset(path: str) -> bool:
    """True for half a pair too, so that `run` can say which half is missing."""
    from megadeep.data import dataset_files

    return dataset_files.is_dataset(os.path.expanduser(path))


def run(path: str, *, verify: bool, as_json: bool) -> None:
    from megadeep.data.printable import printable
    from megadeep.data.summary import summarise

    summary = summarise(os.path.expanduser(path), verify=verify)
    if as_json:
        print(json.dumps({"kind": "dataset", **dataclasses.asdict(summary)}, indent=2))
        return
    for label, value in _rows(summary):
        print(f"{label:<12}{printable(value)}")


def _rows(summary: "Summary") -> Iterator[tuple[str, str]]:
    lengths, tokenizer = summary.lengths, summary.tokenizer
    yield "dataset", summary.path
    yield "documents", f"{summary.documents:,}"
    if summary.sequences != summary.documents:
        yield "sequences", f"{summary.sequences:,}"
    yield "tokens", f"{summary.tokens:,}"
    yield "type", summary.dtype
    yield (
        "lengths",
        f"min {lengths.min:,}, median {lengths.median:,}, mean {lengths.mean:,.1f}, max {lengths.max:,}",
    )
    if tokenizer is None:
        yield "tokenizer", "none on record"
    else:
        yield (
            "tokenizer",
            f"{tokenizer['name']} ({tokenizer['vocab_size']:,} ids, end marker {tokenizer['end_id']})",
        )
    yield "first ids", " ".join(map(str, summary.sample_ids[:_SAMPLE_IDS_SHOWN]))
    if summary.sample_text is not None:
        yield "sample", summary.sample_text
    if summary.verified:
        yield "verified", f"every byte read; the largest id is {summary.largest_id:,}"
