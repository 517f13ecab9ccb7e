"""The batch, the run's length and the learning-rate curve. Megatron-LM counts all of them in samples."""

import math
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

from megadeep.errors import UserError
from megadeep.migrate.megatron.flags import Flags, number
from megadeep.migrate.translation import Translation

_SCHEDULES = {name: name for name in ("constant", "linear", "cosine", "wsd")}
_SCHEDULES["inverse-square-root"] = "inverse-sqrt"
_SHAPES = {name: name for name in ("linear", "cosine", "exponential", "1-sqrt")} | {"minus_sqrt": "1-sqrt"}
_LIMITS = ("--train-iters", "--train-samples", "--train-tokens")
_MOST_BATCH_SIZES = 1000  # A config file has room for about three times as many phases.


class _Stage(NamedTuple):
    batch: int
    steps: int


def translate_schedule(flags: Flags, batch: int, result: Translation) -> None:
    length = flags.required("--seq-length")
    flags.required("--lr")
    if not (batch and length):
        raise UserError("--global-batch-size, --micro-batch-size and --seq-length cannot be 0")

    def samples(prefix: str, *units: str) -> Fraction | None:
        """The first of these flags that is set, in samples."""
        size = {"tokens": Fraction(1, length), "samples": Fraction(1), "iters": Fraction(batch)}
        return next((value * size[unit] for unit in units if (value := flags[f"{prefix}-{unit}"])), None)

    stages = _stages(flags, batch)
    if len(limits := [name for name in _LIMITS if flags[name]]) > 1:
        result.remark(", ".join(limits), "the run ends at whichever comes first")
    trained = sum(stage.batch * stage.steps for stage in stages)
    schedule = flags.choice("--lr-decay-style", _SCHEDULES, "linear")
    end = samples("--lr-decay", "tokens", "samples", "iters") or samples(
        "--train", "iters", "samples", "tokens"
    )
    assert end is not None
    if (share := flags["--lr-warmup-fraction"]) is None:
        warmup = samples("--lr-warmup", "tokens", "samples", "iters") or Fraction(0)
    else:
        warmup = Fraction(str(share)) * end
    ends_apart = schedule != "constant" and end != trained

    keys: dict[str, Any] = {"train.global_batch": stages[0].batch, "optimizer.schedule": schedule}
    if (
        len(stages) == 1
        and stages[0].batch == batch
        and not warmup % batch
        and not (ends_apart and end % batch)
    ):
        keys |= {"train.steps": stages[0].steps, "optimizer.warmup_steps": warmup // batch}
        keys |= {"optimizer.decay_steps": end // batch} if ends_apart else {}
    else:
        keys |= {"train.tokens": trained * length, "optimizer.warmup_tokens": round(warmup * length)}
        keys |= {"optimizer.decay_tokens": round(end * length)} if ends_apart else {}
    if schedule == "wsd":
        decay = samples("--lr-wsd-decay", "samples", "iters") or flags.required("--lr-wsd-decay-iters")
        keys["optimizer.decay_share"] = float(decay / end)
        keys["optimizer.decay_shape"] = flags.choice("--lr-wsd-decay-style", _SHAPES, "linear")
    if len(stages) > 1:
        starts = accumulate(stage.steps for stage in stages)
        keys["phases"] = [
            {"after_step": start, "set": {"train.global_batch": stage.batch}}
            for start, stage in zip(starts, stages[1:], strict=False)
        ]
        result.remark("--rampup-batch-size", f"it is {len(stages)} phases, and each ends with a checkpoint")
    result.settings |= keys


def _stages(flags: Flags, batch: int) -> list[_Stage]:
    """Each batch size with its steps, up to the first limit on the run's length."""
    steps_left, samples, tokens = (flags[name] for name in _LIMITS)
    if not (steps_left or samples or tokens):
        raise UserError(
            "--train-iters or --train-samples is required; give it after --, as `-- --train-iters N`"
        )
    stages, done = [], 0
    for size, until in _ramp(flags["--rampup-batch-size"], batch):
        limits = [
            math.inf if until is None else max(0, math.ceil((until - done) / size)),
            steps_left if flags["--train-iters"] else math.inf,
            (samples - done) // size if samples else math.inf,
            max(0, math.ceil((Fraction(tokens, flags["--seq-length"]) - done) / size))
            if tokens
            else math.inf,
        ]
        if steps := int(min(limits)):
            stages.append(_Stage(size, steps))
            done, steps_left = done + size * steps, (steps_left or 0) - steps
    if not stages:
        raise UserError(f"--train-samples {samples} is less than one batch")
    return stages


def _ramp(words: list[str] | None, batch: int) -> list[tuple[int, Fraction | None]]:
    """Each batch size, with the number of samples at which the next one takes over."""
    if words is None:
        return [(batch, None)]
    numbers = [number("--rampup-batch-size", word) for word in words]
    if len(numbers) != 3 or not all(numbers) or numbers[0] > batch or (batch - numbers[0]) % numbers[1]:
        raise UserError(
            "--rampup-batch-size takes a first batch size, an increment that leads from it to "
            f"--global-batch-size {batch}, and a number of samples"
        )
    start, increment, samples = numbers
    if len(sizes := range(start, batch, increment)) > _MOST_BATCH_SIZES:
        raise UserError(
            f"--rampup-batch-size has over {_MOST_BATCH_SIZES:,} batch sizes; use a larger increment"
        )
    rising = [(size, Fraction(samples * count, len(sizes))) for count, size in enumerate(sizes, 1)]
    return [*rising, (batch, None)]
