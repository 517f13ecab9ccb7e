import gzip
import json
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megadeep.data import IGNORE, vocabulary
from megadeep.errors import UserError
from tests.data.support import END, bpe_files, jsonl, opened, prepare, word_tokenizer, write, write_pair

TEXT = "In the beginning there was a text, and the text was long enough.\n" * 3


def counting(prefix, count, first=0):
    """A pair in which each token's id says where it is."""
    return write_pair(prefix, [range(first, first + count)])


def counted_targets(data):
    targets = data.valid.batch(range(len(data.valid))).targets
    return targets[targets != IGNORE].tolist()


def test_the_builtin_corpus_is_english_bytes():
    data = opened("builtin:python-docs", seq_len=64)
    inputs, targets, _ = data.train.batch(range(50))
    assert (inputs.shape, inputs.dtype, targets.dtype) == ((50, 64), np.int64, np.int64)
    assert b" the " in bytes(inputs[inputs < 256].tolist())
    assert data.vocab_size == 259
    assert data.tokenizer.to_json() == {
        "name": "bytes",
        "fingerprint": "bytes",
        "vocab_size": 259,
        "end_id": END,
    }


def test_an_epoch_predicts_each_training_token_once_and_none_that_is_for_validation(tmp_path):
    data = opened(counting(tmp_path / "a", 1000), seq_len=7, valid=0.1)
    inputs, targets, _ = data.train.batch(range(899 // 7))
    assert (targets == inputs + 1).all()
    assert sorted(targets.ravel()) == list(range(1, 897))
    assert counted_targets(data) == list(range(901, 1000))


def test_validation_rows_past_the_end_count_nothing(tmp_path):
    data = opened(counting(tmp_path / "a", 100), valid=0.06)
    assert len(data.valid) == 2
    assert data.valid.batch([1, 2, 10**9]).targets.tolist() == [[99, *[IGNORE] * 3], *[[IGNORE] * 4] * 2]


def test_validation_data_can_be_none_separate_or_capped(tmp_path):
    train, valid = counting(tmp_path / "a", 100), counting(tmp_path / "b", 41, first=500)
    assert len(opened(train, valid=0).valid) == 0
    assert counted_targets(opened(train, valid=valid)) == list(range(501, 541))
    assert counted_targets(opened(train, valid=valid, valid_samples=2, seed=9)) == [
        *range(501, 505),
        *range(521, 525),
    ]


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    folder = tmp_path_factory.mktemp("blend")
    paths = counting(folder / "a", 401), counting(folder / "b", 41, first=1000)
    return [{"path": str(path), "weight": weight} for path, weight in zip(paths, (3, 1), strict=True)]


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(ranks=st.integers(1, 4), micro_batch=st.integers(1, 5), first=st.integers(0, 10**13))
def test_the_stream_is_the_same_for_any_data_degree_and_batch_size(blend, ranks, micro_batch, first):
    count = 3 * ranks * micro_batch
    readers = [opened(blend) for _ in range(ranks)]
    parts = [
        readers[turn % ranks].train.batch(np.arange(start, start + micro_batch)).inputs
        for turn, start in enumerate(range(first, first + count, micro_batch))
    ]
    assert (np.concatenate(parts) == opened(blend).train.batch(range(first, first + count)).inputs).all()


def test_the_log_gives_each_source_its_share_and_epochs(blend):
    data = opened(blend, valid=0)
    assert (data.train.batch(range(200)).inputs[:, 0] >= 1000).sum() == 50
    first, second = data.describe(200)[:2]
    assert first.endswith("a: 401 tokens, 75.0% of the samples, 1.50 epochs")
    assert second.endswith("b: 41 tokens, 25.0% of the samples, 5.00 epochs")


def test_sources_without_weights_share_by_size(blend):
    data = opened([source["path"] for source in blend], valid=0)
    assert len(set(data.train.batch(range(110)).inputs[:, 0])) == 110


def test_identity_follows_content_and_weights_but_not_paths(tmp_path):
    def identity(name, text, weight=1):
        path = str(write(tmp_path / name, text))
        sources = [{"path": path, "weight": weight}, {"path": "builtin:python-docs", "weight": 1}]
        return json.dumps(opened(sources).identity)

    assert identity("a.txt", TEXT) == identity("b.txt", TEXT)
    assert identity("a.txt", TEXT) != identity("a.txt", TEXT.replace("long", "wide", 1))
    assert identity("a.txt", TEXT) != identity("a.txt", TEXT, weight=2)


def test_text_trains_the_same_prepared_or_not_and_opening_writes_nothing(tmp_path):
    vocab = bpe_files(tmp_path)
    write(tmp_path / "in" / "a.txt", TEXT)
    write(tmp_path / "in" / "b.jsonl", jsonl(["the first", "", "the second"]))
    prepare(tmp_path / "in", "--out", tmp_path / "out", "--tokenizer", vocab)
    before = sorted(tmp_path.rglob("*"))
    direct, prepared = (opened(tmp_path / name, tokenizer=vocab) for name in ("in", "out"))
    assert (direct.train.batch(range(99)).inputs == prepared.train.batch(range(99)).inputs).all()
    assert prepared.continued(direct.identity, 7).notices == []
    assert "empty documents dropped: 1" in direct.describe(1)[0]
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"data\.train: .*a\.txt: no such file"),
        ("", r"data\.train: .*a\.txt is empty"),
        (
            "short",
            r"a\.txt is too short: it has 6 tokens, 4 after data\.valid=0\.01 .* data\.seq_len=4 needs 5",
        ),
        (b"fine\n\xe9 not", r"data\.train: .*a\.txt, line 2: the bytes are not valid"),
    ],
)
def test_a_bad_source_is_named(tmp_path, content, message):
    if content is not None:
        write(tmp_path / "a.txt", content)
    with pytest.raises(UserError, match=message):
        opened(tmp_path / "a.txt")


def test_much_text_must_be_prepared(tmp_path, monkeypatch):
    monkeypatch.setattr("megadeep.data.text.direct.MAX_TEXT_SIZE", 100)
    for name, content in {"a.txt": TEXT, "a.gz": gzip.compress(b"a" * 1000)}.items():
        with pytest.raises(UserError, match="megadeep prepare"):
            opened(write(tmp_path / name, content))


@pytest.mark.parametrize("name", ["a\x1b[2J.txt", "a[1].txt"])
def test_odd_file_names_are_read_and_logged_as_text(tmp_path, name):
    assert repr(name)[1:-1] in opened(write(tmp_path / name, TEXT)).describe(1)[0]


@pytest.mark.parametrize("name", ["a", "a.bin", "a.idx"])
def test_a_pair_is_named_with_or_without_its_suffix(tmp_path, name):
    counting(tmp_path / "a", 50)
    assert opened(tmp_path / name).vocab_size == 50


def test_validation_data_may_not_be_in_the_training_data(tmp_path):
    inside = write(tmp_path / "train" / "a.txt", TEXT)
    with pytest.raises(UserError, match=r"data\.valid: .*a\.txt is also in data\.train"):
        opened(tmp_path / "train", valid=inside)
    prepare(inside, "--out", tmp_path / "prepared")
    with pytest.raises(UserError, match=r"copy\.txt has the content of .*prepared\.bin"):
        opened(tmp_path / "prepared", valid=shutil.copy(inside, tmp_path / "copy.txt"))
    with pytest.raises(UserError, match="is in two sources"):
        opened([str(tmp_path / "train"), str(inside)])


def test_another_tokenizer_is_refused_and_the_same_one_under_another_name_is_not(tmp_path):
    vocab = bpe_files(tmp_path / "bpe")
    prepare(write(tmp_path / "a.txt", TEXT), "--out", tmp_path / "out", "--tokenizer", vocab)
    for other in ("bytes", word_tokenizer(tmp_path / "words.json", {"?": 0, "</s>": 1})):
        with pytest.raises(UserError, match=r"set data\.tokenizer=.*out\.tokenizer\.json"):
            opened(tmp_path / "out", tokenizer=other)
    shutil.rmtree(tmp_path / "bpe")
    assert opened(tmp_path / "out", tokenizer=tmp_path / "out.tokenizer.json").vocab_size == 264


def test_the_end_token_chosen_in_prepare_reaches_the_run(tmp_path):
    words = word_tokenizer(tmp_path / "words.json", {"?": 0, "</s>": 1, "STOP": 2})
    prepare(
        write(tmp_path / "a.txt", TEXT),
        "--out",
        tmp_path / "out",
        "--tokenizer",
        words,
        "--end-token",
        "STOP",
    )
    assert opened(tmp_path / "out", tokenizer=words).tokenizer.end_id == 2


def test_a_pair_replaced_behind_its_record_is_refused(tmp_path):
    prepare(write(tmp_path / "a.txt", TEXT), "--out", tmp_path / "out")
    write_pair(tmp_path / "out", [[7] * (len(TEXT) + 1)], "uint16")
    with pytest.raises(UserError, match=r"out\.meta\.json does not describe"):
        opened(tmp_path / "out")
    write(tmp_path / "out.meta.json", "{}")
    with pytest.raises(UserError, match=r"out\.meta\.json is damaged"):
        opened(tmp_path / "out")


def test_a_foreign_pair_takes_its_vocabulary_from_the_model_the_tokenizer_or_its_ids(tmp_path):
    pair = counting(tmp_path / "a", 100)
    assert (opened(pair).vocab_size, opened(pair).tokenizer.name) == (100, "unknown")
    assert opened(pair, vocab_size=128).vocab_size == 128
    stated = opened(pair, tokenizer=bpe_files(tmp_path))
    assert (stated.vocab_size, stated.tokenizer.end_id) == (264, 263)


def test_a_model_vocabulary_below_the_tokenizers_is_refused():
    with pytest.raises(UserError, match=r"model\.vocab_size=256 is below the 259 ids"):
        opened("builtin:python-docs", vocab_size=256)


@pytest.mark.parametrize(
    ("bad_id", "vocab_size", "message"),
    [
        (64, 64, r"a\.bin: token 20 has id 64, beyond the vocabulary of 64"),
        (-3, None, r"a\.bin: token 20 has id -3, which is negative"),
        (2**30, None, "suggests a damaged file"),
    ],
)
def test_a_bad_id_is_named_on_opening(tmp_path, bad_id, vocab_size, message):
    with pytest.raises(UserError, match=message):
        opened(write_pair(tmp_path / "a", [[1] * 20, [bad_id, 1]]), vocab_size=vocab_size)


def test_a_bad_id_that_opening_did_not_see_never_reaches_a_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_SCANNED_BYTES", 0)
    tokens = np.ones(10**6, int)
    tokens[5000] = 99
    pair = write_pair(tmp_path / "a", [tokens])
    with pytest.raises(UserError, match=r"set data\.tokenizer or model\.vocab_size"):
        opened(pair)
    data = opened(pair, vocab_size=50, seq_len=10**5)
    with pytest.raises(UserError, match="token 5,000 has id 99"):
        data.train.batch(range(9))


def test_a_hundred_billion_tokens_open_in_little_memory(tmp_path):
    documents, length = 100, 10**9
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, documents, documents + 1)
    tables = np.full(documents, length, "<i4"), np.arange(documents) * 2 * length, np.arange(documents + 1)
    write(tmp_path / "a.idx", header + b"".join(table.tobytes() for table in tables))
    with open(tmp_path / "a.bin", "wb") as sparse:
        sparse.truncate(2 * documents * length)
    tracemalloc.start()
    data = opened(tmp_path / "a", seq_len=2048)
    batch = data.train.batch(range(10**10, 10**10 + 8))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    (tmp_path / "a.bin").unlink()
    assert (batch.inputs.shape, data.vocab_size) == ((8, 2048), 65536)
    assert peak < 2**22
