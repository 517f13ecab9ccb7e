"""How many of a step's tokens chose each expert, and the bias that evens that out.

The counts are integers, and cover the whole batch, so every layout sums them to the same numbers.
"""

from typing import Any

import torch
import torch.distributed as dist

from megadeep.model.experts.mixture import Mixture
from megadeep.model.stage import Stage


class ExpertLoads:
    """Its methods are collective, and only `add_to` waits for the device."""

    def __init__(self, stage: Stage) -> None:
        """The stage's parameters must have their memory."""
        model, device = stage.spec.config, stage.runtime.backend.device
        assert model.experts is not None
        self.config = model.experts
        places = ((d.stack, layer) for d in model.stacks for layer in self.config.mixture_layers(d.layers))
        self.rows = {place: row for row, place in enumerate(places)}
        self.counts = torch.zeros(len(self.rows), self.config.count, dtype=torch.int64, device=device)
        self._steered: dict[int, Mixture] = {}
        for place, block in stage.blocks().items():
            for mixture in (module for module in block.modules() if isinstance(module, Mixture)):
                if stage.runtime.group.rank == 0:  # All tensor ranks make the same choices.
                    mixture.loads = self.counts[self.rows[place]]
                is_frozen = stage.spec.is_frozen(mixture.balance_name)
                if self.config.balance == "bias" and not is_frozen:
                    self._steered[self.rows[place]] = mixture

    def begin(self) -> None:
        self.counts.zero_()

    def end(self, updated: bool) -> None:
        """Sums the ranks' counts. After a step that `updated` the weights, it moves the biases too."""
        dist.all_reduce(self.counts)
        if updated and self._steered:
            totals, count = self.counts.sum(dim=1, keepdim=True), self.config.count
            lacking = (totals - count * self.counts).maximum(-totals)
            # A move of all biases changes no choice, but it would add up over a run, and cost them digits.
            centred = count * lacking - lacking.sum(dim=1, keepdim=True)
            moves = (centred / (count * totals).clamp(min=1)).mul_(self.config.balance_rate).unbind()
            biases = [mixture.balance for mixture in self._steered.values()]
            torch._foreach_add_(biases, [moves[row] for row in self._steered])

    def add_to(self, layers: list[dict[str, Any]]) -> None:
        """Gives each mixture's record the tokens that chose each expert in the last step."""
        counts = self.counts.tolist()
        for layer in layers:
            if (row := self.rows.get((layer["stack"], layer["layer"]))) is not None:
                layer["expert_tokens"] = counts[row]
