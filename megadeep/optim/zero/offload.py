"""Updating offloaded state: it comes to the device part by part, and goes back.

The device's own kernels update it, so the result has the same bits as without offload. The parts go in the
order of the next forward pass, which starts as soon as the first is back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, cycle

import torch
from torch import Tensor

from megadeep.config.zero import LEAST_OFFLOAD_PARTS, OFFLOAD_STREAMS
from megadeep.optim.memory import FlatMemory
from megadeep.optim.side_stream import Job, SideStream, Wait


class Offload:
    def __init__(self, memory: list[FlatMemory], buckets_at_once: int, device: torch.device) -> None:
        self._homes, self._is_on_gpu = _cut(memory, buckets_at_once), device.type == "cuda"
        self._streams = [SideStream(device) for _ in range(OFFLOAD_STREAMS)]
        size = max(map(_elements, self._homes), default=0)
        staging = [torch.zeros(size, device=device) for _ in self._streams]
        # The same parts, as views of the staging memory.
        self.parts = [_staged(part, flat) for part, flat in zip(self._homes, cycle(staging))]
        self._updated: dict[int | None, list[Wait]] = {}

    def update(self, of_part: Callable[[int], None], beside_passes: bool) -> None:
        """Calls `of_part` with the number of each of `parts`, while that holds its values."""
        self._updated = defaultdict(list)
        for (number, part), stream in zip(enumerate(self.parts), cycle(self._streams)):
            wait = stream.run(self._update(number, of_part))
            for bucket in {held.buffer.key.bucket for held in part}:
                self._updated[bucket].append(wait)
            if not beside_passes:
                wait()

    def await_update(self, bucket: int | None) -> None:
        for wait in self._updated.get(bucket, ()):
            wait()

    def visit(self) -> Iterator[list[FlatMemory]]:
        """Yields each of `parts` with its values, to be read."""
        for number, part in enumerate(self.parts):
            self._fetch(number)
            yield part

    def round_masters(self) -> None:
        """Makes the weights from masters that the host has written."""
        for home, staged in zip(chain(*self._homes), chain(*self.parts), strict=True):
            _round(staged.owned.state["weight"].copy_(home.owned.state["weight"], non_blocking=True), home)

    def synchronize(self) -> None:
        """Afterwards the host may read and write the state."""
        self._updated = {}
        for stream in self._streams:
            stream.join()
        if self._is_on_gpu:
            torch.cuda.current_stream().synchronize()

    def _update(self, number: int, of_part: Callable[[int], None]) -> Job:
        self._fetch(number)
        of_part(number)
        for home, staged in zip(self._homes[number], self.parts[number], strict=True):
            _round(staged.owned.state["weight"], home)
            for kind, flat in staged.owned.state.items():
                home.owned.state[kind].copy_(flat, non_blocking=True)
        yield from ()

    def _fetch(self, number: int) -> None:
        for home, staged in zip(self._homes[number], self.parts[number], strict=True):
            for kind, flat in staged.own_tensors.items():
                flat.copy_(home.own_tensors[kind], non_blocking=True)


def _round(master: Tensor, home: FlatMemory) -> None:
    if home.own_weights.data_ptr() == home.owned.state["weight"].data_ptr():  # fp32 on the host
        return
    is_near = home.own_weights.device == master.device
    home.own_weights.copy_(master if is_near else master.to(home.own_weights.dtype), non_blocking=True)


def _cut(memory: list[FlatMemory], buckets_at_once: int) -> list[list[FlatMemory]]:
    """The layers' matrices stay whole, for Muon and its like. The tables are cut to a bucket's size."""
    of_buckets: dict[int, list[FlatMemory]] = defaultdict(list)
    for held in memory:
        if held.buffer.key.bucket is not None:
            of_buckets[held.buffer.key.bucket // buckets_at_once].append(held)
    rest = [held for held in memory if held.buffer.key.bucket is None]
    room = max([_elements(rest) // LEAST_OFFLOAD_PARTS, *map(_elements, of_buckets.values())])
    first: list[list[FlatMemory]] = []
    for held in rest:
        has_routers = any(slot.shards[0].tensor.is_layer_matrix for slot, _ in held.buffer.slots)
        for part in [held] if has_routers else held.parts(room // len(held.own_tensors)):
            if not first or _elements([*first[-1], part]) > room:
                first.append([])
            first[-1].append(part)
    return [*first, *of_buckets.values()]


def _elements(part: list[FlatMemory]) -> int:
    return sum(len(flat) for held in part for flat in held.own_tensors.values())


def _staged(part: list[FlatMemory], staging: Tensor) -> list[FlatMemory]:
    sizes = [len(flat) for held in part for flat in held.own_tensors.values()]
    views = iter(staging[: sum(sizes)].split(sizes))
    staged = []
    for held in part:
        owned = replace(held.owned, state={kind: next(views) for kind in held.owned.state})
        staged.append(replace(held, owned=owned, own_gradients=next(views)))
    return staged
