"""Sentence pairs as samples: their rows, their order, and what is for validation or left out."""

import random
from collections import Counter

import numpy as np
import pytest

from megadeep.data import IGNORE
from megadeep.data.indexed import scanning
from megadeep.data.tasks.pairs import FittingPairs
from megadeep.errors import UserError
from tests.data.support import (
    END,
    PAD,
    aligned,
    jsonl,
    one_epoch,
    opened,
    opened_pairs,
    pairs_in,
    pairs_jsonl,
    prepare,
    word_tokenizer,
    write,
    write_pair,
)


def numbered(count, pick, name=""):
    return [(f"{name}{n}" + "s" * pick.randrange(9), f"{n}" + "t" * pick.randrange(9)) for n in range(count)]


def test_a_row_holds_one_pair_with_its_special_tokens_and_padding(tmp_path):
    data = opened_pairs(aligned(tmp_path, "a", "xyz"), seq_len=5)
    inputs, targets, source = (rows.tolist() for rows in data.train.batch([0]))
    assert source == [[*b"a", END, PAD, PAD, PAD]]
    assert inputs == [[END, *b"xyz", PAD]]
    assert targets == [[*b"xyz", END, IGNORE]]
    filler = data.valid.batch([0])
    assert (filler.source == PAD).all() and (filler.targets == IGNORE).all()


@pytest.mark.parametrize("seed", range(6))
def test_each_pair_that_fits_comes_once_an_epoch_or_is_for_validation(seed, tmp_path):
    pick = random.Random(seed)
    pairs, seq_len = numbered(pick.randint(50, 2500), pick), pick.randint(7, 11)
    path = write(tmp_path / "a.jsonl", pairs_jsonl(pairs))
    if seed % 2:
        prepare(path, "--out", path := tmp_path / "prepared")
    data = opened_pairs(path, seq_len=seq_len, seed=seed, valid=0.2, valid_samples=None)

    def fitting(part):
        return [pair for pair in part if max(map(len, pair)) < seq_len]

    trained, validation = fitting(pairs[: len(pairs) * 4 // 5]), fitting(pairs[len(pairs) * 4 // 5 :])
    first, second = (pairs_in(data.train, range(n, n + len(trained))) for n in (0, len(trained)))
    assert sorted(first) == sorted(second) == sorted(trained)
    assert first != second
    assert pairs_in(data.train, [7, 3]) == [first[7], first[3]]
    assert pairs_in(data.valid, range(len(data.valid))) == validation
    too_long = len(pairs) - len(fitting(pairs))
    assert f"{too_long:,} of {len(pairs):,} pairs left out as too long" in data.describe(1)[0]


@pytest.mark.parametrize("share_that_fits", [0.0005, 0.5, 1])
def test_counts_by_group_find_what_a_list_would(share_that_fits, monkeypatch):
    monkeypatch.setattr(scanning, "_BLOCK", 2048)
    pick = np.random.default_rng(0)
    lengths = np.where(pick.random((8192, 2)) < share_that_fits**0.5, 5, 6)
    expected, fitting = np.flatnonzero(lengths.max(axis=1) == 5), FittingPairs(lengths, 5)
    assert [fitting[place] for place in range(len(fitting))] == expected.tolist()
    for pair in (0, 1, 1023, 1024, 5000, 8192):
        assert fitting.count_before(pair) == (expected < pair).sum()


def test_a_share_holds_out_at_least_one_pair_that_fits(tmp_path):
    data = opened_pairs(aligned(tmp_path, "a\nb\nlong", "x\ny\nz"), seq_len=2, valid=0.01)
    assert (one_epoch(data), pairs_in(data.valid, range(len(data.valid)))) == ([("a", "x")], [("b", "y")])


def test_sources_of_every_kind_blend_by_weight(tmp_path):
    pick = random.Random(0)
    prepare(write(tmp_path / "p.jsonl", pairs_jsonl(numbered(9, pick, "p"))), "--out", tmp_path / "p")
    blend = [
        {"path": str(tmp_path / "p"), "weight": 1},
        {"path": str(write(tmp_path / "j.jsonl", pairs_jsonl(numbered(50, pick, "j")))), "weight": 2},
        aligned(tmp_path, "a\n", "x\n") | {"weight": 5},
    ]
    data = opened_pairs(blend, valid=aligned(tmp_path, "v\n" + "long" * 9, "w\nz", "valid"))
    assert Counter(source[0] for source, _ in pairs_in(data.train, range(80))) == {"p": 10, "j": 20, "a": 50}
    assert pairs_in(data.valid, range(len(data.valid))) == [("v", "w")]
    assert "1 of 2 pairs left out as too long" in data.describe(1)[3]


def test_a_file_may_serve_both_directions_but_validation_pairs_must_be_separate(tmp_path):
    files = aligned(tmp_path, "a\n", "x\n")
    backwards = {"source": files["target"], "target": files["source"]}
    assert one_epoch(opened_pairs([files, backwards])) == [("a", "x"), ("x", "a")]
    with pytest.raises(UserError, match="validation data must be separate"):
        opened_pairs(files, valid=write(tmp_path / "same.jsonl", pairs_jsonl([("a", "x")])))


def test_the_identity_follows_the_content_and_the_pairs_that_fit(tmp_path):
    files = aligned(tmp_path, "a\nlong", "x\ny")
    prepare("--source", files["source"], "--target", files["target"], "--out", tmp_path / "p")
    assert opened_pairs(files).identity == opened_pairs(tmp_path / "p").identity
    assert opened_pairs(files).identity != opened_pairs(files, seq_len=3).identity


def test_a_tokenizer_with_no_pad_token_gains_one_and_no_mask(tmp_path):
    tokenizer = word_tokenizer(tmp_path / "t.json", {"a": 0, "b": 1}, ["</s>"])
    data = opened_pairs(aligned(tmp_path, "a </s>", "b b"), tokenizer=tokenizer, seq_len=4)
    assert (data.vocab_size, data.vocabulary.mask_id) == (4, None)
    assert [rows.tolist() for rows in data.train.batch([0])] == [
        [[2, 1, 1, 3]],
        [[1, 1, 2, IGNORE]],
        [[0, 2, 3, 3]],
    ]


def test_the_built_in_pairs_are_distinct_and_of_many_lengths():
    pairs = one_epoch(opened_pairs("builtin:python-docs-pairs", seq_len=16))
    assert len(set(pairs)) == len(pairs) > 1000
    assert {len(target) for _, target in pairs} >= set(range(2, 16))
    assert all(source == "".join(c for c in target if c not in "aeiouAEIOU") for source, target in pairs)


def test_too_few_pairs_are_refused(tmp_path):
    files = aligned(tmp_path, "abc\nabcdefg", "vwxyz\nx")
    with pytest.raises(UserError, match=r"data\.train: every pair .*seq_len=5; the shortest needs 6"):
        opened_pairs(files, seq_len=5)
    with pytest.raises(UserError, match=r"data\.train: .* none after data\.valid=0\.01"):
        opened_pairs(files, seq_len=6, valid=0.01)
    with pytest.raises(UserError, match=r"data\.valid: every pair"):
        opened_pairs("builtin:python-docs-pairs", seq_len=5, valid=files)


def test_text_is_refused_as_pairs(tmp_path):
    documents = write(tmp_path / "a.jsonl", jsonl(["one", "two"]))
    prepare(documents, "--out", tmp_path / "p")
    foreign = write_pair(tmp_path / "f", [[1, 2], [3, 4]])
    for text in (documents, tmp_path / "p", foreign, write(tmp_path / "a.txt", "one"), "builtin:python-docs"):
        with pytest.raises(UserError, match=r"data\.train: .* holds running text"):
            opened_pairs(text)


@pytest.mark.parametrize("arch", ["decoder", "encoder"])
def test_pairs_are_refused_as_text(arch, tmp_path):
    records = write(tmp_path / "a.jsonl", pairs_jsonl([("one", "uno")]))
    prepare(records, "--out", tmp_path / "p")
    for pairs in (records, tmp_path / "p", aligned(tmp_path, "a", "x"), "builtin:python-docs-pairs"):
        with pytest.raises(UserError, match=r"holds sentence pairs, which only model\.arch=encoder-decoder"):
            opened(pairs, arch=arch)


def test_an_index_that_cuts_a_pair_elsewhere_is_refused(tmp_path):
    prepare(write(tmp_path / "a.jsonl", pairs_jsonl([("ab", "x")])), "--out", tmp_path / "p")
    write_pair(tmp_path / "p", [[*b"ab"], [END, *b"x", END]], "uint16", document_starts=[0, 2])
    with pytest.raises(UserError, match="damaged: pair 0"):
        opened_pairs(tmp_path / "p").train.batch([0])
