"""The trials of one probe: each rule at each size and learning rate, on one narrowed config."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any

import torch.distributed as dist

from megadeep.config.programme import programme
from megadeep.config.ranges import refuse_beyond_fp32
from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.model.own.trial import try_own_classes
from megadeep.model.spec import ModelSpec
from megadeep.probe.narrowing import Room, changed, differences, narrowed, resized, with_heads
from megadeep.runtime.compute import choose_compute
from megadeep.runtime.device import choose_device, free_memory
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world
from megadeep.train.batches import Batches
from megadeep.train.inputs import check_optimizer, checked_data, spec_for, vocabulary_of

STEPS_TO_SEE = 200


class Survey:
    def __init__(self, config: Config, depths: Sequence[int] = (), widths: Sequence[int] = ()) -> None:
        """`depths` and `widths` replace the config's. All sizes get the batches that suit the largest."""
        self.phases = programme(config)
        self.model, self.depths, self.widths = config.model, sorted(set(depths)), sorted(set(widths))
        for hidden in widths:
            if hidden % (head := config.model.head_width):
                raise UserError(f"--hidden {hidden} must be a multiple of the config's head width, {head}")
        own, config = config, self._sized(config, max(depths, default=0), max(widths, default=0))
        self.device = choose_device(config.run.device, Launch())
        refuse_beyond_fp32(config)
        self.data = checked_data(config)
        self._check_optimizer(own)
        room = Room(self.device.type, free_memory(self.device))
        self.config = narrowed(config, vocabulary_of(self.data), room, bool(widths), self.data.has_examples)
        self.narrowed = differences(config, self.config)
        if self.config.data != config.data:
            self.data = checked_data(self.config)

    def trials(
        self,
        rules: Sequence[str],
        lrs: Sequence[float],
        steps: int,
        warn: Callable[[str], None],
        warmup: int | None = None,
    ) -> Iterator[dict[str, Any]]:
        config, device = self.config, self.device
        world = join_world(Launch(), device)
        try:
            from megadeep.probe.trial import run_trial  # DeepSpeed reads the device on import.

            compute = choose_compute(config, Launch(), world, warn)
            batches, warn_once = Batches(self.data, config.train, config.run.seed, 0, 1), cache(warn)
            for rule, layers, hidden, lr in product(rules, self.depths or [0], self.widths or [0], lrs):
                variant = self._sized(self._variant(rule, lr, steps, warmup), layers, hidden)
                with compute.applied():
                    trial = run_trial(variant, vocabulary_of(self.data), batches, compute, steps, warn_once)
                gc.collect()  # An engine is full of cycles.
                yield trial | {"unseen": self.unseen(steps, warmup)}
        finally:
            dist.destroy_process_group()

    def steps_to_see(self) -> int:
        """The steps of a trial: enough for a collapse to show, unless the run itself is shorter."""
        return max(2, min(STEPS_TO_SEE, self.phases[-1].stop))

    def warmup_of(self, steps: int) -> int:
        """The config's own, unless a trial of so many steps would then hardly try the peak rate."""
        return own if (own := self._own_warmup) <= steps // 2 else steps // 10

    def unseen(self, steps: int, warmup: int | None) -> list[str]:
        """How such a trial differs from the first steps of the run itself, which may yet collapse."""
        tried = self.warmup_of(steps) if warmup is None else warmup
        gaps = {
            f"steps after the first {steps}": steps < self.steps_to_see(),
            f"the config's own {', '.join(self.narrowed)}": bool(self.narrowed),
            f"its warm-up of {self._own_warmup:,} steps": tried != self._own_warmup,
            "its later phases": self.phases[0].stop < self.steps_to_see() and len(self.phases) > 1,
            "its starting weights": bool(self.config.train.init_from or self.config.train.branch_from),
        }
        return [gap for gap, exists in gaps.items() if exists]

    def _check_optimizer(self, config: Config) -> None:
        """Patterns must match the config's own model. A trial of another depth may lack their layers."""
        spec = ModelSpec(
            config.model, vocabulary_of(self.data), config.data.seq_len, freeze=config.train.freeze
        )
        if spec.freeze or config.optimizer.groups:
            tried = try_own_classes(spec_for(self.data, spec).config, spec.seq_len, self.device)
            spec = replace(spec, traces=tried.traces)
        check_optimizer(config, spec, self.device)

    @property
    def _own_warmup(self) -> int:
        config = self.phases[0].config
        tokens = config.optimizer.warmup_tokens
        return config.optimizer.warmup_steps if tokens is None else -(-tokens // config.tokens_per_step)

    def _sized(self, config: Config, layers: int, hidden: int) -> Config:
        """Returns the config at this depth and width, with the proportions of the user's model.

        That includes the ratio of its two stacks. 0 leaves a size as it is.
        """
        model, keys = self.model, {}
        if layers:
            keys = {
                "layers": layers,
                "encoder_layers": math.ceil(model.encoder_layers * layers / model.layers),
            }
        if hidden:
            keys |= with_heads(model, hidden // model.head_width, model.head_width)
        return resized(config, keys)

    def _variant(self, rule: str, lr: float, steps: int, warmup: int | None) -> Config:
        """The user's constants and multipliers were chosen for their rule, so other rules go without."""
        model: dict[str, Any] = {"residual": rule}
        own = self.config.optimizer
        optimizer: dict[str, Any] = {"lr": lr, "min_lr": min(own.final_lr, lr), "warmup_tokens": None}
        optimizer["warmup_steps"] = self.warmup_of(steps) if warmup is None else warmup
        optimizer["initial_lr"] = min(own.initial_lr, lr)
        if own.decay_tokens:
            per_step = self.phases[0].config.tokens_per_step
            optimizer |= {"decay_tokens": None, "decay_steps": -(-own.decay_tokens // per_step)}
        optimizer["depth_scaling"] = "derived" if own.depth_scaling == "stored" else own.depth_scaling
        train = {"steps": max(steps, self.phases[-1].stop), "tokens": None}
        if rule != self.config.model.residual:
            model |= dict.fromkeys(("alpha", "beta", "norm_eps"))
            optimizer |= dict.fromkeys(("norm_rate", "branch_rate"))
        return changed(self.config, model=model, optimizer=optimizer, train=train)
