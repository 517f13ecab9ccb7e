"""Divides a step's time into attention, GEMMs, waits and so on, from the events of a Chrome trace."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

STEP, OPTIMIZER = "megadeep: step", "megadeep: optimizer"
PIPELINE_WAIT, DATA_WAIT = "megadeep: pipeline wait", "megadeep: data wait"

# By the names of operators, and of GPU kernels. Where two parts overlap, the earlier one gets the time.
_PARTS = {
    "attention": r"Attention|scaled_dot_product|flash|fmha",
    "GEMMs": r"^aten::(mm|addmm_?|bmm)$|gemm|nvjet",
    "fused op": r"^FusedNorm|^megadeep::|^void megadeep::",
    "optimizer": rf"{OPTIMIZER}|multi_tensor_apply",
    "data wait": DATA_WAIT,
    "pipeline wait": rf"{PIPELINE_WAIT}|^nccl.*SendRecv",
    "communication": r"^gloo:|^c10d::|^nccl",
}


def time_shares(events: Iterable[dict[str, Any]]) -> dict[str, float]:
    """Returns the seconds of the step in each part, and in "other". On a GPU it measures the kernels."""
    spans = [event for event in events if event.get("ph") == "X"]
    step = next(span for span in spans if span["name"] == STEP and span.get("cat") == "user_annotation")
    if any(span.get("cat") == "kernel" for span in spans):
        spans = [span for span in spans if span.get("cat") == "kernel" or span["name"] == DATA_WAIT]
    part_of = {
        name: next((part for part, pattern in _PARTS.items() if re.search(pattern, name)), None)
        for name in {span["name"] for span in spans}
    }
    shares, covered, so_far = {}, [(0.0, 0.0)], 0.0
    for part in _PARTS:
        starts = ((span["ts"] - step["ts"], span["dur"]) for span in spans if part_of[span["name"]] == part)
        covered += [(start, start + duration) for start, duration in starts]
        length = _union_length(np.clip(covered, 0, step["dur"]))
        shares[part], so_far = (length - so_far) / 1e6, length
    return shares | {"other": (step["dur"] - so_far) / 1e6}


def _union_length(intervals: np.ndarray) -> float:
    starts, ends = intervals[intervals[:, 0].argsort()].T
    reached = np.maximum.accumulate(np.concatenate([[0], ends]))
    return float((reached[1:] - np.maximum(starts, reached[:-1])).clip(min=0).sum())
