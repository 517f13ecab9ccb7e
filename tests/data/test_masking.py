import random

import numpy as np
import pytest

from megadeep.data import IGNORE
from megadeep.errors import UserError
from tests.data.support import END, MASK, PAD, jsonl, opened, word_tokenizer, write, write_pair

DOCS = "builtin:python-docs"


def encoder_data(train, **keys):
    return opened(train, arch="encoder", **keys)


def unmasked(batch):
    return np.where(batch.targets == IGNORE, batch.inputs, batch.targets)


@pytest.mark.parametrize("rate", [0.15, 0.4])
def test_tokens_are_chosen_at_the_rate_and_treated_80_10_10(rate):
    inputs, targets, source = encoder_data(DOCS, seq_len=128, mask_rate=rate).train.batch(range(1000))
    chosen = targets != IGNORE
    assert source is None
    assert chosen.mean() == pytest.approx(rate, abs=0.005)
    assert chosen.mean(axis=0) == pytest.approx(rate, abs=0.06)
    assert (inputs[chosen] == MASK).mean() == pytest.approx(0.8, abs=0.01)
    assert (inputs[chosen] == targets[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert set(inputs[chosen & (inputs != targets)]) == {*range(256), MASK}
    assert MASK not in inputs[~chosen]


@pytest.mark.parametrize("seed", range(5))
def test_each_epoch_holds_every_sequence_once_under_new_masks(seed, tmp_path):
    pick = random.Random(seed)
    seq_len, rows = pick.randint(60, 90), pick.randint(1, 20)
    total = rows * seq_len + pick.randrange(seq_len)
    data = encoder_data(write_pair(tmp_path / "a", [range(total)]), seq_len=seq_len, valid=0, seed=seed)
    masks = []
    for epoch in range(2):
        batch = data.train.batch(range(epoch * rows, (epoch + 1) * rows))
        in_file_order = unmasked(batch)[:, 0].argsort()
        assert unmasked(batch)[in_file_order].flatten().tolist() == list(range(rows * seq_len))
        masks.append(batch.targets[in_file_order] != IGNORE)
    assert (masks[0] != masks[1]).any(axis=1).all()


def test_a_mask_depends_on_the_seed_and_the_sample_and_not_on_the_batch():
    whole = encoder_data(DOCS, seq_len=64).train.batch(range(10**12, 10**12 + 8))
    again = encoder_data(DOCS, seq_len=64).train.batch([10**12 + 5, 10**12 + 2])
    assert np.array_equal(again.inputs, whole.inputs[[5, 2]])
    assert np.array_equal(again.targets, whole.targets[[5, 2]])
    reseeded = encoder_data(DOCS, seq_len=64, seed=1).train.batch(range(10**12, 10**12 + 8))
    assert ((reseeded.targets == IGNORE) != (whole.targets == IGNORE)).any(axis=1).all()


def test_validation_masks_are_the_same_for_any_seed_and_cap():
    every = encoder_data(DOCS, seq_len=64).valid
    few = encoder_data(DOCS, seq_len=64, seed=9, valid_samples=5).valid
    rows = every.batch(range(len(every))).inputs.tolist()
    assert all(row in rows for row in few.batch(range(5)).inputs.tolist())


def test_validation_text_is_read_once_and_padded(tmp_path):
    data = encoder_data(write_pair(tmp_path / "a", [range(100)]), seq_len=4, valid=0.09)
    batch, pad = data.valid.batch(range(4)), data.vocabulary.pad_id
    assert len(data.valid) == 3
    assert unmasked(batch).flatten().tolist() == [*range(91, 100), *[pad] * 7]
    assert (batch.targets != IGNORE).any(axis=1).tolist() == [True, True, True, False]


def test_special_tokens_are_never_chosen_or_drawn(tmp_path):
    data = encoder_data(write(tmp_path / "a.jsonl", jsonl(["a"] * 500)), seq_len=50, mask_rate=1)
    inputs, targets, _ = data.train.batch(range(1000))
    assert (inputs[:, 1::2] == END).all() and (targets[:, 1::2] == IGNORE).all()
    assert (targets[:, ::2] == ord("a")).all()
    assert not {END, PAD} & set(inputs[:, ::2].flat)


@pytest.mark.parametrize(
    ("specials", "arch", "vocab_size", "expected"),
    [
        (["[SEP]", "[PAD]", "[MASK]"], "encoder", None, (5, 3, 4)),
        (["</s>", "<mask>"], "encoder", None, (5, 4, 3)),
        (["</s>"], "encoder", None, (5, 3, 4)),
        (["</s>"], "encoder", 64, (64, 62, 63)),
        (["</s>"], "decoder", None, (3, None, None)),
        (["</s>", "<pad>", "<mask>"], "decoder", None, (5, None, None)),
    ],
)
def test_a_tokenizer_keeps_its_special_tokens_and_gains_those_it_lacks(
    specials, arch, vocab_size, expected, tmp_path
):
    tokenizer = word_tokenizer(tmp_path / "t.json", {"a": 0, "b": 1}, specials)
    data = opened(
        write(tmp_path / "a.txt", "a b " * 50), tokenizer=tokenizer, arch=arch, vocab_size=vocab_size
    )
    assert (data.vocab_size, data.vocabulary.pad_id, data.vocabulary.mask_id) == expected
    assert set(data.train.batch(range(500)).inputs.flat) == {0, 1, expected[2]} - {None}
    assert ("(added)" in data.describe(1)[-1]) == (expected[0] > 2 + len(specials))


def test_the_end_marker_never_pads(tmp_path):
    word_tokenizer(tmp_path / "t" / "tokenizer.json", {"a": 0}, ["<pad>"])
    write(tmp_path / "t" / "tokenizer_config.json", '{"eos_token": "<pad>"}')
    data = encoder_data(write(tmp_path / "a.txt", "a " * 50), tokenizer=tmp_path / "t")
    assert (data.tokenizer.end_id, data.vocabulary.pad_id, data.vocabulary.mask_id) == (1, 2, 3)


def test_ids_with_no_tokenizer_gain_both_special_tokens_beyond_their_type(tmp_path):
    data = encoder_data(write_pair(tmp_path / "a", [range(256)], "uint8"))
    assert (data.vocab_size, data.vocabulary.pad_id, data.vocabulary.mask_id) == (258, 256, 257)
    assert data.train.batch(range(50)).inputs.max() == 257


def test_a_model_vocabulary_must_have_room_for_added_special_tokens(tmp_path):
    ids = write_pair(tmp_path / "a", [range(100)])
    assert encoder_data(ids, vocab_size=102).vocabulary.pad_id == 100
    with pytest.raises(UserError, match=r"has id 99.*room to add pad and mask"):
        encoder_data(ids, vocab_size=101)
    tokenizer = word_tokenizer(tmp_path / "t.json", {"a": 0}, ["</s>"])
    with pytest.raises(UserError, match=r"vocab_size=3 is below the 4 ids.*room to add pad and mask"):
        encoder_data(write(tmp_path / "b.txt", "a " * 50), tokenizer=tokenizer, vocab_size=3)
