import numpy as np
import pytest
import torch

from megadeep.config.data import DataConfig
from megadeep.data import IGNORE, open_data
from megadeep.errors import UserError

ITEMS = np.arange(200).reshape(40, 5)


def with_dataset(dataset, arch="decoder", vocab_size=None, **keys):
    config = DataConfig(**{"train": "not-read", "seq_len": 4, "valid": 0.1} | keys)
    return open_data(config, 0, vocab_size, arch, dataset=dataset)


@pytest.mark.parametrize("form", [np.ndarray.tolist, np.uint8, torch.tensor])
def test_each_item_is_read_once_an_epoch_and_the_last_ones_validate(form):
    data = with_dataset(form(ITEMS))
    first, second = (data.train.batch(range(start, start + 36)) for start in (0, 36))
    assert sorted(first.inputs.tolist()) == sorted(second.inputs.tolist()) == ITEMS[:36, :4].tolist()
    assert first.inputs.tolist() != second.inputs.tolist()
    assert (first.targets == first.inputs + 1).all()
    assert data.valid.batch(range(len(data.valid))).targets.tolist() == ITEMS[36:, 1:].tolist()
    assert data.identity == with_dataset(ITEMS).identity != with_dataset(ITEMS[::-1]).identity


def test_an_encoder_masks_the_items():
    batch = with_dataset(ITEMS, "encoder").train.batch(range(36))
    assert (batch.targets != IGNORE).any(axis=1).all()
    assert (batch.inputs == 258).any()


def test_the_ids_are_bytes_unless_the_vocabulary_size_says_otherwise():
    assert with_dataset(ITEMS).tokenizer.name == "bytes"
    sized = with_dataset(ITEMS, vocab_size=200)
    assert (sized.vocab_size, sized.tokenizer.name) == (200, "unknown")


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ([1, 2, 3, 4], r"item 1 .* list of int64 with shape \[4\]; .* data\.seq_len \+ 1 = 5"),
        (torch.ones(5), "item 1 .* Tensor of float64"),
        ({"input_ids": [1] * 5}, "item 1 .* is a dict;"),
        ("hello", "item 1 .* is a str;"),
        (None, "item 1 .* is a NoneType;"),
        ([[1], [1, 2]], "item 1 .* is a list;"),
        ([1, 2, 3, 4, 259], "item 1 .* id 259, beyond the vocabulary"),
        ([1, 2, 3, 4, -100], "item 1 .* id -100, which is negative"),
    ],
)
def test_a_bad_item_is_named(item, message):
    with pytest.raises(UserError, match=message):
        with_dataset([[1] * 5, item])


@pytest.mark.parametrize(
    ("dataset", "arch", "message"),
    [
        ([], "decoder", "is empty"),
        (iter(ITEMS), "decoder", r"needs len\(\)"),
        (ITEMS[:1], "decoder", "too short"),
        (ITEMS, "encoder-decoder", "sentence pairs"),
    ],
)
def test_an_unfit_dataset_is_refused(dataset, arch, message):
    with pytest.raises(UserError, match=message):
        with_dataset(dataset, arch)


def test_a_run_on_a_dataset_object_does_not_go_on_without_one():
    config = DataConfig(train="builtin:python-docs", seq_len=4)
    saved = with_dataset(ITEMS).identity
    assert not with_dataset(ITEMS).continued(saved, 7).changed
    with pytest.raises(UserError, match="trained on a dataset object"):
        open_data(config, 0, None).continued(saved, 7)
