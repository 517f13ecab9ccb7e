"""The pipeline schedule never changes the maths."""

import pytest

from tests.engine.comparison import assert_same_run
from tests.runs import layout, train

BRIEF = {"train.steps": 3, "data.valid_samples": 6}


def schedule(name, chunks=2):
    return {"parallel.schedule": name, "parallel.chunks": chunks}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tmp_path_factory.mktemp("one"), BRIEF)


def test_three_chunks_on_a_rank_match_one_process(tmp_path, single):
    assert_same_run(train(tmp_path, BRIEF, layout(pipeline=2), schedule("zero-bubble", 3)), single)
