"""Run folders whose logs are written by hand, so that a test knows every figure in them."""

import copy
import json
from functools import cache

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.report.logs import SIGNALS

TOKENS = 100  # of a step
ENTROPY = 3.3


@cache
def _config():
    return load_config(
        PUBLISHED, ["train.global_batch=10", "train.micro_batch=1", "data.seq_len=10"]
    ).sections()


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


def write_run(folder, settings=None, *, loss=2.0, steps=20, parameters=1000, ending="end", **options):
    """A run whose loss falls to `loss`. Each layer takes 0.1 s a step, and 1,000 FLOPs a token.

    `own(step)` gives more keys for that step's line, and `events` come before the `ending`.
    """
    config = copy.deepcopy(_config())
    defaults = {"run.dir": str(folder), "model.layers": 4, "model.hidden": 64, "optimizer.lr": 0.01}
    for key, value in (defaults | {"train.steps": steps} | (settings or {})).items():
        config[key.partition(".")[0]][key.partition(".")[2]] = value
    depth, own = config["model"]["layers"], options.get("own", lambda step: {})
    metrics = [
        {"step": step, "loss": loss + (steps - step) / steps, "grad_norm": 1, "lr": 0.1}
        | {"tokens": TOKENS * step, "tokens_read": TOKENS * step, "step_seconds": depth / 10}
        | ({"valid_loss": loss + (steps - step) / steps} if step % (steps // 2) == 0 else {})
        | own(step)
        for step in range(1, steps + 1)
    ]
    signal = options.get("signal", lambda step, layer, name: 1000 * step + layer)
    every = options.get("every", steps // 2)
    signals = [
        {"step": step, "stack": "decoder", "layer": layer}
        | {name: signal(step, layer, name) for name in SIGNALS}
        | options.get("of_layer", lambda step, layer: {})(step, layer)
        for step in range(every, steps + 1, every)
        for layer in range(depth)
    ]
    start = {"event": "start", "step": 0, "time": "2020-01-01T00:00:00+00:00", "config": config}
    start |= {"active_parameters": options["active"]} if "active" in options else {}
    events = [start | {"parameters": parameters, "flops_per_token": 1000 * depth}, *options.get("events", ())]
    events += [{"event": ending, "step": steps}] if ending else []
    folder.mkdir(parents=True)
    for name, records in (("metrics", metrics), ("layers", signals), ("events", events)):
        write_lines(folder / f"{name}.jsonl", records)
    return folder


def write_mixture(folder, tokens, settings=None, **options):
    """Every second layer is a mixture, whose experts get `tokens(step, layer)`."""

    def of_layer(step, layer):
        return {"expert_tokens": tokens(step, layer)} if layer % 2 else {}

    mixture = {"model.experts": {"count": 4, "active": 1, "every": 2}}
    return write_run(folder, mixture | (settings or {}), of_layer=of_layer, active=400, **options)


def stuck(step=10):
    return [{"event": "plateau", "step": step, "unigram_entropy": ENTROPY}]
