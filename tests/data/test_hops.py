"""The samples of `builtin:hops`, against the task's definition."""

import random
import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from megadeep import load_config
from megadeep.data import IGNORE
from megadeep.errors import UserError
from megadeep.train.inputs import checked_data

NONE = 8


def opened(*overrides):
    return checked_data(load_config("tiny-hops", overrides))


def naive_labels(tokens):
    def label(position):
        for _ in range(tokens[0] - NONE):
            earlier = [place for place in range(1, position) if tokens[place] == tokens[position]]
            if not earlier:
                return NONE
            position = earlier[-1] + 1
        return tokens[position]

    return [label(position) for position in range(len(tokens))]


def rows(samples, count):
    return [tuple(row) for row in samples.batch(range(count)).inputs.tolist()]


@pytest.mark.parametrize("seed", range(8))
def test_the_labels_are_those_of_hopping_one_position_at_a_time(seed):
    pick = random.Random(seed)
    length = [1, 2, 3, 64][seed] if seed < 4 else pick.randint(4, 150)
    data = opened(f"run.seed={seed}", f"data.seq_len={length}")
    for samples, count in ((data.train, 10**13), (data.valid, len(data.valid))):
        batch = samples.batch([pick.randrange(count) for _ in range(30)])
        assert batch.inputs.shape == (30, length)
        for tokens, labels in zip(batch.inputs.tolist(), batch.targets.tolist(), strict=True):
            assert 1 <= tokens[0] - NONE <= 8 and set(tokens[1:]) <= set(range(8))
            assert all(first != second for first, second in pairwise(tokens))
            assert labels == naive_labels(tokens)


def test_the_manuals_example_is_right():
    page = (Path(__file__).parents[2] / "docs/hops.md").read_text()
    tokens, labels = (
        ["abcdefgh-12345678".index(char) for char in re.search(rf"^{name}  (\S+)$", page, re.MULTILINE)[1]]
        for name in ("tokens", "labels")
    )
    assert labels == naive_labels(tokens)


def test_hops_and_symbols_are_drawn_evenly():
    data = opened()
    tokens = np.array(rows(data.train, 2000))
    neighbours = 8 * tokens[:, 1:-1] + tokens[:, 2:]
    for values, kinds in ((tokens[:, 0], 8), (tokens[:, 1], 8), (neighbours, 56)):
        counts, mean = np.unique(values, return_counts=True)[1], values.size / kinds
        assert len(counts) == kinds and abs(counts - mean).max() < 4 * mean**0.5
    assert Counter(row[0] - NONE for row in rows(data.valid, 1024)) == dict.fromkeys(range(1, 9), 128)


def test_the_seed_chooses_the_training_samples_but_not_the_validation_samples():
    first, second = opened(), opened("run.seed=1", "data.valid=0.5")
    assert rows(first.valid, 1024) == rows(second.valid, 1024)
    assert rows(first.train, 20) == rows(opened("data.valid=0").train, 20)
    assert len({*rows(first.train, 500), *rows(second.train, 500), *rows(first.valid, 1024)}) == 2024
    assert first.train.spans[0].stop == first.valid.spans[0].start
    assert (first.valid.batch([1024]).targets == IGNORE).all()


def test_stored_runs_would_go_on_with_the_same_samples():
    assert rows(opened("data.seq_len=8").train, 2) == [(9, 3, 2, 7, 1, 7, 2, 3), (11, 2, 5, 1, 3, 2, 6, 1)]


@pytest.mark.parametrize("change", ["run.seed=1", "data.seq_len=32", "data.valid=0", "data.valid=0.5"])
def test_a_resume_with_other_settings_repeats_nothing(change):
    first = opened()
    later = opened(change).continued(first.identity, 100)
    back = opened().continued(later.identity, 200)
    parts = (first, range(100)), (later, range(100, 200)), (back, range(200, 300))
    read = {tuple(row[:32]) for data, numbers in parts for row in data.train.batch(numbers).inputs.tolist()}
    assert len(read) == 300


@pytest.mark.parametrize(
    ("overrides", "problem"),
    [
        (["data.train=[builtin:hops, builtin:python-docs]"], "cannot blend"),
        (["data.valid=builtin:python-docs"], "data.valid cannot name other data"),
        (
            ["data.train=builtin:python-docs", "data.valid=builtin:hops"],
            "data.valid cannot name builtin:hops",
        ),
        (["data.tokenizer=gpt2"], "takes no data.tokenizer"),
        (["data.chat_template=chat.jinja"], "takes no data.chat_template"),
        (["model.arch=encoder"], "not for an encoder"),
        (["model.arch=encoder-decoder", "model.encoder_layers=2"], "not for an encoder-decoder"),
        (["model.vocab_size=16"], "below the 17 ids"),
    ],
)
def test_what_makes_no_sense_is_refused(overrides, problem):
    with pytest.raises(UserError, match=problem):
        opened(*overrides)
