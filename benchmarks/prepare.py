"""`prepare` against the bare tokenizer on the same cores, and its peak memory at ten times the input.

    python -m benchmarks.prepare

The default text is Debian's dict-gcide, and the default tokenizer comes from Hugging Face. Linux only.
"""

import argparse
import gzip
import json
import os
import re
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import tokenizers

from benchmarks.runs import in_new_process
from megadeep.config.data import resolve_tokenizer
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.prepare import prepare
from megadeep.data.text.files import find_inputs
from megadeep.data.text.reading import ReadOptions
from megadeep.data.tokenizer.core import OLD_LIBRARY
from megadeep.data.tokenizer.loading import load_tokenizer

DOCUMENT_CHARACTERS = 4000
BARE_BATCH_DOCUMENTS = 1000


def read_documents(path: Path, megabytes: float) -> list[str]:
    content = path.read_bytes()
    if content.startswith(b"\x1f\x8b"):
        content = gzip.decompress(content)
    text = content[: int(megabytes * 1e6)].decode(errors="replace")
    return [text[start : start + DOCUMENT_CHARACTERS] for start in range(0, len(text), DOCUMENT_CHARACTERS)]


def bare_seconds(documents: list[str], definition: str, workers: int, *, read_ids: bool) -> float:
    """The documents are already in memory, and nothing is written."""
    tokenizer = tokenizers.Tokenizer.from_str(definition).compile()
    tokenizers.set_max_threads(workers)
    started = time.perf_counter()
    for start in range(0, len(documents), BARE_BATCH_DOCUMENTS):
        batch = documents[start : start + BARE_BATCH_DOCUMENTS]
        encodings = tokenizer.encode_batch(batch, add_special_tokens=False)
        if read_ids:
            _ = [encoding.ids for encoding in encodings]
    return time.perf_counter() - started


def prepare_seconds(source: Path, tokenizer_name: str, workers: int) -> float:
    """From the file on disk to a whole dataset on disk. As for the peer, loading the tokenizer is untimed."""
    tokenizer = load_tokenizer(tokenizer_name)
    with tempfile.TemporaryDirectory(dir=source.parent) as folder:
        started = time.perf_counter()
        out = DatasetFiles(f"{folder}/out")
        prepare(find_inputs([str(source)]), out, tokenizer, ReadOptions(), workers=workers)
        return time.perf_counter() - started


def prepare_peak_megabytes(source: Path, tokenizer_name: str, workers: int) -> float:
    prepare_seconds(source, tokenizer_name, workers)
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def write_copies(path: Path, content: str, copies: int) -> Path:
    with path.open("w", encoding="utf-8") as file:
        file.writelines([content] * copies)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/dictd/gcide.dict.dz"))
    parser.add_argument("--megabytes", type=float, default=40)
    parser.add_argument("--tokenizer", type=resolve_tokenizer, default="openai-community/gpt2")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=7)
    args = parser.parse_args()
    if OLD_LIBRARY:
        parser.error("the peer needs tokenizers 1.0 or newer, which can limit its threads")
    if not args.text.is_file():
        parser.error(f"{args.text} is missing: install dict-gcide, or give --text")
    definition = load_tokenizer(args.tokenizer).record.definition
    if definition is None:
        parser.error("the byte tokenizer has no peer in the tokenizers library")

    documents = read_documents(args.text, args.megabytes)
    megabytes = sum(len(document.encode()) for document in documents) / 1e6
    contents = {
        "jsonl": "".join(json.dumps({"text": document}) + "\n" for document in documents),
        "txt": "".join(documents),
    }
    with tempfile.TemporaryDirectory() as folder:
        sources = {kind: write_copies(Path(folder, f"once.{kind}"), contents[kind], 1) for kind in contents}
        bare = partial(bare_seconds, documents, definition, args.workers)
        contenders = {
            "encode_batch": partial(bare, read_ids=False),
            "encode_batch, ids read": partial(bare, read_ids=True),
            **{
                f"prepare, {kind}": partial(prepare_seconds, source, args.tokenizer, args.workers)
                for kind, source in sources.items()
            },
        }
        rounds = [[measure() for measure in contenders.values()] for _ in range(args.repeats)]
        rates = [megabytes / statistics.median(seconds) for seconds in zip(*rounds, strict=True)]
        print(f"{megabytes:.1f} MB of text, {args.workers} threads, median of {args.repeats} rounds")
        print(f"{'':<24}{'MB/s':>8}{'of encode_batch':>18}{'with ids read':>16}")
        for name, rate in zip(contenders, rates, strict=True):
            print(f"{name:<24}{rate:>8.1f}{rate / rates[0]:>18.0%}{rate / rates[1]:>16.0%}")

        for kind, source in sources.items():
            larger = write_copies(Path(folder, f"tenfold.{kind}"), contents[kind], 10)
            once, tenfold = (
                in_new_process(partial(prepare_peak_megabytes, path, args.tokenizer, args.workers))
                for path in (source, larger)
            )
            larger.unlink()
            print(
                f"peak memory, {kind}: {once:.0f} MB; tenfold input {tenfold:.0f} MB ({tenfold / once:.2f}×)"
            )


if __name__ == "__main__":
    main()
