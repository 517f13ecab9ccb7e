"""Time and memory to the first batch of a huge dataset, and the share of a step spent waiting for data.

    python -m benchmarks.data_order

The .bin file is sparse, so the disk's speed is not measured. The peer is the table that a trainer with an
index cache must build first: one shuffled entry for each sequence of one epoch. Linux only.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.runs import PUBLISHED, in_new_process

if TYPE_CHECKING:
    from megadeep.data import Data

# The functions import what they need, so that imports count in the time to the first batch.

VOCAB_SIZE = 259
SEQ_LEN = 2048
FIRST_BATCH_SEQUENCES = 256
RESUMED_STEP = 10**7


def write_sparse_pair(prefix: str, documents: int, document_tokens: int) -> None:
    import numpy as np

    from megadeep.data.indexed.reader import HEADER, MAGIC, VERSION

    uint16_code, token_bytes = 8, 2
    with open(f"{prefix}.idx", "wb") as index:
        index.write(HEADER.pack(MAGIC, VERSION, uint16_code, documents, documents + 1))
        np.full(documents, document_tokens, "<i4").tofile(index)
        (np.arange(documents, dtype="<i8") * document_tokens * token_bytes).tofile(index)
        np.arange(documents + 1, dtype="<i8").tofile(index)
    with open(f"{prefix}.bin", "wb") as content:
        content.truncate(documents * document_tokens * token_bytes)


def open_pair(prefix: str, seq_len: int) -> "Data":
    from megadeep.config.data import DataConfig
    from megadeep.data import open_data

    return open_data(DataConfig(train=prefix, seq_len=seq_len), seed=0, vocab_size=VOCAB_SIZE)


def first_batch(prefix: str, step: int) -> object:
    data = open_pair(prefix, SEQ_LEN)
    return data, data.train.batch(range(step * FIRST_BATCH_SEQUENCES, (step + 1) * FIRST_BATCH_SEQUENCES))


def shuffled_table(sequences: int) -> object:
    import numpy as np

    table = np.arange(sequences, dtype=np.uint32)
    np.random.RandomState(0).shuffle(table)
    return table


def seconds_and_megabytes(start_up: Callable[[], object]) -> tuple[float, float]:
    """The memory is the whole process's, less its mapped files, while what `start_up` made is alive."""
    started = time.perf_counter()
    _alive = start_up()
    seconds = time.perf_counter() - started
    return seconds, int(
        re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    ) * 1024 / 1e6


def waiting_share(prefix: str, steps: int) -> tuple[float, float]:
    """The share of the time that `megadeep train tiny` waits for batches, and its seconds a step."""
    settings = [
        f"data.train={prefix}",
        f"model.vocab_size={VOCAB_SIZE}",
        "data.valid=0",
        f"run.dir={prefix}-run",
    ]
    command = [sys.executable, "-m", "megadeep", "train", PUBLISHED, *settings, f"train.steps={steps}"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    metrics = [json.loads(line) for line in Path(f"{prefix}-run/metrics.jsonl").read_text().splitlines()]
    waited, total = (sum(line[key] for line in metrics) for key in ("data_seconds", "step_seconds"))
    return waited / total, total / steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=float, default=1e11)
    parser.add_argument("--documents", type=float, default=1e7, help="the index takes 20 bytes for each")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        prefix = f"{folder}/sparse"
        write_sparse_pair(prefix, int(args.documents), int(args.tokens / args.documents))
        start_ups = {
            "shuffled table (peer)": partial(shuffled_table, int(args.tokens) // SEQ_LEN),
            "first batch": partial(first_batch, prefix, 0),
            f"batch of step {RESUMED_STEP:,}": partial(first_batch, prefix, RESUMED_STEP),
        }
        results = [in_new_process(seconds_and_megabytes, start_up) for start_up in start_ups.values()]
        print(f"{args.tokens:.0e} tokens; {FIRST_BATCH_SEQUENCES} sequences of {SEQ_LEN}; imports included")
        for name, (seconds, megabytes) in zip(start_ups, results, strict=True):
            print(
                f"{name:<26}{seconds:>6.2f} s ({seconds / results[0][0]:.2f}× the peer){megabytes:>7.0f} MB"
            )

        share, seconds = waiting_share(prefix, args.steps)
        print(f"waiting for data: {share:.2%} of a {seconds * 1000:.0f} ms step")


if __name__ == "__main__":
    main()
