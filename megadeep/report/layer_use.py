"""`layer-use.json`: the latest result of `eval --layers`, which the run folder keeps for the report."""

import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from megadeep.checkpoint.store import Store
from megadeep.checkpoint.url import Location
from megadeep.errors import UserError

FILE = "layer-use.json"


class LayerUse(NamedTuple):
    step: int
    loss: float  # of the whole model
    tokens: int
    stacks: dict[str, np.ndarray]  # [2, layers]: the loss with the layer skipped, and its angle


def write_layer_use(result: dict[str, Any]) -> None:
    """Saves the result in the checkpoint's run folder. Outside a run folder, it writes nothing."""
    checkpoints = Path(result["checkpoint"]).absolute().parent
    if Store(run := checkpoints.parent).folder != checkpoints or not (run / "events.jsonl").exists():
        return
    scratch = run / f".{FILE}.{os.getpid()}"
    scratch.write_text(json.dumps(json.loads(json.dumps(result), parse_constant=lambda _: None)))
    scratch.replace(run / FILE)


def read_layer_use(run: Location) -> LayerUse | None:
    if not (path := run / FILE).is_file():
        return None
    try:
        result = json.loads(path.read_bytes())
        rows: dict[str, list[list[float]]] = {}
        for each in result["layers"]:
            rows.setdefault(str(each["stack"]), []).append([each["loss_skipped"], each["angle_degrees"]])
        stacks = {stack: np.array(values, dtype=float).T for stack, values in rows.items()}
        loss = math.nan if result["loss"] is None else float(result["loss"])
        return LayerUse(int(result["step"]), loss, int(result["tokens"]), stacks)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not from `eval --layers` ({type(error).__name__}: {error})") from None
