"""Plausible mix-ups that would otherwise train on the wrong data, or cost a file."""

import pytest

from megadeep.data.text import jobs
from megadeep.errors import UserError
from tests.data.support import as_bytes, jsonl, opened, prepare, read_pair, word_tokenizer, write

TEXT = "In the beginning there was a text, and the text was long enough.\n" * 3


def test_overwrite_spares_a_tokenizer_that_prepare_did_not_write(tmp_path):
    mine, text = write(tmp_path / "out.tokenizer.json", "mine"), write(tmp_path / "a.txt", TEXT)
    with pytest.raises(UserError, match="not the copy"):
        prepare(text, "--out", tmp_path / "out", "--overwrite")
    assert mine.read_text() == "mine"


def test_all_sources_of_a_run_end_their_documents_alike(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", {"a": 0, "b": 1, "</s>": 2, "<stop>": 3})
    texts = [write(tmp_path / f"{n}.jsonl", jsonl(["a b", "b"] * (20 + n))) for n in range(3)]
    prepare(texts[0], "--out", tmp_path / "stop", "--tokenizer", tokenizer, "--end-token", "<stop>")
    prepare(texts[1], "--out", tmp_path / "usual", "--tokenizer", tokenizer)

    data = opened([str(texts[2]), str(tmp_path / "stop")], tokenizer=tokenizer, valid=0)
    assert data.tokenizer.end_id == 3
    assert set(data.train.batch(range(40)).inputs.flat) == {0, 1, 3}
    with pytest.raises(UserError, match=r"id 3 in .*stop and id 2 in .*usual"):
        opened(tmp_path / "stop", tokenizer=tokenizer, valid=tmp_path / "usual")


def test_validation_text_that_went_into_a_prepared_dataset_is_refused(tmp_path):
    a, b, c = (write(tmp_path / f"{name}.txt", name + TEXT) for name in "abc")
    prepare(a, b, "--out", tmp_path / "ab")
    prepare(b, "--out", tmp_path / "b")
    for valid in (b, tmp_path / "b"):
        with pytest.raises(UserError, match="shares an input file"):
            opened(tmp_path / "ab", valid=valid)
    assert len(opened(tmp_path / "ab", valid=c).valid)


def test_a_key_is_not_ignored_for_a_file_named_like_text(tmp_path):
    with pytest.raises(UserError, match="--format"):
        prepare(write(tmp_path / "part-00000", jsonl(["a"])), "--out", tmp_path / "out", "--key", "text")


def test_a_glob_works_below_a_folder_with_brackets(tmp_path):
    write(tmp_path / "data [v2]/a.txt", TEXT)
    prepare(tmp_path / "data [v2]/*.txt", "--out", tmp_path / "out")
    assert read_pair(tmp_path / "out") == as_bytes(TEXT)


def test_a_long_blank_file_is_an_empty_document(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "JOB_CHARACTERS", 2000)
    write(tmp_path / "in/blank.txt", " \n" * 5000)
    write(tmp_path / "in/text.txt", TEXT)
    prepare(tmp_path / "in", "--out", tmp_path / "out")
    assert read_pair(tmp_path / "out") == as_bytes(TEXT)
    assert opened(tmp_path / "in").identity == opened(tmp_path / "out").identity
