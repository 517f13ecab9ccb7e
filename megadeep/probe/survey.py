"""The trials of one probe: each rule at each learning rate, on one narrowed config."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch.distributed as dist

from megadeep.config.whole import Config
from megadeep.probe.narrowing import Room, changed, differences, narrowed
from megadeep.runtime.compute import choose_compute
from megadeep.runtime.device import choose_device, free_memory
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world
from megadeep.train.batches import Batches
from megadeep.train.inputs import checked_data, vocabulary_of


class Survey:
    def __init__(self, config: Config) -> None:
        self.device = choose_device(config.run.device, Launch())
        self.data = checked_data(config)
        room = Room(self.device.type, free_memory(self.device))
        self.config = narrowed(config, vocabulary_of(self.data), room)
        self.narrowed = differences(config, self.config)
        if self.config.data != config.data:
            self.data = checked_data(self.config)

    def trials(
        self, rules: Sequence[str], lrs: Sequence[float], steps: int, warn: Callable[[str], None]
    ) -> Iterator[dict[str, Any]]:
        config, device = self.config, self.device
        world = join_world(Launch(), device)
        try:
            from megadeep.probe.trial import run_trial  # DeepSpeed reads the device on import.

            compute = choose_compute(config, Launch(), world, warn)
            batches = Batches(self.data, config.train, config.run.seed, 0, 1)
            for variant in (self._variant(rule, lr) for rule in rules for lr in lrs):
                with compute.applied():
                    trial = run_trial(variant, vocabulary_of(self.data), batches, compute, steps)
                gc.collect()  # An engine is full of cycles.
                yield trial
        finally:
            dist.destroy_process_group()

    def _variant(self, rule: str, lr: float) -> Config:
        """The user's constants and multipliers were chosen for their rule, so other rules go without."""
        model: dict[str, Any] = {"residual": rule}
        optimizer: dict[str, Any] = {"lr": lr, "min_lr": 0}
        if rule != self.config.model.residual:
            model |= dict.fromkeys(("alpha", "beta", "norm_eps"))
            optimizer |= dict.fromkeys(("norm_rate", "branch_rate"))
        return changed(self.config, model=model, optimizer=optimizer)
