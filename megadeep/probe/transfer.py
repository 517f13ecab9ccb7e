"""Whether one learning rate suits all the sizes that a probe has tried."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Trial = dict[str, Any]

_MOST_LR_RATIO, _MOST_CHANGE_RATIO = 2.0, 3.0
_STEPS_TO_RANK = 100  # Fewer say which rate starts fastest, not which ends best.


def transfer(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """A verdict for each rule that was tried at several sizes."""
    by_rule: dict[str, dict[tuple[int, int], list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in trials:
        by_rule[trial["rule"]][trial["layers"], trial["hidden"]].append(trial)
    return [_verdict(rule, list(sizes.values())) for rule, sizes in by_rule.items() if len(sizes) > 1]


def _verdict(rule: str, sizes: list[list[Trial]]) -> dict[str, Any]:
    """`sizes` has each size's trials, the smallest size first."""
    # At the lowest rate, the change is closest to linear in it.
    changes = [min(trials, key=lambda trial: trial["lr"])["output_change"][0] for trials in sizes]
    growth = max(changes) / changes[0] if changes[0] else math.inf
    ranked = len(sizes[0]) > 1 and len(sizes[0][0]["output_change"]) >= _STEPS_TO_RANK
    best = [min(trials, key=_last_losses) for trials in sizes] if ranked else []
    lrs = [trial["lr"] for trial in best]
    trouble = None
    if any(
        big["trouble"] and not small["trouble"]
        for each in sizes
        for small, big in zip(sizes[0], each, strict=True)
    ):
        trouble = "a learning rate that trains the smallest model fails in a larger one"
    elif lrs and max(lrs) > _MOST_LR_RATIO * min(lrs):
        trouble = f"the best learning rate moves {max(lrs) / min(lrs):.1f}×"
    elif not growth <= _MOST_CHANGE_RATIO:
        trouble = f"an update moves a larger model {growth:.1f}× as far as the smallest"
    return {
        "rule": rule,
        "change_growth": growth,
        "best_lr": [{key: trial[key] for key in ("layers", "hidden", "lr")} for trial in best],
        "trouble": trouble,
    }


def _last_losses(trial: Trial) -> float:
    loss = statistics.fmean(trial["loss"][-20:])
    return loss if math.isfinite(loss) else math.inf
