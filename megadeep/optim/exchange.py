"""Bringing each matrix whole to one of the ranks that hold pieces of it, and the result back."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.description.tensors import TensorSpec
from megadeep.optim.buffers import FlatBuffer
from megadeep.optim.memory import FlatMemory
from megadeep.parallel.shard import shaped

_ELEMENTS_PER_ROUND = 1 << 25  # that one owner takes, which bounds the temporaries


class Piece(NamedTuple):
    """Consecutive elements of a matrix, and where a rank's gradient has them."""

    start: int
    length: int
    rank: int
    buffer: int
    offset: int  # in that rank's range of the buffer


class Matrix(NamedTuple):
    tensor: TensorSpec
    pieces: list[Piece]  # ascending

    @property
    def shape(self) -> tuple[int, ...]:
        """The matrix's shape in memory, which is transposed if it is column-major."""
        return self.tensor.stored_shape

    @property
    def cost(self) -> int:
        """A number that is proportional to the FLOPs of one Newton-Schulz step on this matrix."""
        short, long = sorted(self.shape)
        return short * short * (2 * long + short)


def find_matrices(buffers: Sequence[FlatBuffer], tensor_ranks: int) -> list[Matrix]:
    """Lists the buffers' matrices, and which rank holds each piece of them.

    All ranks compute the same list. Ranks are numbered as in the layout, with tensor ranks adjacent.
    """
    found: dict[str, Matrix] = {}
    for tensor_rank in range(tensor_ranks):
        for number, buffer in enumerate(buffers):
            theirs = buffer.on_tensor_rank(tensor_rank, tensor_ranks) if tensor_ranks > 1 else buffer
            for data_rank, shard, offset in theirs.partitioned():
                matrix = found.setdefault(shard.name, Matrix(shard.tensor, []))
                rank = data_rank * tensor_ranks + tensor_rank
                matrix.pieces.append(Piece(shard.span.start, len(shard.span), rank, number, offset))
    return list(found.values())


def choose_owners(matrices: list[Matrix], ranks: int) -> list[list[Matrix]]:
    """Each rank's matrices. The work is even, and a matrix stays where most of it lies if there is room."""
    owned: list[list[Matrix]] = [[] for _ in range(ranks)]
    loads, fair, left = [0] * ranks, sum(matrix.cost for matrix in matrices) / ranks, []
    for matrix in sorted(matrices, key=lambda matrix: -matrix.cost):
        rank = max(matrix.pieces, key=lambda piece: (piece.length, -loads[piece.rank])).rank
        if loads[rank] + matrix.cost <= fair:
            owned[rank].append(matrix)
            loads[rank] += matrix.cost
        else:
            left.append(matrix)
    lightest = sorted((load, rank) for rank, load in enumerate(loads))
    for matrix in left:
        load, rank = lightest[0]
        owned[rank].append(matrix)
        heapq.heapreplace(lightest, (load + matrix.cost, rank))
    return owned


@dataclass
class Round:
    """One rank's part in an all-to-all and its way back."""

    sent_sizes: list[int]  # by rank, as is the next
    received_sizes: list[int]
    sent: dict[str, list[Tensor]] = field(default_factory=lambda: defaultdict(list))  # by kind, then by owner
    pieces: list[Piece] = field(default_factory=list)  # of this rank's matrices, one after another
    tensors: list[TensorSpec] = field(default_factory=list)  # those matrices, in their order
    shapes: Counter[tuple[int, ...]] = field(default_factory=Counter)  # the same, counted by shape


class MatrixExchange:
    """Applies a function of whole matrices to tensors that lie in pieces on a group's ranks."""

    def __init__(
        self,
        memory: list[FlatMemory],
        group: dist.ProcessGroup,
        tensor_ranks: int,
        dtype: torch.dtype,
        kinds: Sequence[str] = ("gradient",),
    ) -> None:
        """`group` has the data ranks of `tensor_ranks` tensor ranks. The `kinds` travel, in `dtype`."""
        self.memory, self.kinds, flats = memory, kinds, [held.own_tensors for held in memory]
        self.group, self.dtype, self.nothing = group, dtype, memory[0].gradients.new_empty(0)
        rank, size = group.rank(), group.size()
        owned = choose_owners(find_matrices([held.buffer for held in memory], tensor_ranks), size)
        rounds: dict[int, Round] = defaultdict(lambda: Round([0] * size, [0] * size))
        for owner, matrices in enumerate(owned):
            taken = 0
            for matrix in sorted(matrices, key=lambda matrix: (-matrix.cost, matrix.shape)):
                round_ = rounds[taken // _ELEMENTS_PER_ROUND]
                taken += min(math.prod(matrix.shape), _ELEMENTS_PER_ROUND)
                for piece in matrix.pieces:
                    if piece.rank == rank:
                        for kind in kinds:
                            round_.sent[kind].append(
                                flats[piece.buffer][kind].narrow(0, piece.offset, piece.length)
                            )
                        round_.sent_sizes[owner] += piece.length
                    if owner == rank:
                        round_.pieces.append(piece)
                        round_.received_sizes[piece.rank] += piece.length
                if owner == rank:
                    round_.tensors.append(matrix.tensor)
                    round_.shapes[matrix.shape] += 1
        self.rounds = [rounds[number] for number in sorted(rounds)]
        self.arrivals = [_Arrival(round_.pieces) for round_ in self.rounds]

    def transform_gradients(self, in_place: Callable[[Tensor], None]) -> None:
        """Calls `in_place` with batches [count, rows, columns], so that one rank does each matrix."""
        for round_, arrival in zip(self.rounds, self.arrivals, strict=True):
            flat, start = self._collect("gradient", round_, arrival), 0
            for shape, count in round_.shapes.items():
                in_place(flat.narrow(0, start, count * math.prod(shape)).view(count, *shape))
                start += count * math.prod(shape)
            self._hand_back(flat, "gradient", round_, arrival)

    def transform_state(self, in_place: Callable[[TensorSpec, dict[str, Tensor]], None]) -> None:
        """Calls `in_place` with each matrix's `kinds`, as [out, in]. All but the gradient then go back."""
        for round_, arrival in zip(self.rounds, self.arrivals, strict=True):
            flats, start = {kind: self._collect(kind, round_, arrival) for kind in self.kinds}, 0
            for tensor in round_.tensors:
                views = {
                    kind: shaped(flat.narrow(0, start, tensor.numel), tensor.shape, tensor.split == "columns")
                    for kind, flat in flats.items()
                }
                in_place(tensor, matrices := {kind: view.contiguous() for kind, view in views.items()})
                for kind, view in views.items():
                    if kind != "gradient" and matrices[kind] is not view:
                        view.copy_(matrices[kind])
                start += tensor.numel
            for kind, flat in flats.items():
                if kind != "gradient":
                    self._hand_back(flat, kind, round_, arrival)

    def connect(self) -> None:
        """Makes each transfer once, while the gradients are zero. The other kinds have the same sizes."""
        self.transform_gradients(lambda matrices: None)

    def _collect(self, kind: str, round_: Round, arrival: "_Arrival") -> Tensor:
        flat = torch.cat(round_.sent[kind] or [self.nothing]).to(self.dtype)
        return arrival.to_matrices(self._all_to_all(flat, round_.sent_sizes, round_.received_sizes))

    def _hand_back(self, flat: Tensor, kind: str, round_: Round, arrival: "_Arrival") -> None:
        flat = self._all_to_all(arrival.by_sender(flat), round_.received_sizes, round_.sent_sizes)
        if sent := round_.sent[kind]:
            torch._foreach_copy_(sent, flat.split(list(map(torch.numel, sent))))

    def _all_to_all(self, flat: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        if self.group.size() == 1:
            return flat
        received = flat.new_empty(sum(received_sizes))
        dist.all_to_all_single(received, flat, received_sizes, sent_sizes, self.group)
        return received


class _Arrival:
    """Pieces arrive sender by sender, and must lie matrix by matrix."""

    def __init__(self, pieces: list[Piece]) -> None:
        self.order = sorted(range(len(pieces)), key=lambda index: pieces[index].rank)
        self.inverse = sorted(range(len(pieces)), key=self.order.__getitem__)
        self.lengths = [piece.length for piece in pieces]
        self.arriving_lengths = [self.lengths[index] for index in self.order]
        self.in_order = self.order == list(range(len(pieces)))

    def to_matrices(self, flat: Tensor) -> Tensor:
        return self._permuted(flat, self.arriving_lengths, self.inverse)

    def by_sender(self, flat: Tensor) -> Tensor:
        return self._permuted(flat, self.lengths, self.order)

    def _permuted(self, flat: Tensor, lengths: list[int], order: list[int]) -> Tensor:
        return flat if self.in_order else torch.cat(list(map(flat.split(lengths).__getitem__, order)))
