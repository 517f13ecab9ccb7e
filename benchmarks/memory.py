"""Measured peak memory beside `megadeep plan`'s estimate, and what each memory option saves.

    python -m benchmarks.memory [shapes] [savers] [middle] [billion] [--layers 200 --hidden 640]

`billion` needs about 17 GB of memory and 24 GB of disk at its default size.
"""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch

from benchmarks.runs import (
    MEGADEEP,
    PUBLISHED,
    Settings,
    events,
    in_new_process,
    logged,
    print_table,
    run_studies,
    train,
    words,
)
from megadeep import load_config
from megadeep.config.layout import Layout
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Inputs
from megadeep.runtime.device import peak_memory
from megadeep.text import byte_size

ON_GPU = torch.cuda.is_available()
MIDDLE_STAGE, MIDDLE = 5, {"model.vocab_size": 64_000, "train.micro_batch": 2}
MIDDLE |= {"parallel.tensor": 2, "parallel.pipeline": 8, "parallel.recompute": "none"}
SHORT = {"train.steps": 3, "data.valid_samples": 2, "checkpoint.mode": "stream", "optimizer.lr": 1e-4}
SHORT |= {"optimizer.min_lr": 0, "optimizer.warmup_steps": 0}


def sized(layers: int, hidden: int, length: int, batch: int, micro_batch: int) -> Settings:
    model = {"model.layers": layers, "model.hidden": hidden, "model.heads": max(2, hidden // 64)}
    return (
        SHORT
        | model
        | {"data.seq_len": length, "train.global_batch": batch, "train.micro_batch": micro_batch}
    )


PAIRS = {
    "model.arch": "encoder-decoder",
    "model.encoder_layers": 40,
    "data.train": "builtin:python-docs-pairs",
}
SHAPES = {
    "1,000 × 32, pipeline 2": sized(1000, 32, 64, 8, 4) | {"parallel.pipeline": 2},
    "24 × 512, bf16": sized(24, 512, 512, 2, 2) | {"train.precision": "bf16"},
    "24 × 512, pre-ln, data 2": sized(24, 512, 128, 2, 1) | {"parallel.data": 2, "model.residual": "pre-ln"},
    "40+40 × 256, tensor 2": sized(40, 256, 64, 8, 8) | PAIRS | {"parallel.tensor": 2},
    "4 × 256, 50,000 ids": sized(4, 256, 512, 4, 4) | {"model.vocab_size": 50_000},
}
SAVERS = {
    "one rank": {},
    "recompute=2": {"parallel.recompute": 2},
    "recompute=full": {"parallel.recompute": "full"},
    "tensor 2": {"parallel.tensor": 2},
    "tensor 2, sequence": {"parallel.tensor": 2, "parallel.sequence": True},
    "pipeline 2": {"parallel.pipeline": 2, "train.micro_batch": 2},
    "pipeline 2, dualpipev": {
        "parallel.pipeline": 2,
        "train.micro_batch": 2,
        "parallel.schedule": "dualpipev",
    },
}


def plan(settings: Settings, config: str = PUBLISHED) -> dict[str, Any]:
    return json.loads(subprocess.check_output([*MEGADEEP, "plan", config, *words(settings), "--json"]))


def beside_plan(settings: Settings, measured: int) -> list[str]:
    planned = max(stage["estimated_memory"]["peak"] for stage in plan(settings)["stages"])
    return [byte_size(planned), byte_size(measured), f"{planned / measured - 1:+.0%}"]


def shapes(root: Path, args: argparse.Namespace) -> None:
    rows = []
    for name, settings in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=root) as folder:
            train(Path(folder), settings)
            assert events(Path(folder), "start")[0]["parameters"] == plan(settings)["parameters"]
            rows.append([name, *beside_plan(settings, logged(Path(folder))[-1]["peak_memory"])])
    print_table(["layers × hidden, layout", "planned", "measured", "error"], rows)


def savers(root: Path, args: argparse.Namespace) -> None:
    rows = []
    for name, change in SAVERS.items():
        settings = sized(48, 128, 256, 8, 8) | change | {"train.steps": 5, "train.profile": [5]}
        train(root / name, settings)
        lines, shares = logged(root / name)[:4], events(root / name, "profile")[0]["seconds"]
        seconds = statistics.median(line["step_seconds"] for line in lines[1:])
        waiting = statistics.mean((s["pipeline wait"] + s["communication"]) / sum(s.values()) for s in shares)
        rows.append(
            [name, *beside_plan(settings, lines[-1]["peak_memory"]), f"{seconds:.2f}", f"{waiting:.0%}"]
        )
    print_table(
        ["48 × 128, 8 × 256 tokens", "planned", "measured", "error", "seconds a step", "waiting"], rows
    )


def billion(root: Path, args: argparse.Namespace) -> None:
    """The same checkpoint goes on under its own layout and under another."""
    settings = sized(args.layers, args.hidden, 32, 2, 1) | {"train.steps": 4, "data.valid": 0}
    first, other = settings | {"parallel.pipeline": 2}, settings | {"parallel.tensor": 2}
    train(root / "first", first | {"checkpoint.every": 3})
    saved = root / "first/checkpoints/step-00000003"
    shutil.rmtree(root / "first/checkpoints/step-00000004")
    train(root / "other", other | {"train.branch_from": saved})
    rows = []
    for name, layout in (("first", first), ("other", other)):
        last, (start,) = logged(root / name)[-1], events(root / name, "start")
        figures = [f"{last['step_seconds']:.0f}", f"{events(root / name, 'save')[0]['seconds']:.0f}"]
        label = "pipeline 2" if layout is first else "resumed on tensor 2"
        rows.append([label, *beside_plan(layout, last["peak_memory"]), *figures, f"{last['loss']:.6f}"])
    title = f"{args.layers} × {args.hidden}: {start['parameters']:,} parameters"
    print_table([title, "planned", "measured", "error", "step, s", "save, s", "loss at step 4"], rows)


def middle(root: Path, args: argparse.Namespace) -> None:
    seconds, peak, beta, found = in_new_process(build_alone, MIDDLE_STAGE)
    planned = plan(MIDDLE, "deepnet-1000")["stages"][MIDDLE_STAGE]["estimated_memory"]["peak"]
    row = [f"stage {MIDDLE_STAGE}", byte_size(planned), byte_size(peak), f"{planned / peak - 1:+.0%}"]
    header = ["deepnet-1000", "planned", "measured", "error", "build, s", "β", "β in the weights"]
    print_table(header, [[*row, f"{seconds:.0f}", f"{beta:.6f}", f"{found:.6f}"]])


def build_alone(stage: int) -> tuple[float, int, float, float]:
    """The real engine on one rank of sixteen. The others do not exist, so no transfer carries anything."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    config = load_config("deepnet-1000", words(MIDDLE))
    layout, device = (
        Layout(config.parallel.tensor, config.parallel.pipeline),
        torch.device("cuda:0" if ON_GPU else "cpu"),
    )
    os.environ |= {"DS_ACCELERATOR": device.type, "LOCAL_RANK": "0"}
    torch.distributed.init_process_group(
        "fake", store=FakeStore(), rank=layout.members(0, "pipeline")[stage], world_size=layout.ranks
    )
    with redirect_stdout(io.StringIO()):
        from megadeep.engine.engine import Engine
        from megadeep.ops import KernelStatus
        from megadeep.runtime.compute import Compute

        began, spec = (
            time.perf_counter(),
            ModelSpec(config.model, VocabularySpec(64_000, 0, 1), config.data.seq_len),
        )
        compute = Compute(
            device, torch.bfloat16 if ON_GPU else torch.float32, KernelStatus("native", "", "not run")
        )
        engine = Engine(spec, layout, config.parallel, config.train, config.optimizer, compute)
    engine.initialise(seed=0)
    seconds, rows = time.perf_counter() - began, config.train.micro_batch * spec.seq_len
    tokens = torch.full((config.train.micro_batch, spec.seq_len), 2, device=device)
    inputs = Inputs(tokens, tokens, torch.arange(len(tokens), device=device))
    received = [
        torch.randn(2 * rows, config.model.hidden, device=device, requires_grad=True)
        for _ in range(stage, layout.pipeline)
    ]
    in_flight = [engine.stage(inputs, x) for x in received]
    in_flight.pop(0).sum().backward()
    block = next(iter(engine.stage.blocks().values()))
    xavier = (2 / (config.model.hidden + config.model.ffn_width)) ** 0.5
    found = float(block.ffn.sublayer.up.weight.detach().float().std()) / xavier
    return seconds, peak_memory(device), spec.constants_of(config.model.stacks[1]).beta, found


STUDIES = {study.__name__: study for study in (shapes, savers, middle, billion)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=200, help="for billion")
    parser.add_argument("--hidden", type=int, default=640, help="for billion")
    run_studies(parser, STUDIES)


if __name__ == "__main__":
    main()
