"""What context ranks, windows and chunked logits do to a step's time and memory, on a CPU.

    python -m benchmarks.long_context [context] [memory] [windows] [logits]

Each rank has one thread. Activation memory is a run's peak, less that of the same run on 64 tokens.
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import megadeep
from benchmarks.runs import MEGADEEP, Settings, logged, print_table, words
from benchmarks.turns import Contender, take_turns, warmed_up
from megadeep.ops.backends.cpu import attention
from megadeep.text import byte_size

MODEL: Settings = {"model.layers": 6, "model.hidden": 256, "run.device": "cpu", "monitor.layers_every": 0}
MODEL |= {"data.train": "builtin:python-docs", "data.valid": 0, "train.global_batch": 1, "train.steps": 1000}
# Both make malloc behave as a GPU's allocator does. Timed runs reuse all freed memory, where by default
# tensors beyond 32 MB land on fresh pages. For the peak, it is returned at once, so that holes do not count.
REUSING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}
RETURNING = {"MALLOC_MMAP_THRESHOLD_": str(1 << 16)}


class AttentionClock(megadeep.Callback):
    """Writes the time that this rank spends in the attention kernel, a line for each step."""

    def on_start(self, trainer: Any) -> None:
        self.seconds, launch = 0.0, attention._launch

        def timed(*arguments: Any) -> None:
            self.seconds -= time.thread_time()  # This clock stands still while the job is suspended.
            launch(*arguments)
            self.seconds += time.thread_time()

        attention._launch = timed  # type: ignore[assignment]

    def on_step(self, trainer: Any, metrics: dict[str, Any]) -> None:
        with open(Path(trainer.config.run.dir, f"attention-{trainer.rank}.jsonl"), "a") as file:
            print(json.dumps({"seconds": self.seconds}), file=file)
        self.seconds = 0.0


def contender(folder: Path, settings: Settings, malloc: dict[str, str] = REUSING) -> Contender:
    command = [*MEGADEEP, "train", "recommended", *words(MODEL | settings | {"run.dir": folder})]
    environment = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path.cwd())} | malloc
    return Contender(folder.name, folder, [(command, environment)])


def peak(settings: Settings) -> int:
    """After two steps."""
    with tempfile.TemporaryDirectory() as folder, warmed_up([contender(Path(folder), settings, RETURNING)]):
        return int(logged(Path(folder))[1]["peak_memory"])


def activations(settings: Settings, length: int) -> int:
    return peak(settings | {"data.seq_len": length}) - peak(settings | {"data.seq_len": 64})


def documents(path: Path) -> Path:
    """Their lengths are log-uniform from 100 to 8,000 tokens."""
    pick = random.Random(0)
    texts = ("".join(pick.choices("abcdefgh ", k=round(100 * 80 ** pick.random()))) for _ in range(300))
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def cases(root: Path) -> dict[str, Settings]:
    """Two ranks cannot divide three heads, so they gather the keys."""
    odd = {"model.heads": 3, "model.head_dim": 64}
    packed = {"data.train": documents(root / "documents.jsonl"), "model.attend_across_documents": False}
    return {"heads": {"model.heads": 4}, "keys": odd, "keys, packed documents": odd | packed}


def context(root: Path) -> None:
    """Two data ranks, each with a sequence of its own, show how much the second core can give at all."""
    clocked = {"data.seq_len": 8192, "train.callbacks": ["benchmarks.long_context:AttentionClock"]}
    layouts: list[Settings] = [{}, {"parallel.context": 2}, {"parallel.data": 2, "train.global_batch": 2}]
    rows = []
    for name, settings in cases(root).items():
        comparable = layouts[:2] if "data.train" in settings else layouts  # They would read other documents.
        one, two, *data = runs = [
            contender(root / f"{name}-{n}", settings | clocked | each) for n, each in enumerate(comparable)
        ]
        take_turns(runs, rounds=3, steps=2)
        clocks = ([line["seconds"] for line in logged(two.folder, f"attention-{rank}")] for rank in (0, 1))
        steps = list(zip(*clocks, strict=False))
        uneven = sum(map(max, steps)) / sum(map(min, steps)) - 1
        speedup = sum(one.seconds) / sum(two.seconds)  # The turns cover the same steps.
        most = "".join(f"{2 * sum(one.seconds) / sum(run.seconds):.2f}×" for run in data)
        rows.append([name, f"{one.median:.2f}", f"{speedup:.2f}×", most, f"{uneven:.1%}"])
    print_table(["8,192 tokens", "one rank, s", "context 2", "data 2", "attention times differ by"], rows)


def memory(root: Path) -> None:
    rows = []
    for name, settings in cases(root).items():
        one, two = (activations(settings | {"parallel.context": ranks}, 8192) for ranks in (1, 2))
        rows.append([name, byte_size(one), f"{two / one:.0%}"])
    print_table(["8,192 tokens", "one rank's activations", "context 2's"], rows)


def windows(root: Path) -> None:
    rows, lengths = [], (4096, 8192, 16384, 32768)
    for kernels in ("native", "torch"):
        settings = {"model.layers": 2, "model.window": 512, "run.kernels": kernels}
        runs = [contender(root / f"{kernels}-{n}", settings | {"data.seq_len": n}) for n in lengths]
        take_turns(runs, rounds=2, steps=2)
        rows.append(
            [f"{kernels}: µs", *(f"{1e6 * r.median / n:.0f}" for r, n in zip(runs, lengths, strict=True))]
        )
        sizes = (activations(settings, length) // length for length in lengths)
        rows.append([f"{kernels}: activations", *map(byte_size, sizes)])
    print_table(["window 512, for each token", *(f"{length:,} tokens" for length in lengths)], rows)


def logits(root: Path) -> None:
    tokens, ids = 131_072, 128_256
    settings = {"model.layers": 1, "model.hidden": 16, "model.window": 64, "model.vocab_size": ids}
    most = peak(settings | {"data.seq_len": tokens})
    row = [f"{tokens:,} × {ids:,}", byte_size(4 * tokens * ids), byte_size(most)]
    print_table(["tokens × ids", "whole logits, counted", "the run's peak memory"], [row])


STUDIES = {study.__name__: study for study in (context, memory, windows, logits)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    for name in parser.parse_args().studies or STUDIES:
        with tempfile.TemporaryDirectory() as root:
            STUDIES[name](Path(root))


if __name__ == "__main__":
    main()
