"""Where a rank sits in the grid of pipeline, data and tensor ranks."""

from dataclasses import dataclass


def padded_rows(count: int) -> int:
    """Of a token table. Tensor cores are several times slower on odd sizes; the extra rows stay zero."""
    return count + -count % 64


@dataclass(frozen=True)
class Layout:
    """Tensor ranks are neighbours, so that their traffic stays inside a node; stages are farthest apart."""

    tensor: int = 1
    pipeline: int = 1
    data: int = 1

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.data

    def rank_at(self, stage: int, data_rank: int, tensor_rank: int) -> int:
        return (stage * self.data + data_rank) * self.tensor + tensor_rank

    def stage_of(self, rank: int) -> int:
        return rank // (self.data * self.tensor)

    def data_rank_of(self, rank: int) -> int:
        return rank // self.tensor % self.data

    def tensor_groups(self) -> list[list[int]]:
        return [list(range(first, first + self.tensor)) for first in range(0, self.ranks, self.tensor)]

    def data_groups(self) -> list[list[int]]:
        return [
            [self.rank_at(stage, data_rank, tensor_rank) for data_rank in range(self.data)]
            for stage in range(self.pipeline)
            for tensor_rank in range(self.tensor)
        ]

    def pipeline_groups(self) -> list[list[int]]:
        stride = self.data * self.tensor
        return [list(range(first, self.ranks, stride)) for first in range(stride)]

    def __str__(self) -> str:
        return f"tensor {self.tensor} × pipeline {self.pipeline} × data {self.data}"
