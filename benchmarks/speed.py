"""`megadeep train` beside its peers, on the same model, batch, precision and optimizer.

    python -m benchmarks.speed [--shapes deep 7b] [--precisions fp32 bf16] [--ranks 1 2] [--baseline DIR]

With --baseline, another built checkout of megadeep takes the peers' place. tests/run.sh installs the peers.
The shapes deep-modern, wide-modern and 7b have deep-7b's block. Only plain PyTorch is their peer.
Times are medians, with the quartiles in brackets.
"""

import argparse
import sys
import tempfile
from itertools import product
from pathlib import Path

import torch

from benchmarks.peers.shape import ACTIVE, RATE, SHAPES
from benchmarks.ports import free_port
from benchmarks.runs import MEGADEEP, PUBLISHED, Settings, logged, print_table, words
from benchmarks.turns import Contender, take_turns
from megadeep import ops
from megadeep.ops.backends import backend_for
from megadeep.runtime.launch import usable_cores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PLAIN_PEERS = "plain", "compiled", "pipelining"
ONE_GPU = torch.cuda.device_count() == 1


def settings_of(shape_name: str, precision: str) -> Settings:
    shape = SHAPES[shape_name]
    block: Settings = {"model.positions": "rope", "model.activation": "swiglu", "model.norm": "rmsnorm"}
    block |= {"model.kv_heads": shape.key_heads, "model.ffn_hidden": shape.ffn_hidden}
    if shape.experts:
        block |= {"model.experts": {"count": shape.experts, "active": ACTIVE}, "model.bias": False}
    return {
        **(block if shape.modern else {}),
        **{f"model.{key}": getattr(shape, key) for key in ("layers", "hidden", "heads")},
        "data.seq_len": shape.length,
        "train.global_batch": shape.batch,
        "train.micro_batch": shape.batch,
        "train.precision": precision,
        "train.steps": 10**6,
        "train.eval_every": 0,
        "optimizer.lr": RATE,
        "optimizer.min_lr": RATE,
        "optimizer.warmup_steps": 0,
    }


def ours(name: str, folder: Path, settings: Settings, checkout: Path | None = None) -> Contender:
    command = [*MEGADEEP, "train", PUBLISHED, *words(settings | {"run.dir": folder})]
    variables = {"PYTHONPATH": str(checkout), "PYTHONSAFEPATH": "1"} if checkout else {}
    return Contender(name, folder, [(command, variables)])


def peer(name: str, folder: Path, shape: str, precision: str, ranks: int) -> Contender:
    command = [sys.executable, "-m", "benchmarks.peers.trainer", name, shape, precision, DEVICE, str(folder)]
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    shared["OMP_NUM_THREADS"] = str(max(1, usable_cores() // ranks))
    return Contender(name, folder, [(command, shared | {"RANK": str(rank)}) for rank in range(ranks)])


def contests(
    root: Path, shape: str, precision: str, ranks: int, baseline: Path | None
) -> dict[str, list[Contender]]:
    """megadeep comes first in each."""
    splits: dict[str, tuple[Settings, list[str]]] = {
        "tensor 2": ({"parallel.tensor": 2}, ["megatron-core"]),
        "pipeline 2": ({"parallel.pipeline": 2, "train.micro_batch": 1}, ["pipelining"]),
    }
    if ranks == 1:
        splits = {"1 rank": ({}, ["torchscale", "plain", "compiled", "megatron-core"])}
    found = {}
    for label, (split, peers) in splits.items():
        folder, settings = root / label, settings_of(shape, precision) | split
        peers = [name for name in peers if name in PLAIN_PEERS or not SHAPES[shape].modern]
        rivals = [peer(name, folder / name, shape, precision, ranks) for name in peers]
        if baseline:
            rivals = [ours("baseline", folder / "baseline", settings, baseline.resolve())]
        if rivals:
            found[label] = [ours("megadeep", folder / "megadeep", settings), *rivals]
    return found


def figures(contender: Contender, ours: Contender) -> list[str]:
    """Its seconds a step, those over megadeep's, and its first and last loss."""
    first, *_, last = (line["loss"] for line in logged(contender.folder))
    return [str(contender), f"{contender.median / ours.median:.2f}", f"{first:.2f} to {last:.2f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=["deep", "wide", "deep-modern", "wide-modern"]
    )
    parser.add_argument("--precisions", nargs="+", choices=["fp32", "bf16"], default=["fp32", "bf16"])
    parser.add_argument("--ranks", nargs="+", type=int, choices=[1, 2], default=[1] if ONE_GPU else [1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=2, help="timed in each round")
    parser.add_argument("--baseline", type=Path, help="a checkout with its extension built in place")
    args = parser.parse_args()
    routes = backend_for(torch.empty(0, device=DEVICE).device, ops.backend(DEVICE)).describe_gemms(
        torch.bfloat16
    )
    print(f"on {DEVICE}; megadeep's bf16 GEMMs: {routes}")
    print_table(
        ["shape", "precision", "layout", "contender", "seconds a step", "over megadeep's", "loss"], []
    )
    for ranks, shape, precision in product(args.ranks, args.shapes, args.precisions):
        with tempfile.TemporaryDirectory() as folder:
            for label, contenders in contests(Path(folder), shape, precision, ranks, args.baseline).items():
                take_turns(contenders, args.rounds, args.steps, resident=shape != "1b")
                for each in contenders:
                    cells = shape, precision, label, each.name, *figures(each, contenders[0])
                    print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
