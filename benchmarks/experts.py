"""A mixture of 16 experts, 2 of them active: its passes beside a dense model's, and its step beside peers'.

    python -m benchmarks.experts [--shapes deep-moe] [--precisions fp32] [--peers compiled] [--rounds 3]

The dense model has the mixture's active size. tests/run.sh installs the peers. Times are medians.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path
from unittest import mock

import torch

from benchmarks.peers.shape import SHAPES, VOCABULARY
from benchmarks.runs import PUBLISHED, Settings, in_new_process, print_table, words
from benchmarks.speed import DEVICE, figures, ours, peer, settings_of
from benchmarks.turns import take_turns
from megadeep import load_config, ops
from megadeep.model.cuts import plan_stages
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Inputs, Stage
from megadeep.ops.backends import backend_for
from megadeep.ops.native import with_index
from megadeep.parallel.shard import slots_of

PEERS = ["transformers:grouped_mm", "transformers:eager", "plain", "compiled", "megatron-core"]
# Without an optimizer, malloc gives its heap back after each pass, and the next one times the page faults.
KEPT_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_MMAP_THRESHOLD_": str(1 << 25)}


def passes(settings: Settings) -> Callable[[], float]:
    """A function that times the forward and backward pass of one micro-batch, without the update."""
    config, device = load_config(PUBLISHED, words(settings)), with_index(DEVICE)
    spec = ModelSpec(config.model, VocabularySpec(VOCABULARY), config.data.seq_len)
    dtype = torch.bfloat16 if config.train.precision == "bf16" else torch.float32
    runtime = Runtime(dtype=dtype, backend=backend_for(device, ops.backend(device)))
    stage = Stage(spec, plan_stages(spec, 1), runtime)
    for slot in slots_of(stage):
        flat = torch.zeros(slot.numel, device=device)
        stage.initialise(0, [(shard, flat[at : at + len(shard.span)]) for shard, at in slot.placed_shards()])
        slot.bind(flat.to(dtype if slot.parameter_group.low_precision else None), torch.zeros_like(flat))
    tokens = torch.randint(VOCABULARY, (config.train.micro_batch, spec.seq_len), device=device)

    def seconds() -> float:
        began = time.perf_counter()
        (loss := stage.head.cross_entropy(stage(Inputs(tokens)), tokens.flatten()).sum()).backward()
        loss.item()  # A GPU copies it after all that came before.
        return time.perf_counter() - began

    return seconds


def seconds_of_passes(shape: str, precision: str, rounds: int) -> list[float]:
    """Those of the mixture and of the dense model, which take turns."""
    sparse = settings_of(shape, precision)
    timers = [passes(sparse), passes(sparse | {"model.experts": None})]
    samples = [[timer() for timer in timers] for _ in range(1 + 3 * rounds)]
    return [statistics.median(each) for each in zip(*samples[1:], strict=True)]


def print_steps(shape: str, precision: str, peers: list[str], rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        contenders = [ours("megadeep", Path(folder, "megadeep"), settings_of(shape, precision))]
        contenders += [peer(name, Path(folder, name), shape, precision, ranks=1) for name in peers]
        for each in (each for each in contenders if each.name.startswith("transformers")):
            each.commands[0][1]["PYTHONPATH"] = str(Path(sys.prefix, "transformers"))
        take_turns(contenders, rounds, steps=2)
        rows = [[each.name, *figures(each, contenders[0])] for each in contenders]
    print_table([f"{shape} in {precision}", "seconds a step", "over megadeep's", "loss"], rows)


def main() -> None:
    mixtures = [name for name, shape in SHAPES.items() if shape.experts]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--shapes", nargs="+", choices=mixtures, default=mixtures)
    parser.add_argument(
        "--precisions", nargs="+", choices=["fp32", "bf16"], default=["bf16" if DEVICE == "cuda" else "fp32"]
    )
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "transformers:batched_mm"], default=PEERS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for shape, precision in product(arguments.shapes, arguments.precisions):
        with mock.patch.dict(os.environ, KEPT_HEAP):
            sparse, dense = in_new_process(seconds_of_passes, shape, precision, arguments.rounds)
        print(f"\n{shape} in {precision} on {DEVICE}: forward and backward take {sparse:.3f} s, ", end="")
        print(f"{sparse / dense:.2f}× the dense model's {dense:.3f} s", flush=True)
        if arguments.peers:
            print_steps(shape, precision, arguments.peers, arguments.rounds)


if __name__ == "__main__":
    main()
