"""Each layer's gradient, update and activations, summed over the ranks by global layer number.

Parameters are read straight from the flat buffers: a few operations a buffer, and one transfer in all.
"""

import functools
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.model import signals
from megadeep.model.stage import Stage
from megadeep.optim.buffers import PARAMETER_ALIGNMENT
from megadeep.optim.memory import FlatMemory
from megadeep.parallel.shard import slots_of

_COLUMNS = (*signals.COLUMNS, "gradient", "weight", "update")


class LayerSignals:
    def __init__(self, stage: Stage, memory: list[FlatMemory], device: torch.device) -> None:
        """`memory` holds the tensors that train. Frozen ones count in no signal."""
        self.stage, self.memory = stage, memory
        self.optimizer_shards = [held.owned for held in memory]
        stacks = stage.spec.config.stacks
        self.places = [(depth.stack, layer) for depth in stacks for layer in range(depth.layers)]
        firsts = accumulate((depth.layers for depth in stacks), initial=0)
        self.first_row = {depth.stack: first for depth, first in zip(stacks, firsts, strict=False)}
        # The last row takes what belongs to no layer: embeddings, head and final norms.
        self.sums = torch.zeros(len(self.places) + 1, len(_COLUMNS), dtype=torch.float64, device=device)
        self.active = False
        self._weights_before: list[Tensor] = []

    def begin(self) -> None:
        self.active = True
        self.sums.zero_()
        group = self.stage.runtime.group
        if group.sequence or group.rank == 0:  # Else all tensor ranks hold the same stream.
            self.stage.signal_sums = {stack: self.sums[first:] for stack, first in self.first_row.items()}

    def before_update(self, gradient_scale: float) -> None:
        self._weights_before = [owned.state["weight"].clone() for owned in self.optimizer_shards]
        self._add("gradient", [held.own_gradients for held in self.memory])
        self.sums[:, _COLUMNS.index("gradient")] *= gradient_scale**2
        self._add("weight", self._weights_before)

    def _add(self, column: str, flats: list[Tensor]) -> None:
        """`flats` holds, for each buffer, values for this rank's ZeRO range of it."""
        for owned, rows, flat in zip(self.optimizer_shards, self._rows, flats, strict=True):
            if owned.primary:
                norms = torch.linalg.vector_norm(flat.view(-1, PARAMETER_ALIGNMENT), dim=1)
                self.sums[:, _COLUMNS.index(column)].index_add_(0, rows, norms.double().square())

    def end(self) -> list[dict[str, Any]]:
        """A record for each layer of the model, on every rank."""
        if self._weights_before:
            pairs = zip(self._weights_before, self.optimizer_shards, strict=True)
            self._add("update", [before.sub_(owned.state["weight"]) for before, owned in pairs])
        self.active, self._weights_before, self.stage.signal_sums = False, [], None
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

    @functools.cached_property
    def _rows(self) -> list[Tensor]:
        """Maps each aligned chunk of this rank's range of each buffer to its layer's row in the sums."""
        row_of = {
            slot.module: self.first_row[stack] + layer
            for (stack, layer), block in self.stage.blocks().items()
            for slot in slots_of(block)
        }
        found = []
        for held in self.memory:
            buffer, share = held.buffer, len(held.own_weights)
            rows = torch.tensor([row_of.get(slot.module, len(self.places)) for slot, _ in buffer.slots])
            starts = torch.tensor([offset for _, offset in buffer.slots])
            chunks = torch.arange(held.data_rank * share, (held.data_rank + 1) * share, PARAMETER_ALIGNMENT)
            found.append(rows[torch.searchsorted(starts, chunks, right=True) - 1].to(self.sums.device))
        return found
