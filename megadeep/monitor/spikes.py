"""Detects loss spikes that harm the model, and chooses which batches a rollback skips.

An outlier in the training loss only raises a suspicion, because the batch may just be unusual. The loss on a
fixed batch confirms the spike, since it moves only if the weights do.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

WINDOW_STEPS = 50
MAX_ATTEMPTS = 4
NON_FINITE_IN_A_ROW = 3

_STEPS_BEFORE_JUDGING = 20
_DEVIATIONS = 6
# A very smooth run has tiny deviations, so a jump must also be this large to be worth a rollback.
_LEAST_LOSS_JUMP = 0.25  # nats
# The least jump in the log of the gradient norm, by how many steps in a row show it. A single odd batch, such
# as a table of spaces, can raise the norm tenfold, and clipping handles that.
_LEAST_GRADIENT_JUMPS = {1: math.log(100), 2: math.log(10)}
_CHECK_EVERY, _RECHECK_EVERY = 25, 5  # steps between fixed-batch losses: normally, and under suspicion
_STEPS_TO_HEAL = 10
_DIVERGED_RISE = 1.0  # nats
_LEVEL_STEPS = 100  # Harm is a rise over the best level of this many steps.


class Spike(NamedTuple):
    step: int
    signal: str  # "loss", "grad_norm", "fixed_loss" or "non-finite"
    value: float = math.nan
    usual: float = math.nan
    position: int = 0  # in the data, after that step

    def __str__(self) -> str:
        if self.signal == "non-finite":
            return f"{NON_FINITE_IN_A_ROW} steps in a row were not finite, up to step {self.step}"
        return (
            f"{self.signal} jumped to {self.value:.4g} at step {self.step}, from about {self.usual:.4g}, "
            "and the loss on a fixed batch stayed high"
        )


class Level(NamedTuple):
    """The fixed-batch loss and the training loss at a step when the model was healthy."""

    step: int
    fixed: float
    training: float


@dataclass
class SpikeWatch:
    """Checks each step for a spike. Its state is checkpointed, so a resume does not change its decisions."""

    window: list[tuple[float, float]] = field(default_factory=list)  # loss and gradient norm
    non_finite: int = 0  # steps in a row
    attempts: int = 0  # to get past `troubled_step`
    troubled_step: int = 0
    fixed_batch: int = 0  # its first sample
    levels: list[Level] = field(default_factory=list)
    lowest: Level | None = None  # the best level since the last reset
    suspect: Spike | None = None
    harmed: bool = False  # A spike was confirmed, and the run has continued without a rollback.
    saved_high: bool = False  # The fixed loss was high at the last save.
    healthy_checkpoint: int | None = None  # the step of the newest one

    def judge(
        self,
        step: int,
        loss: float,
        grad_norm: float,
        position: int,
        fixed_loss: Callable[[], float],
        next_loss: Callable[[], float] | None = None,
    ) -> Spike | None:
        """Records a step, and returns a spike once it is confirmed or the run is at its last step.

        `next_loss` is given only at the last step. It measures the next batch, and so shows the effect of the
        last update.
        """
        if not math.isfinite(loss + grad_norm):
            self.non_finite += 1
            stuck = self.non_finite % NON_FINITE_IN_A_ROW == 0
            return Spike(step, "non-finite", position=position) if stuck else None
        earlier, self.non_finite = self.window, 0
        self.window = [*earlier, (loss, grad_norm)][-WINDOW_STEPS:]
        if not self.suspect and not self.harmed and (outlier := _outlier(earlier, loss, grad_norm)):
            self.suspect = Spike(step, *outlier, position)
        if self.suspect:
            due = step > self.suspect.step and (step - self.suspect.step) % _RECHECK_EVERY == 0
        else:
            due = step % _CHECK_EVERY == 0
        return self._check(step, position, fixed_loss(), next_loss) if due or next_loss else None

    def _check(
        self, step: int, position: int, fixed: float, next_loss: Callable[[], float] | None
    ) -> Spike | None:
        best, training = self._best, statistics.median(loss for loss, _ in self.window[-_RECHECK_EVERY:])
        if next_loss and self.is_high(fixed):
            training = max(training, next_loss())
        # Both must be high: a model that is forgetting the fixed batch, as it learns others, is not harmed.
        if not self.is_high(fixed) or (
            math.isfinite(fixed) and training < best.training + _LEAST_LOSS_JUMP / 2
        ):
            recent = [level for level in self.levels if level.step > step - _LEVEL_STEPS]
            self.levels, self.suspect, self.harmed = [*recent, Level(step, fixed, training)], None, False
            self.lowest = min(self.lowest or best, self.levels[-1], key=lambda level: level.fixed)
            if step > self.troubled_step:
                self.attempts = 0
            return None
        if self.harmed:
            return None
        spike = self.suspect = self.suspect or Spike(step, "fixed_loss", fixed, best.fixed, position)
        if step - spike.step < _STEPS_TO_HEAL and not next_loss:
            return None
        self.suspect, self.harmed = None, True
        return spike

    @property
    def _best(self) -> Level:
        return min(self.levels, key=lambda level: level.fixed)

    def is_high(self, fixed: float) -> bool:
        return not fixed <= self._best.fixed + _LEAST_LOSS_JUMP

    @property
    def lowest_fixed(self) -> float:
        return (self.lowest or self._best).fixed

    def has_diverged(self, fixed: float, next_loss: Callable[[], float]) -> bool:
        """Whether the model has diverged at the end of a run, by a spike or by a slow but large rise."""
        lowest = self.lowest or self._best
        is_far_above = fixed > lowest.fixed + _DIVERGED_RISE
        return self.harmed or (is_far_above and next_loss() > lowest.training + _DIVERGED_RISE)

    def begin(self, step: int, fixed: float) -> None:
        """Resets the healthy level to the model's current loss."""
        self.levels, self.suspect, self.harmed = [Level(step, fixed, fixed)], None, False
        self.lowest = self.levels[0]

    def next_attempt(self, spike: Spike, step: int, batch: int) -> range:
        """Counts another rollback, and returns the samples that it skips: about four times as many each time.

        `step` is the step at which the spike was confirmed. The batch before the spike is skipped too,
        because a step's loss shows the harm of the previous update.
        """
        back, ahead = 2 * 4**self.attempts, 4**self.attempts - 1
        self.attempts, self.troubled_step = self.attempts + 1, max(self.troubled_step, step)
        return range(max(0, spike.position - back * batch), spike.position + ahead * batch)


def _outlier(
    earlier: list[tuple[float, float]], loss: float, grad_norm: float
) -> tuple[str, float, float] | None:
    """Returns the name, value and median of the signal that is an outlier at this step, if there is one."""
    if len(earlier) < _STEPS_BEFORE_JUDGING:
        return None
    losses, norms = zip(*earlier, strict=True)
    if _stands_out(loss, list(losses), _LEAST_LOSS_JUMP):
        return "loss", loss, statistics.median(losses)
    logs = [math.log(max(norm, 1e-30)) for norm in (*norms, grad_norm)]
    if any(_stands_out(min(logs[-n:]), logs[:-1], jump) for n, jump in _LEAST_GRADIENT_JUMPS.items()):
        return "grad_norm", grad_norm, statistics.median(norms)
    return None


def _stands_out(value: float, window: list[float], least_jump: float) -> bool:
    """Whether `value` is far above the window. It uses medians, so that one outlier cannot hide the next."""
    usual = statistics.median(window)
    deviation = 1.4826 * statistics.median(abs(earlier - usual) for earlier in window)
    return value - usual > max(_DEVIATIONS * deviation, least_jump)
