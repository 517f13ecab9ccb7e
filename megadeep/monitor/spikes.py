"""Telling a spike from noise, and choosing which batches a recovery skips."""

import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

WINDOW_STEPS = 50
MAX_ATTEMPTS = 4
_STEPS_BEFORE_JUDGING = 20
_DEVIATIONS = 6
# A very smooth run has tiny deviations, and a rollback is too dear to spend on a ripple.
_LEAST_LOSS_JUMP = 0.25  # nats
# By the steps in a row that show it. One odd batch, such as a table of spaces, gives tenfold; clipping copes.
_LEAST_GRADIENT_JUMPS = {1: math.log(100), 2: math.log(10)}
_NON_FINITE_IN_A_ROW = 3
_STEPS_TO_RECOVER = 5


class Spike(NamedTuple):
    step: int
    signal: str  # "loss", "grad_norm" or "non-finite"
    value: float = math.nan
    usual: float = math.nan

    def __str__(self) -> str:
        if self.signal == "non-finite":
            return f"{_NON_FINITE_IN_A_ROW} steps in a row were not finite, up to step {self.step}"
        return f"{self.signal} jumped to {self.value:.4g} at step {self.step}, from about {self.usual:.4g}"


@dataclass
class SpikeWatch:
    """All of it goes into each checkpoint, so a resumed run decides as an unbroken one would."""

    window: list[tuple[float, float]] = field(default_factory=list)  # loss and gradient norm
    skipped: list[tuple[int, int]] = field(default_factory=list)  # ranges of sample numbers, ascending
    non_finite: int = 0  # steps in a row
    attempts: int = 0  # to get past `troubled_step`
    troubled_step: int = 0

    def observe(self, step: int, loss: float, grad_norm: float) -> Spike | None:
        if not math.isfinite(loss + grad_norm):
            self.non_finite += 1
            return Spike(step, "non-finite") if self.non_finite % _NON_FINITE_IN_A_ROW == 0 else None
        earlier, self.non_finite = self.window, 0
        self.window = [*earlier, (loss, grad_norm)][-WINDOW_STEPS:]
        if len(earlier) >= _STEPS_BEFORE_JUDGING:
            losses, norms = zip(*earlier, strict=True)
            if _stands_out(loss, list(losses), _LEAST_LOSS_JUMP):
                return Spike(step, "loss", loss, statistics.median(losses))
            logs = [_log(norm) for norm in (*norms, grad_norm)]
            if any(_stands_out(min(logs[-n:]), logs[:-1], jump) for n, jump in _LEAST_GRADIENT_JUMPS.items()):
                return Spike(step, "grad_norm", grad_norm, statistics.median(norms))
        if step >= self.troubled_step + _STEPS_TO_RECOVER:
            self.attempts = 0
        return None

    def skip_around(self, spike: Spike, next_sample: int, batch: int) -> None:
        """Skip the batches around a spike, four times as many at each attempt.

        The batch before goes too: a loss shows the harm of the previous update.
        """
        back, ahead = 2 * 4**self.attempts, 4**self.attempts - 1
        self.attempts, self.troubled_step = self.attempts + 1, max(self.troubled_step, spike.step)
        ranges = sorted([*self.skipped, (max(0, next_sample - back * batch), next_sample + ahead * batch)])
        self.skipped = ranges[:1]
        for start, stop in ranges[1:]:
            if start <= self.skipped[-1][1]:
                self.skipped[-1] = (self.skipped[-1][0], max(stop, self.skipped[-1][1]))
            else:
                self.skipped.append((start, stop))

    def rewind(self, earlier: "SpikeWatch") -> None:
        """Take an earlier step's window, but keep what the spikes since then have taught."""
        self.window, self.non_finite = earlier.window, earlier.non_finite

    def first_sample(self, position: int, batch: int, later: int = 0) -> int:
        """Where the next batch starts, or the one `later` after it. No batch touches a skipped range."""
        for start, stop in self.skipped:
            if stop > position:
                room = max(0, start - position) // batch
                if later < room:
                    break
                position, later = stop, later - room
        return position + later * batch


def _log(norm: float) -> float:
    return math.log(max(norm, 1e-30))


def _stands_out(value: float, window: list[float], least_jump: float) -> bool:
    """Medians, so that an earlier outlier in the window hides no later one."""
    usual = statistics.median(window)
    deviation = 1.4826 * statistics.median(abs(earlier - usual) for earlier in window)
    return value - usual > max(_DEVIATIONS * deviation, least_jump)
