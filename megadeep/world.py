"""Agreement between all ranks on small things: errors, decisions, records. It travels on the CPU."""

import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from megadeep.errors import ReportedError, RunError

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """The default is one rank, which needs no process group."""

    rank: int = 0
    size: int = 1
    group: dist.ProcessGroup | None = None

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def side_channel(self, timeout: timedelta | None = None) -> "World":
        """The same ranks on connections of their own, for use by another thread. All ranks must call it."""
        if self.size == 1:
            return self
        return World(self.rank, self.size, dist.new_group(backend="gloo", timeout=timeout))

    def max(self, values: Sequence[int]) -> list[int]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.int64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.group)
        return tensor.tolist()

    def barrier(self) -> None:
        self.max([0])

    def all_gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def gather(self, value: T) -> list[T]:
        """Every rank's value on the leader; an empty list elsewhere."""
        values: list[Any] = [value] * self.size if self.leads else []
        if self.size > 1:
            dist.gather_object(value, values or None, dst=0, group=self.group)
        return values

    def together(self, action: Callable[[], T], alike: bool = False) -> T:
        """Run `action` on every rank. If it reports a failure on any of them, all raise the first one.

        With `alike`, all ranks have the same input, so a mistake that only some meet is their host's.
        """
        failure: ReportedError | None = None
        try:
            result = action()
        except ReportedError as error:
            failure = error
        some_failed, some_did_not = self.max([failure is not None, failure is None])
        if some_failed:
            raise self._first(failure, hosts_fault=alike and bool(some_did_not))
        return result

    def _first(self, failure: ReportedError | None, hosts_fault: bool) -> ReportedError:
        outcomes = self.all_gather((socket.gethostname(), failure))
        host, first = next((host, error) for host, error in outcomes if error is not None)
        if host != outcomes[0][0]:
            first.args = (f"on {host}: {first}",)
        first = RunError(*first.args) if hosts_fault else first
        first.known_to_all_ranks = True
        return first

    def on_leader(self, action: Callable[[], T]) -> T:
        """Run `action` on the leader. All ranks get its result, or raise its failure."""
        result: list[Any] = [self.together(action if self.leads else lambda: None)]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self.group)
        return result[0]
