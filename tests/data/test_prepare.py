import errno
import os
import random
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from megadeep.data.indexed import writer as indexed_writer
from megadeep.data.indexed.summary import summarise
from megadeep.data.indexed.writer import IndexedWriter
from megadeep.data.text import jobs
from megadeep.data.text.direct import read_direct
from megadeep.data.text.reading import ReadOptions
from megadeep.data.tokenizer.core import ByteTokenizer
from megadeep.errors import RunError, UserError
from tests.data.support import as_bytes, bpe_files, jsonl, prepare, read_pair, write


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_output_is_byte_identical_for_any_worker_count(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "JOB_CHARACTERS", 2000)
    monkeypatch.setattr(indexed_writer, "_DOCUMENTS_PER_BLOCK", 64)
    generator = random.Random(0)
    texts = [f"{number} " + "in the " * generator.choice([1, 5, 2000]) for number in range(300)]
    inputs = write(tmp_path / "a.jsonl", jsonl(texts)), write(tmp_path / "b.txt", "".join(texts))
    vocab = bpe_files(tmp_path)
    for workers in ("1", "2", "7"):
        prepare(*inputs, "--out", tmp_path / workers / "out", "--tokenizer", vocab, "--workers", workers)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "7")
    assert sorted(contents(tmp_path / "1")) == ["out.bin", "out.idx", "out.meta.json", "out.tokenizer.json"]
    assert summarise(str(tmp_path / "7" / "out"), verify=True).documents == 301


def test_folders_and_globs_are_read_in_name_order_each_file_once(tmp_path, capsys):
    for name in ("in/b.py", "in/a/z.txt", "in/empty.txt", "in/.git/config", "more/1.txt", "more/deep/2.txt"):
        write(tmp_path / name, "" if "empty" in name else name)
    write(tmp_path / "in" / "logo.png", b"\x89PNG\r\n\x1a\n\0\0\0\r")
    (tmp_path / "in" / "loop").symlink_to(tmp_path / "in")
    prepare(tmp_path / "more/**/*.txt", tmp_path / "in", tmp_path / "in/b.py", "--out", tmp_path / "out")
    assert read_pair(tmp_path / "out") == as_bytes("more/1.txt", "more/deep/2.txt", "in/a/z.txt", "in/b.py")
    summary = capsys.readouterr().out
    assert "documents    4\n" in summary
    assert "empty documents dropped: 1" in summary
    assert f"files left out as not text: 1, such as {tmp_path}/in/logo.png" in summary


def test_a_missing_input_is_named_before_any_work(tmp_path):
    with pytest.raises(UserError, match=r"\*\.zst: no such file"):
        prepare(write(tmp_path / "a.jsonl", "bad"), tmp_path / "*.zst", "--out", tmp_path / "out")


def test_a_long_file_that_turns_bad_is_skipped_whole(tmp_path):
    for name, content in {"a.txt": "before", "b.txt": b"fine " * 200_000 + b"\xff", "c.txt": "after"}.items():
        write(tmp_path / "in" / name, content)
    prepare(tmp_path / "in", "--out", tmp_path / "out", "--skip-bad")
    assert read_pair(tmp_path / "out") == as_bytes("before", "after")
    assert summarise(str(tmp_path / "out"), verify=True).verified


def test_reading_directly_gives_what_prepare_gives(tmp_path):
    texts = ["one", "long " * 200_000, "two", "three"]
    files = {
        "a.txt": texts[0],
        "b.txt": " \n" * 400_000,
        "c.txt": texts[1],
        "d.jsonl": jsonl(["", *texts[2:]]),
    }
    for name, content in files.items():
        write(tmp_path / "in" / name, content)
    prepare(tmp_path / "in", "--out", tmp_path / "out")
    direct = read_direct(str(tmp_path / "in"), ByteTokenizer(), ReadOptions())
    documents = [ids.tolist() for ids in np.split(direct.tokens, direct.ends[:-1])]
    assert documents == read_pair(tmp_path / "out") == as_bytes(*texts)
    lengths = {os.path.basename(path): len(ids) for path, ids in direct.by_file.items()}
    assert lengths == {"a.txt": 4, "c.txt": 1_000_001, "d.jsonl": 10}
    assert direct.notes == ["empty documents dropped: 2"]


def test_a_document_too_long_for_the_format_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(indexed_writer, "MAX_DOCUMENT_TOKENS", 400_000)
    with pytest.raises(UserError, match="at most 400,000 tokens"):
        prepare(write(tmp_path / "a.txt", "word " * 100_000), "--out", tmp_path / "out")


def test_a_dataset_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path):
    out = tmp_path / "data" / "out"
    prepare(write(tmp_path / "a.txt", "old"), "--out", out, "--tokenizer", bpe_files(tmp_path))
    old = contents(out.parent)
    with pytest.raises(UserError, match="--overwrite"):
        prepare(tmp_path / "a.txt", "--out", out)
    with pytest.raises(UserError, match="line 2"):
        prepare(write(tmp_path / "b.jsonl", jsonl(["new"]) + "{"), "--out", out, "--overwrite")
    assert contents(out.parent) == old
    prepare(write(tmp_path / "a.txt", "new"), "--out", f"{out}.bin", "--overwrite")
    assert read_pair(out) == as_bytes("new")
    assert sorted(contents(out.parent)) == ["out.bin", "out.idx", "out.meta.json"]


def test_an_input_is_never_replaced(tmp_path):
    with pytest.raises(UserError, match="is an input"):
        prepare(write(tmp_path / "a.bin", "text"), "--out", tmp_path / "a", "--overwrite")


def test_a_destination_that_cannot_be_written_is_named(tmp_path):
    source = write(tmp_path / "a.txt", "text")
    with pytest.raises(UserError, match="cannot write to"):
        prepare(source, "--out", source / "out")
    with pytest.raises(UserError, match="give a prefix"):
        prepare(source, "--out", f"{tmp_path}/")


def fill_the_disk(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (fill_the_disk, RunError),
        (lambda *_: signal.raise_signal(signal.SIGINT), KeyboardInterrupt),
        (lambda *_: signal.raise_signal(signal.SIGTERM), SystemExit),
    ],
)
def test_a_failure_at_the_last_moment_leaves_nothing(tmp_path, monkeypatch, failure, raised):
    monkeypatch.setattr(IndexedWriter, "write_index", failure)
    with pytest.raises(raised):
        prepare(write(tmp_path / "a.txt", "text"), "--out", tmp_path / "new" / "out")
    assert os.listdir(tmp_path) == ["a.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_memory_does_not_grow_with_the_input(tmp_path, monkeypatch, name):
    monkeypatch.setattr(jobs, "JOB_CHARACTERS", 2**17)
    path = write(tmp_path / name, jsonl(["word " * 200]) * 30_000)
    tracemalloc.start()
    prepare(
        path, "--out", tmp_path / "out", "--workers", 2, "--format", "text" if name == "a.txt" else "jsonl"
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3


def test_text_and_prepared_data_need_neither_pyarrow_nor_the_hub(tmp_path):
    script = """
import sys
sys.modules.update(pyarrow=None, huggingface_hub=None)
from tests.data.support import opened, prepare
text, vocab, out = sys.argv[1:]
prepare(text, "--out", out, "--tokenizer", vocab)
opened(out, tokenizer=out + ".tokenizer.json"), opened(text), opened("builtin:python-docs")
"""
    arguments = (
        write(tmp_path / "a.jsonl", jsonl(["in the end"] * 200)),
        bpe_files(tmp_path),
        tmp_path / "out",
    )
    subprocess.run(
        [sys.executable, "-c", script, *arguments], check=True, timeout=120, cwd=Path(__file__).parents[2]
    )


def test_a_terminal_gets_a_progress_bar(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    prepare(write(tmp_path / "a.txt", "text" * 100), "--out", tmp_path / "out")
    assert "400/400 bytes" in capsys.readouterr().err
