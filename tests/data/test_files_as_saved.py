"""Files as people save them give the right tokens; bad ones are named by file and line."""

import bz2
import codecs
import gzip
import json
import lzma
import os
import sys
import tempfile
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megadeep.data.text import decoding
from megadeep.data.text.compression import zstd
from megadeep.errors import UserError
from tests.data.support import as_bytes, jsonl, prepare, read_pair, write

TEXTS = ["café, Жизнь, 你好, 🙂", "one\u2028line\x85still\x0c", " escaped\r\nline end "]
LINES = jsonl(TEXTS)
PROSE = "première ligne\n\n第二行\u2028🙂\n"

COMPRESSORS = [gzip.compress, zstd.compress, bz2.compress, lzma.compress]
SAVED_AS = {
    "plain": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16-crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "zstd-frames": lambda text: zstd.compress(text[:9].encode()) + zstd.compress(text[9:].encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
}


@pytest.fixture(params=[7, decoding.BLOCK_BYTES], ids=["tiny-blocks", "one-block"])
def block_size(request, monkeypatch):
    """Tiny blocks put an edge inside every kind of character and line end."""
    monkeypatch.setattr(decoding, "BLOCK_BYTES", request.param)


def documents(path, *options):
    prepare(path, "--out", path.parent / "out", *options)
    return read_pair(path.parent / "out")


def refusal(path, *options):
    with pytest.raises(UserError) as caught:
        documents(path, *options)
    assert os.listdir(path.parent) == [path.name]
    return str(caught.value)


def parquet(path, **columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), path, row_group_size=2)
    return path


@pytest.mark.parametrize("form", SAVED_AS)
def test_jsonl(tmp_path, form, block_size):
    assert documents(write(tmp_path / "a.jsonl", SAVED_AS[form](LINES))) == as_bytes(*TEXTS)


@pytest.mark.parametrize("form", SAVED_AS)
def test_text(tmp_path, form, block_size):
    assert documents(write(tmp_path / "a.txt", SAVED_AS[form](PROSE))) == as_bytes(PROSE)


@pytest.mark.parametrize(
    "content",
    [
        LINES.rstrip("\n"),
        "\n \n" + LINES.replace("\n", "\n\t\n"),
        "".join("\ufeff" + jsonl([text]) for text in TEXTS),
        "\n".join(json.dumps({"score": float("nan"), "text": text, "meta": {"text": 1}}) for text in TEXTS),
    ],
    ids=["no-final-newline", "blank-lines", "joined-files", "escapes-and-other-keys"],
)
def test_jsonl_layouts(tmp_path, content):
    assert documents(write(tmp_path / "a.jsonl", content)) == as_bytes(*TEXTS)


@pytest.mark.parametrize("name", ["a.json", "A.JSONL", "a.ndjson", "a.Json.GZ", "a.v2.jsonl.zst"])
def test_names_of_jsonl(tmp_path, name):
    assert documents(write(tmp_path / name, LINES)) == as_bytes(*TEXTS)


def test_a_stray_zero_byte_does_not_make_text_binary(tmp_path):
    assert documents(write(tmp_path / "a.txt", "fixed width\0\n")) == as_bytes("fixed width\0\n")


def test_format_key_and_encoding_can_be_stated(tmp_path):
    path = write(tmp_path / "dump.00", jsonl(["café €"], key="body").encode("cp1252"))
    assert documents(path, "--format", "jsonl", "--key", "body", "--encoding", "cp1252") == as_bytes("café €")


@pytest.mark.parametrize("kind", ["string", "large_string", "binary", "dictionary"])
def test_parquet(tmp_path, kind):
    column = pyarrow.array(TEXTS).dictionary_encode() if kind == "dictionary" else pyarrow.array(TEXTS, kind)
    assert documents(parquet(tmp_path / "a.PARQUET", id=[1, 2, 3], text=column)) == as_bytes(*TEXTS)


BAD_LINES = {
    "cut short": b'{"text": "unfinis',
    "not valid JSON": b"{'text': 'python'}",
    "there is no key 'text', only ['body']": b'{"body": "b"}',
    "'text' is a number, not text": b'{"text": 5}',
    "'text' is null, not text": b'{"text": null}',
    "'text' is a list, not text": b'{"text": ["a", "b"]}',
    "holds a string, not a JSON object": b'"b"',
    "bytes are not valid text": b'{"text": "caf\xe9"}',
    "escape": b'{"text": "half an emoji \\ud83d"}',
    "recursion limit": b'{"text": ' + b"[" * 100_000,
    "larger than the limit": b'{"text": "' + b"x" * 300_000 + b'"}',
}


@pytest.mark.parametrize("problem", BAD_LINES)
def test_a_bad_line_is_named_or_skipped_and_counted(tmp_path, monkeypatch, capsys, problem, block_size):
    monkeypatch.setattr(decoding, "MAX_RECORD_BYTES", 200_000)
    path = write(tmp_path / "a.jsonl", b'{"text": "a"}\r\n\r\n' + BAD_LINES[problem] + b'\r\n{"text": "c"}')
    message = refusal(path)
    assert message.startswith(f"{path}, line 3: ")
    assert problem in message
    assert documents(path, "--skip-bad") == as_bytes("a", "c")
    assert f"bad records skipped: 1, such as\n    {message}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "line"),
    [
        (b"one\ntwo\ncaf\xe9\nfour", 3),
        ("one\n你".encode()[:-1], 2),
        ("one\ntwo".encode("utf-16")[:-1], 2),
        ("one\n\ud83d two".encode("utf-16", "surrogatepass"), 2),
        (b"\x7fELF\x02\0\0\0", 1),
    ],
)
def test_undecodable_text_is_named_by_line(tmp_path, content, line, block_size):
    assert f"a.txt, line {line}: " in refusal(write(tmp_path / "a.txt", content))


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_a_cut_archive_is_refused_even_when_skipping(tmp_path, compress):
    path = write(tmp_path / "a.jsonl", compress(LINES.encode())[:-3])
    assert "a.jsonl is cut or damaged" in refusal(path, "--skip-bad")


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_later_streams_are_read_or_the_file_is_refused(tmp_path, compress):
    first, second, third = (compress(jsonl([text * 20]).encode()) for text in TEXTS)
    expected, path = as_bytes(*(text * 20 for text in TEXTS)), tmp_path / "in" / "a.jsonl"

    def read(content):
        return "".join(decoding.TextFile(str(write(path, content))).blocks())

    whole = read(compress(b"") + first + second + compress(b"") + third)
    assert as_bytes(*(json.loads(line)["text"] for line in whole.split("\n")[:-1])) == expected
    spoilt = [second[:at] + bytes([second[at] ^ 0x40]) + second[at + 1 :] for at in range(len(second))]
    for middle in [*spoilt, b"\0" * 4 + second, b"junk" + second, *(second[:cut] for cut in range(1, 12))]:
        try:
            found = read(first + middle + third)
        except UserError as error:
            assert "a.jsonl is cut or damaged" in str(error)
        else:  # A zstd frame need not have a checksum, so a changed letter can pass.
            assert found == whole or (compress is zstd.compress and found.endswith(whole[-100:]))
    for tail in (b"junk", second[:1], second[:-1]):
        with pytest.raises(UserError, match="cut or damaged"):
            read(first + tail)


@pytest.mark.parametrize("padding", [4, 2**17])
@pytest.mark.parametrize("compress", [lzma.compress, bz2.compress])
def test_zeros_may_follow_a_stream(tmp_path, compress, padding):
    content = b"".join(compress(jsonl([text]).encode()) + bytes(padding) for text in TEXTS)
    assert documents(write(tmp_path / "a.jsonl", content)) == as_bytes(*TEXTS)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_an_encoding_is_never_guessed(tmp_path, name, encoding):
    path = write(tmp_path / name, (PROSE if name == "a.txt" else jsonl([PROSE])).encode(encoding))
    assert "give its --encoding" in refusal(path)
    assert f"{encoding[:6]}-le or {encoding[:6]}-be" in refusal(path, "--encoding", encoding[:6])
    assert "'rot13' is not a text encoding" in refusal(path, "--encoding", "rot13")
    assert documents(path, "--encoding", encoding) == as_bytes(PROSE)


def test_a_byte_order_mark_outranks_the_stated_encoding(tmp_path):
    write(tmp_path / "in" / "a", "café".encode("utf-16"))
    write(tmp_path / "in" / "b", "café".encode("cp1252"))
    assert documents(tmp_path / "in", "--encoding", "cp1252") == as_bytes("café", "café")


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.lists(
        st.text(' a\r\n\0\x85\u2028\ufeff"\\é你🙂', min_size=1).map(lambda text: text + "."),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(sorted(SAVED_AS)),
    st.booleans(),
)
def test_any_text_survives_any_way_of_saving(texts, form, escaped):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=escaped) + "\n" for text in texts)
    with tempfile.TemporaryDirectory() as folder:
        assert documents(write(Path(folder, "a.jsonl"), SAVED_AS[form](lines))) == as_bytes(*texts)


def test_a_lone_surrogate_in_an_unused_field_does_no_harm(tmp_path):
    line = '{"title": "cut \\ud83d", "\\udcff": 1, "text": "whole \\ud83d\\ude42"}'
    assert documents(write(tmp_path / "a.jsonl", line)) == as_bytes("whole 🙂")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_dots_reach_nested_fields(tmp_path, name):
    rows = [
        {"id": 1, "a": {"en": "boat", "b": {"de": "Boot"}}, "c.d": "flat"},
        {"id": 2, "a": None, "c.d": "x"},
    ]
    path = write(tmp_path / name, "".join(json.dumps(row) + "\n" for row in rows))
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    assert "['id', 'a.en', 'a.b.de', 'c.d']" in refusal(path, "--key", "en")
    assert " 2: " in refusal(path, "--key", "a.en")
    assert documents(path, "--pair-keys", "a.en", "a.b.de", "--skip-bad") == as_bytes("boat", "Boot")
    assert documents(path, "--key", "c.d", "--overwrite") == as_bytes("flat", "x")


def test_parquet_is_known_by_its_content(tmp_path):
    (tmp_path / "in").mkdir()
    parquet(tmp_path / "in" / "000000_0", text=TEXTS)
    assert documents(tmp_path / "in") == as_bytes(*TEXTS)


def test_parquet_without_pyarrow_names_the_package(tmp_path, monkeypatch):
    path = parquet(tmp_path / "a.parquet", text=TEXTS)
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    assert refusal(path).endswith("`pip install pyarrow`")


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("block", [7, 2**18])
def test_a_json_array_reads_like_its_lines(tmp_path, monkeypatch, indent, block):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", block)
    texts = ["a", '], {"', "é" * 50]
    array = json.dumps([{"text": text} for text in texts], indent=indent)
    assert "array is cut" in refusal(write(tmp_path / "a.json", array[:-9]), "--skip-bad")
    assert "more follows" in refusal(write(tmp_path / "a.json", array + array), "--skip-bad")
    line = 5 if indent else 1
    assert f"line {line}: 'text' is null" in refusal(
        write(tmp_path / "a.json", json.dumps([{"text": "a"}, {"text": None}], indent=indent))
    )
    assert documents(write(tmp_path / "a.json", f"\n{array}\n")) == as_bytes(*texts)


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.txt", ""), ("a.txt", "\ufeff \n"), ("a.jsonl", ""), ("a.jsonl", jsonl(["", " "]))],
)
def test_empty_input(tmp_path, name, content):
    assert (
        refusal(write(tmp_path / name, content))
        == f"the input is empty: there is no text in {tmp_path / name}"
    )


def test_bad_parquet(tmp_path):
    path = tmp_path / "a.parquet"
    assert "has ['body']" in refusal(parquet(path, body=["a"]))
    assert "holds int64, not text" in refusal(parquet(path, text=[1]))
    assert "not a readable Parquet file" in refusal(write(path, path.read_bytes()[:-5]))
    assert "row 1: the bytes are not valid" in refusal(parquet(path, text=[b"\xff"]))
    assert "a.parquet, row 3: 'text' is null" in refusal(parquet(path, text=["a", "b", None, "d"]))
    assert documents(path, "--skip-bad") == as_bytes("a", "b", "d")
