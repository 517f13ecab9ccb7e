"""Each layer's gradient, update and activations, summed over the ranks by global layer number.

Parameters are read straight from the flat buffers: a few operations a buffer, and one transfer in all.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from megadeep.model import signals
from megadeep.model.stage import Stage
from megadeep.optim.buffers import PARAMETER_ALIGNMENT, BufferKey
from megadeep.optim.memory import FlatMemory
from megadeep.parallel.shard import slots_of

_COLUMNS = (*signals.COLUMNS, "gradient", "weight", "update")


class LayerSignals:
    def __init__(self, stage: Stage, device: torch.device) -> None:
        self.stage = stage
        stacks = stage.spec.config.stacks
        self.places = [(depth.stack, layer) for depth in stacks for layer in range(depth.layers)]
        firsts = accumulate((depth.layers for depth in stacks), initial=0)
        self.first_row = {depth.stack: first for depth, first in zip(stacks, firsts, strict=False)}
        # The last row takes what belongs to no layer: embeddings, head and final norms.
        self.sums = torch.zeros(len(self.places) + 1, len(_COLUMNS), dtype=torch.float64, device=device)
        self.active = False
        self._slots: dict[BufferKey, Tensor] = {}  # each parameter's row, and its offset in the buffer

    def begin(self) -> None:
        self.active = True
        self.sums.zero_()
        group = self.stage.runtime.group
        if group.sequence or group.rank == 0:  # Else all tensor ranks hold the same stream.
            self.stage.signal_sums = {stack: self.sums[first:] for stack, first in self.first_row.items()}

    @contextmanager
    def updating(self, memory: list[FlatMemory], gradient_scale: float) -> Iterator[None]:
        """Encloses the update of some buffers, which are on the device. Frozen ones count in no signal."""
        counted = [(held, self._rows(held)) for held in memory if held.owned.primary]
        before = [held.owned.state["weight"].clone() for held, _ in counted]
        for (held, rows), weights in zip(counted, before, strict=True):
            self._add("gradient", rows, held.own_gradients, gradient_scale)
            self._add("weight", rows, weights)
        yield
        for (held, rows), weights in zip(counted, before, strict=True):
            self._add("update", rows, weights.sub_(held.owned.state["weight"]))

    def _add(self, column: str, rows: Tensor, flat: Tensor, scale: float = 1.0) -> None:
        norms = torch.linalg.vector_norm(flat.view(-1, PARAMETER_ALIGNMENT), dim=1)
        self.sums[:, _COLUMNS.index(column)].index_add_(0, rows, norms.double().square(), alpha=scale**2)

    def end(self) -> list[dict[str, Any]]:
        """A record for each layer of the model, on every rank."""
        self.active, self.stage.signal_sums = False, None
        dist.all_reduce(self.sums)
        tokens, variance, branch, skip, gradient, weight, update = self.sums[:-1].unbind(dim=1)
        columns = {
            "grad_norm": gradient.sqrt(),
            "activation_variance": variance / tokens,
            "branch_ratio": (branch / skip).sqrt(),
            "update_ratio": (update / weight.where(update != 0, 1)).sqrt(),  # 0 in a frozen layer
        }
        rows = torch.stack(list(columns.values()), dim=1).tolist()
        return [
            {"stack": stack, "layer": layer, **dict(zip(columns, row, strict=True))}
            for (stack, layer), row in zip(self.places, rows, strict=True)
        ]

    def _rows(self, held: FlatMemory) -> Tensor:
        """Maps each aligned chunk of this rank's range of a buffer to its layer's row in the sums."""
        if (key := held.buffer.key) not in self._slots:
            found = [(self._row_of.get(slot.module, len(self.places)), at) for slot, at in held.buffer.slots]
            self._slots[key] = torch.tensor(found).t().contiguous().to(self.sums.device)
        rows, starts = self._slots[key]
        stop = held.first + len(held.own_weights)
        chunks = torch.arange(held.first, stop, PARAMETER_ALIGNMENT, device=self.sums.device)
        return rows[torch.searchsorted(starts, chunks, right=True) - 1]

    @functools.cached_property
    def _row_of(self) -> dict[nn.Module, int]:
        return {
            slot.module: self.first_row[stack] + layer
            for (stack, layer), block in self.stage.blocks().items()
            for slot in slots_of(block)
        }
