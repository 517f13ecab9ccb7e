"""What an earlier step of a run trained on."""

from dataclasses import dataclass
from typing import Any

from megadeep.data.build import Data
from megadeep.data.resuming.carrying import stretches_of
from megadeep.data.resuming.matching import find_matches
from megadeep.data.sampling.order import TrainOrder
from megadeep.data.sampling.schedule import DataSchedule
from megadeep.data.tasks.hops import Hops, spelt
from megadeep.data.tokenizer.core import Tokenizer
from megadeep.data.user_dataset import NAME
from megadeep.errors import UserError


@dataclass(frozen=True)
class PastSample:
    sample: int
    source: str
    start: int
    stop: int
    """The sample's inputs are its source's tokens from `start` to here. For a pair, they are both sides.

    For packed examples, they also span each one's last token, and any that were left out as too long.
    """
    ids: list[int] | None = None
    """None for a dataset object, which only its own script can open."""
    text: str | None = None
    """None if no tokenizer is on record."""


@dataclass(frozen=True, kw_only=True)
class LabelledSample(PastSample):
    """A sample whose labels are not its next tokens."""

    labels: list[int]
    labels_text: str


def past_hops(saved_data: dict[str, Any], seq_len: int, numbers: range) -> list[PastSample]:
    """The samples with these global numbers, of a run that trained on `builtin:hops`."""
    order, task = TrainOrder(DataSchedule.from_json(saved_data["order"])), Hops(seq_len)

    def found(number: int) -> PastSample:
        slot = order.locate(number)[1]
        ids, labels, _ = (each.tolist() for each in task.row(slot, slot + 1, 0))
        place = task.corpus.name, *task.tokens(slot, slot + 1)
        return LabelledSample(number, *place, ids, spelt(ids), labels=labels, labels_text=spelt(labels))

    return [found(number) for number in numbers]


def past_items(saved_data: dict[str, Any], seq_len: int, numbers: range) -> list[PastSample]:
    """The samples with these global numbers, of a run that trained on a dataset object."""
    order = TrainOrder(DataSchedule.from_json(saved_data["order"]))
    starts = {number: order.locate(number)[1] * (seq_len + 1) for number in numbers}
    return [PastSample(number, NAME, start, start + seq_len) for number, start in starts.items()]


def past_samples(
    saved_data: dict[str, Any], numbers: range, data: Data, tokenizer: Tokenizer
) -> list[PastSample]:
    """Returns the samples with these global numbers, reading their text from `data` as it is today."""
    order, tasks = TrainOrder(DataSchedule.from_json(saved_data["order"])), data.tasks
    old, length = order.schedule.shards, order.schedule.length
    matches = find_matches(old, data.train.order.schedule.shards, [task.corpus.tokens for task in tasks])
    known = [match for match in matches if match.kind != "edited"]

    def found(number: int) -> PastSample:
        shard, slot = order.locate(number)
        for now, stretches in stretches_of((m for m in known if m.old.shard == shard), old, tasks).items():
            for stretch in stretches:
                if stretch.slot <= slot <= stretch.slot + stretch.slots - length:
                    first = tasks[now].slots_before(stretch.new_token) + slot - stretch.slot
                    corpus, (start, stop) = tasks[now].corpus, tasks[now].tokens(first, first + length)
                    packed = corpus.example_lengths is not None
                    read = tasks[now].row(first, first + 1, 0).inputs if packed else corpus.tokens[start:stop]
                    ids = [max(marked, ~marked) for marked in read.tolist()]
                    text = tokenizer.decode(ids) if data.tokenizer == tokenizer.record else None
                    return PastSample(number, corpus.name, start, stop, ids, text)
        raise UserError(f"the text of sample {number:,} has since been changed or taken out of data.train")

    return [found(number) for number in numbers]
