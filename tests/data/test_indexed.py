import json
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megadeep.cli import inspect_dataset
from megadeep.data.indexed.summary import summarise
from megadeep.errors import UserError
from tests.data.support import (
    SHARED,
    TYPE_CODES,
    bpe_files,
    jsonl,
    needs_shared,
    opened,
    prepare,
    write,
    write_pair,
)

SEQUENCES = [[1, 2, 3], [4], [], [5, 6, 7, 8, 127]]


@pytest.mark.parametrize("dtype", TYPE_CODES)
@pytest.mark.parametrize("modes", [False, True])
def test_every_integer_type_trains(tmp_path, dtype, modes):
    data = opened(write_pair(tmp_path / "a", SEQUENCES, dtype, modes=modes), seq_len=8, valid=0)
    assert data.train.batch([0]).targets.tolist() == [[2, 3, 4, 5, 6, 7, 8, 127]]
    assert data.vocab_size == 128


@pytest.mark.parametrize(
    ("starts", "documents", "shortest", "longest"),
    [([0, 2, 4], 2, 4, 5), ([0, 4], 1, 9, 9), ([0, 2], 3, 0, 5), ([0], 4, 0, 5), ([], 4, 0, 5)],
)
def test_documents_group_sequences_even_when_their_list_is_short(
    tmp_path, starts, documents, shortest, longest
):
    summary = summarise(str(write_pair(tmp_path / "a", SEQUENCES, document_starts=starts)), verify=True)
    assert (summary.documents, summary.sequences, summary.tokens) == (documents, 4, 9)
    assert (summary.lengths.min, summary.lengths.max) == (shortest, longest)


def put(position, layout, value):
    packed = struct.pack(layout, value)
    return lambda content: content[:position] + packed + content[position + len(packed) :]


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("bin", lambda content: content[:-1], r"a\.bin has 35 bytes, but .*a\.idx describes 36"),
        ("bin", lambda content: content * 2, "not a pair"),
        ("bin", lambda content: b"", r"a\.bin is empty"),
        ("idx", lambda content: content[:20], "ends inside its header"),
        ("idx", lambda content: content[:-8], r"a\.idx is cut"),
        ("idx", lambda content: b"version https://git-lfs", "not a Megatron index"),
        ("idx", put(9, "<Q", 2), "version 2"),
        ("idx", put(17, "B", 7), "floating-point"),
        ("idx", put(17, "B", 99), "99 is not a token type"),
        ("idx", put(17, "B", 8), "disagree"),
        ("idx", put(18, "<Q", 2**64 - 1), r"a\.idx is cut or damaged"),
        ("idx", put(18, "<Q", 0), "no sequences"),
        ("idx", put(38, "<i", -1), "sequence 1 disagree"),
        ("idx", put(90, "<q", 9), "documents are out of order"),
    ],
)
def test_damage_is_named(tmp_path, suffix, damage, message):
    write_pair(tmp_path / "a", SEQUENCES)
    write(tmp_path / f"a.{suffix}", damage((tmp_path / f"a.{suffix}").read_bytes()))
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "a")


@pytest.mark.parametrize("missing", ["bin", "idx"])
def test_half_a_pair_names_the_other_half(tmp_path, missing):
    write_pair(tmp_path / "a", SEQUENCES)
    (tmp_path / f"a.{missing}").unlink()
    assert inspect_dataset.is_dataset(str(tmp_path / "a"))
    with pytest.raises(UserError, match=rf"a\.{missing} is missing"):
        opened(tmp_path / "a")


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(
    edits=st.lists(st.tuples(st.integers(0, 121), st.binary(min_size=1, max_size=8)), max_size=3),
    size=st.just(122) | st.integers(0, 122),
)
def test_any_damaged_index_is_refused_or_still_accounts_for_every_token(tmp_path_factory, edits, size):
    prefix = write_pair(tmp_path_factory.getbasetemp() / "fuzzed", SEQUENCES)
    index = bytearray(prefix.with_suffix(".idx").read_bytes())
    for position, replacement in edits:
        index[position : position + len(replacement)] = replacement
    write(prefix.with_suffix(".idx"), bytes(index[:size]))
    tracemalloc.start()
    try:
        summary = summarise(str(prefix), verify=True)
    except UserError as error:
        assert "fuzzed.idx" in str(error)
    else:
        assert (summary.tokens, summary.largest_id) == (9, 127)
        assert 0 <= summary.lengths.min <= summary.lengths.max <= 9
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 2**20


@needs_shared
def test_a_pair_written_by_megatron():
    prefix = SHARED / "megatron" / "ag_news_prompt_inputs_document"
    summary = summarise(str(prefix), verify=True)
    assert (summary.documents, summary.tokens, summary.dtype) == (100, 5945, "int32")
    assert opened(prefix).vocab_size == summary.largest_id + 1


def test_inspect_shows_a_decoded_sample_as_plain_text(tmp_path, capsys):
    source = write(tmp_path / "a.jsonl", jsonl(["the [bold]\x1b[2J\né", "in", "the in"]))
    prepare(source, "--out", tmp_path / "out", "--tokenizer", bpe_files(tmp_path))
    capsys.readouterr()
    inspect_dataset.run(str(tmp_path / "out.bin"), verify=False, as_json=False)
    shown = capsys.readouterr().out
    assert r"the [bold]\x1b[2J\né<|endoftext|>" in shown
    assert "documents  3\n" in shown
    assert "min 2, median 5, mean 8.0, max 17" in shown
    inspect_dataset.run(str(tmp_path / "out"), verify=True, as_json=True)
    report = json.loads(capsys.readouterr().out)
    assert (report["tokens"], report["dtype"], report["largest_id"]) == (24, "uint16", 263)


def test_verify_finds_one_changed_token(tmp_path):
    prepare(write(tmp_path / "a.txt", "abc " * 10**5), "--out", tmp_path / "out")
    tokens = np.fromfile(tmp_path / "out.bin", "<u2")
    tokens[5000] += 1
    tokens.tofile(tmp_path / "out.bin")
    assert not summarise(str(tmp_path / "out"), verify=False).verified
    with pytest.raises(UserError, match="checksum"):
        summarise(str(tmp_path / "out"), verify=True)


def test_a_checkpoint_folder_is_not_a_dataset(tmp_path):
    write(tmp_path / "run" / "manifest.json", "{}")
    write(tmp_path / "run.bin", "unrelated")
    assert not inspect_dataset.is_dataset(str(tmp_path / "run"))
