"""Sentence pairs as people save them, read directly and through `prepare`."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from megadeep.cli import inspect_dataset
from megadeep.data.text import decoding, jobs
from megadeep.errors import UserError
from tests.data.support import (
    aligned,
    as_bytes,
    one_epoch,
    opened_pairs,
    pairs_jsonl,
    prepare,
    read_pair,
    write,
)

PAIRS = [("a\u2028b", "ñ"), ("c", "x\x85y\x0cz"), ("d\re", "你好"), ("f", " v\x1dw ")]
SOURCES, TARGETS = ("".join(pair[side] + "\n" for pair in PAIRS) for side in (0, 1))
SAVED_AS = {
    "plain": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "joined with BOMs": lambda text: text.replace("\n", "\n\ufeff").encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no final newline": lambda text: text[:-1].encode(),
    "blank lines at the end": lambda text: (text + "\n \n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def prepare_aligned(files, *arguments):
    prepare("--source", files["source"], "--target", files["target"], *arguments)


def sides(pairs):
    return as_bytes(*(side for pair in pairs for side in pair))


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
@pytest.mark.parametrize("block_bytes", [7, 2**18])
def test_only_a_line_end_separates_pairs(save, block_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 2 * block_bytes)
    assert one_epoch(opened_pairs(aligned(tmp_path, save(SOURCES), TARGETS))) == PAIRS
    assert one_epoch(opened_pairs(aligned(tmp_path, SOURCES, save(TARGETS)))) == PAIRS
    assert one_epoch(opened_pairs(write(tmp_path / "a.jsonl", save(pairs_jsonl(PAIRS))))) == PAIRS


def test_cr_ends_the_lines_of_a_file_with_no_lf(tmp_path):
    assert one_epoch(opened_pairs(aligned(tmp_path, "a\rb\r", "x\ny\n"))) == [("a", "x"), ("b", "y")]


def test_an_empty_side_drops_its_pair_and_is_counted(tmp_path, capsys):
    files = aligned(tmp_path, "a\n\nc\n \t\n\nf\n", "u\nv\n\nx\n\nz\n")
    data = opened_pairs(files)
    assert one_epoch(data) == [("a", "u"), ("f", "z")]
    assert "pairs dropped for an empty side: 4" in data.describe(1)[0]
    prepare_aligned(files, "--out", tmp_path / "p")
    assert read_pair(tmp_path / "p") == as_bytes("a", "u", "f", "z")
    assert "pairs dropped for an empty side: 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a\nb\nc\n", "x\ny\n", r"a\.en has 3 lines and .*a\.es has 2"),
        ("a\nb\n", "x\n\ny\n", r"a\.en has 2 lines and .*a\.es has 3"),
        ("", "x", r"a\.en has 0 lines"),
        ("a\n\n", "\ny\n", "no pair with text on both sides"),
        ("a\nb\n", b"x\n\xf1\n", r"a\.es, line 2: the bytes are not valid text"),
        (b"\x89PNG\0\0\0abcdefghijklmnopqrstuvwxyz" * 3, "x", r"a\.en holds zero bytes"),
    ],
)
def test_bad_aligned_files_are_named_and_leave_no_output(source, target, message, tmp_path):
    files = aligned(tmp_path, source, target)
    with pytest.raises(UserError, match=message):
        opened_pairs(files)
    with pytest.raises(UserError, match=message):
        prepare_aligned(files, "--out", tmp_path / "p")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.en", "a.es"]


def test_a_skipped_line_takes_its_partner_with_it(tmp_path, capsys):
    prepare_aligned(
        aligned(tmp_path, b"\xff\nb\nc\n", b"x\n\xf1\nz\n"), "--out", tmp_path / "p", "--skip-bad"
    )
    assert read_pair(tmp_path / "p") == as_bytes("c", "z")
    assert "bad records skipped: 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"source": "b"}', "there is no key 'target'.*--pair-keys"),
        ('{"source": "b", "target": 5}', "'target' is a number"),
    ],
)
def test_half_a_record_is_named_or_skipped_whole(line, message, tmp_path):
    path = write(tmp_path / "a.jsonl", pairs_jsonl([("a", "x")]) + line + "\n" + pairs_jsonl([("c", "z")]))
    with pytest.raises(UserError, match=f"line 2: {message}"):
        opened_pairs(path)
    prepare(path, "--out", tmp_path / "p", "--skip-bad")
    assert read_pair(tmp_path / "p") == as_bytes("a", "x", "c", "z")


def test_every_form_and_worker_count_gives_the_same_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "JOB_CHARACTERS", 5)
    sources, targets = zip(*PAIRS, strict=True)
    pyarrow.parquet.write_table(pyarrow.table({"target": targets, "source": sources}), tmp_path / "a.parquet")
    files = aligned(tmp_path, SOURCES, TARGETS)
    forms = [
        [write(tmp_path / "a.jsonl", pairs_jsonl(PAIRS))],
        [write(tmp_path / "b.jsonl", pairs_jsonl(PAIRS, ("en", "es"))), "--pair-keys", "en", "es"],
        [tmp_path / "a.parquet"],
        ["--source", files["source"], "--target", files["target"]],
    ]
    for workers, form in enumerate(forms, 1):
        prepare(*form, "--out", tmp_path / "p", "--workers", workers, "--overwrite")
        assert read_pair(tmp_path / "p") == sides(PAIRS)
        assert one_epoch(opened_pairs(tmp_path / "p")) == PAIRS
    assert one_epoch(opened_pairs(tmp_path / "a.parquet")) == one_epoch(opened_pairs(files)) == PAIRS


def test_records_with_text_too_are_documents_unless_pairs_are_asked_for(tmp_path):
    path = write(tmp_path / "a.jsonl", pairs_jsonl([("a", "x", "t")], ("source", "target", "text")))
    prepare(path, "--out", tmp_path / "p")
    assert read_pair(tmp_path / "p") == as_bytes("t")
    assert one_epoch(opened_pairs(path)) == [("a", "x")]


def test_plain_text_among_pair_files_is_refused(tmp_path):
    write(tmp_path / "a.jsonl", pairs_jsonl(PAIRS))
    write(tmp_path / "README", "About these pairs")
    with pytest.raises(UserError, match="README is plain text"):
        opened_pairs(tmp_path)


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--source", "a"],
        ["c", "--source", "a", "--target", "b"],
        ["--source", "a", "--target", "b", "--key", "k"],
    ],
)
def test_prepare_takes_inputs_or_both_aligned_files(arguments, tmp_path):
    with pytest.raises(UserError, match="--source and --target"):
        prepare(*arguments, "--out", tmp_path / "p")


def test_inspect_shows_each_side(tmp_path, capsys):
    prepare_aligned(aligned(tmp_path, "one\ntwelve\n", "uno!\nx\n"), "--out", tmp_path / "p")
    capsys.readouterr()
    inspect_dataset.run(str(tmp_path / "p"), verify=True, as_json=True)
    shown = json.loads(capsys.readouterr().out)
    assert shown["documents"] == 2
    assert shown["sides"] == {
        "source": {"lengths": {"min": 4, "median": 4, "mean": 5.5, "max": 7}, "sample_text": "one<|end|>"},
        "target": {"lengths": {"min": 2, "median": 2, "mean": 3.5, "max": 5}, "sample_text": "uno!<|end|>"},
    }
    inspect_dataset.run(str(tmp_path / "p"), verify=False, as_json=False)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["pairs", "2"] in rows and ["first", "target", "uno!<|end|>"] in rows
