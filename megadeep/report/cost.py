"""Counts the tokens, FLOPs and seconds that have gone into a run's weights by each step.

Steps that a rollback or a resume has undone do not count. Those of a run that this one grew or branched from
do, and they are read from that run's logs.
"""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megadeep.config.model import ModelConfig
from megadeep.errors import UserError
from megadeep.model.cuts import token_flops
from megadeep.report.logs import Record, RunLogs, is_number, read_run
from megadeep.report.settings import Settings, Stretch, dotted, read_settings, section, stretches


class Cost(NamedTuple):
    """Running totals by step, from the step at which the run began. NaN means that one is not known."""

    steps: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    seconds: np.ndarray
    notes: list[str]  # what was estimated or left out

    def at(self, steps: np.ndarray) -> np.ndarray:
        """Returns the tokens, the FLOPs and the seconds at these steps, as three rows."""
        return np.array(
            [np.interp(steps, self.steps, row) for row in (self.tokens, self.flops, self.seconds)]
        )


def cost_of(logs: RunLogs, settings: Settings, descendants: tuple[Path, ...] = ()) -> Cost:
    """`descendants` are the folders whose history has led here, so that a circle of them ends."""
    began = int(logs.steps[0]) - 1 if len(logs.steps) else logs.last_step
    steps, notes = np.append(began, logs.steps), list[str]()
    starts = stretches(logs) or [Stretch(began, {})]
    # Each entry is for the step that leads to it. The first is for the steps before the run began.
    stretch = np.maximum(np.searchsorted([each.step for each in starts], steps) - 1, 0)
    configs = [dotted(start.get("config")) or settings for _, start in starts]
    tokens = _tokens(logs, steps, configs[stretch[:2][-1]])
    rates = [
        _token_flops(logs, each.start, config, notes) for each, config in zip(starts, configs, strict=True)
    ]
    flops = np.diff(tokens, prepend=0) * np.array(rates)[stretch]
    seconds = np.nan_to_num(_values(logs, "step_seconds", steps))
    if not began:
        flops[0] = 0
    elif earlier := _earlier(logs, settings, began, tokens[0], descendants):
        _, flops[0], seconds[0] = earlier.at(steps[0])
        notes += earlier.notes
    else:
        if shallower := _before_growth(logs):
            flops[0] = tokens[0] * _token_flops(logs, {}, configs[0] | shallower, notes)
        notes.append(
            f"the logs of steps 1 to {began:,} were not found, so their FLOPs are estimated, and their time "
            "is left out"
        )
    return Cost(steps, tokens, flops.cumsum(), seconds.cumsum(), list(dict.fromkeys(notes)))


def _values(logs: RunLogs, key: str, steps: np.ndarray) -> np.ndarray:
    values, curve = np.full(len(steps), np.nan), logs.curve(key)
    values[steps.searchsorted(curve.steps)] = curve.values
    return values


def _tokens(logs: RunLogs, steps: np.ndarray, first: Settings) -> np.ndarray:
    """The tokens read. Where a line lacks them, they are what a resume of that run takes them to be."""
    sizes = [first.get(key) for key in ("train.global_batch", "data.seq_len")]
    per_step = np.array([size if is_number(size) else np.nan for size in sizes]).prod()
    is_decoder = first.get("model.arch", "decoder") == "decoder"
    tokens = _values(logs, "tokens_read", steps)
    tokens = np.where(
        np.isnan(tokens), _values(logs, "tokens", steps) if is_decoder else steps * per_step, tokens
    )
    if not steps[0]:
        tokens[0] = 0
    elif len(steps) > 1:
        tokens[0] = tokens[1] - per_step
    elif logs.manifest:
        tokens[0] = logs.manifest.tokens_read
    known = np.isfinite(tokens)  # Someone else's line may lack them.
    return np.interp(steps, steps[known], tokens[known]) if known.sum() > 1 else tokens


def _token_flops(logs: RunLogs, start: Record, config: Settings, notes: list[str]) -> float:
    """The start's own figure or, if it logged none, a count from the description in a checkpoint."""
    if is_number(start.get("flops_per_token")):
        return float(start["flops_per_token"])
    if config and (saved := logs.manifest):
        with suppress(ValueError, KeyError, TypeError):
            length, freeze = int(config["data.seq_len"]), tuple(config["train.freeze"])
            model = ModelConfig.model_validate(section(config, "model"))
            return token_flops(replace(saved.spec, config=model, seq_len=length, freeze=freeze))
    if is_number(start.get("parameters")):
        notes.append(
            "the run has neither logged its FLOPs nor a checkpoint, so they are 6 × parameters × tokens"
        )
        return 6.0 * start["parameters"]
    return np.nan


def _before_growth(logs: RunLogs) -> Settings:
    """The depths and the streams that the model had before `grow`, if that made this run."""
    with suppress(LookupError, TypeError, AttributeError):
        grown = logs.events_of("grow")[0]
        was = [depth["from"] for depth in grown["layers"].values()]
        depths = dict(zip(("model.layers", "model.encoder_layers"), reversed(was), strict=False))
        return depths | {"model.streams": grown["streams"]["from"] if "streams" in grown else 1}
    return {}


def _earlier(
    logs: RunLogs, settings: Settings, began: int, tokens: float, descendants: tuple[Path, ...]
) -> Cost | None:
    """The cost of the run that trained the first steps. Only the disk is searched, never a URL in a log."""
    origins = logs.events_of("grow", "branch_from", "average", "rescue")
    if not origins or not isinstance(logs.folder, Path):
        return None
    origin, seen = origins[0], (*descendants, logs.folder.resolve())
    for folder in _places(origin, str(settings.get("run.dir", logs.folder)), logs.folder, began):
        if not os.path.isfile(folder / "events.jsonl") or folder.resolve() in seen:
            continue
        with suppress(UserError):
            parent = read_run(folder)
            cost = cost_of(parent, read_settings(parent), seen)
            # The folder may since have been emptied, and used for another run.
            is_older = parent.events and str(parent.events[0].get("time")) <= str(origin.get("time"))
            if is_older and began in cost.steps and cost.at(np.array(began))[0] == tokens:
                return cost
    return None


def _places(origin: Record, was_in: str, is_in: Path, step: int) -> list[Path]:
    """Where the earlier run may be: moved along with this one, or still in its first place."""
    named = origin.get("checkpoints") or [origin.get("checkpoint")]
    checkpoints = [Path(each) for each in named if isinstance(each, str)] if isinstance(named, list) else []
    folders = [each.parent.parent for each in reversed(checkpoints) if each.name.endswith(f"{step:08d}")]
    folders += [Path(origin["run"])] if isinstance(origin.get("run"), str) else []
    folders = [each for each in folders if each.is_absolute()]
    return [*(Path(os.path.normpath(is_in / os.path.relpath(each, was_in))) for each in folders), *folders]
