"""The log-probabilities of given sequences, on any layout.

Each sequence gets a row of its own, padded at its end. Short rows are folded: a micro-batch has twice the
rows at half the length. It keeps its number of tokens, so every transfer has the size that it has in a step.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.config.layout import BATCH
from megadeep.data.batch import Padding, Row, Tokens
from megadeep.engine.evaluation import Evaluator
from megadeep.model.stage import Inputs
from megadeep.world import World

_SHORTEST_ROW = 16  # Attention's kernels work in tiles, and some build a plan for each new shape.


class _Rows(NamedTuple):
    """A micro-batch: the numbers of its sequences, and the length that they are padded to."""

    numbers: Sequence[int]
    length: int


@torch.no_grad()
def log_probabilities(
    evaluator: Evaluator, sequences: Sequence[Tokens], world: World, on_progress: Callable[[], None]
) -> list[Tensor]:
    """Returns those of each sequence's tokens from its second on, on the host.

    It is collective. All ranks must pass the same valid ids, so they need send each other no inputs.
    """
    stage, links, mesh = evaluator.stage, evaluator.links, evaluator.mesh
    # A user's layer may take no other length than the one that it trains on.
    lengths = (
        [evaluator.shape[1]] if stage.spec.config.own_branches else list(_row_lengths(evaluator.shape[1]))
    )
    own = _plan(sequences, evaluator.shape, lengths, mesh.size(*BATCH))[
        mesh.index(*BATCH) :: mesh.size(*BATCH)
    ]
    losses: dict[int, Tensor] = {}  # by micro-batch; they stay on the device, so that no pass waits
    for numbers in evaluator.rounds(len(own)):
        batches = [_padded(own[number], sequences, evaluator) for number in numbers]
        loaded = links.on_device([torch.stack([ids.flatten(), wanted]) for ids, wanted in batches])
        inputs = [Inputs(pair[0].view(ids.shape)) for pair, (ids, _) in zip(loaded, batches, strict=True)]
        with stage.expecting([(Inputs(ids), wanted) for ids, wanted in batches]):
            for index, stream in evaluator.last_streams(inputs, on_progress):
                held = stage.head.cross_entropy(stream, stage.held_targets(loaded[index, 1]))
                losses[numbers[index]] = stage.runtime.context_group.in_place(held, loaded.shape[2])
    links.finish()

    scores = torch.zeros(sum(sizes := [max(0, len(ids) - 1) for ids in sequences]))
    places = scores.split(sizes) if sizes else ()
    if losses and stage.runtime.group.rank == 0:
        on_host = torch.stack([losses[number] for number in range(len(own))]).cpu()
        for rows, values in zip(own, on_host, strict=True):
            for number, row in zip(rows.numbers, values.view(-1, rows.length), strict=False):
                places[number].sub_(row[: sizes[number]])
    if world.size > 1 and len(scores):
        # One rank has each value, so the sum is exact. It goes over the hosts, as NCCL would take memory for
        # a collective of a new size.
        dist.all_reduce(scores, group=world.group)
    return [place.clone() for place in places]


def _plan(
    sequences: Sequence[Tokens], shape: tuple[int, int], lengths: list[int], data_ranks: int
) -> list[_Rows]:
    """The micro-batches of all data ranks. Their number is a multiple of those, as the ranks keep in step."""
    by_length: dict[int, list[int]] = {}
    for number, ids in enumerate(sequences):
        if len(ids) > 1:
            by_length.setdefault(min(each for each in lengths if each >= len(ids) - 1), []).append(number)
    batches = []
    for length, numbers in sorted(by_length.items()):
        rows = shape[0] * shape[1] // length
        batches += [_Rows(numbers[first : first + rows], length) for first in range(0, len(numbers), rows)]
    return batches + [_Rows((), shape[1])] * (-len(batches) % data_ranks)


def _row_lengths(length: int) -> Iterator[int]:
    yield length
    while length % 2 == 0 and (length := length // 2) >= _SHORTEST_ROW:
        yield length


def _padded(rows: _Rows, sequences: Sequence[Tokens], evaluator: Evaluator) -> tuple[Tensor, Tensor]:
    """The inputs, [rows, length], and the targets, [tokens]."""
    # End tokens would each count as a document, where attention keeps documents apart.
    filler = int(evaluator.stage.spec.vocabulary.end_id == 0)
    filled = [Row(sequences[number][:-1], sequences[number][1:]) for number in rows.numbers]
    filled += [Row()] * (math.prod(evaluator.shape) // rows.length - len(filled))
    batch = Padding(rows.length, filler, has_source=False).batch(filled)
    return torch.from_numpy(batch.inputs), torch.from_numpy(batch.targets).flatten()
