"""The layout never changes the maths, on the routes that a GPU takes."""

import functools

import pytest

from tests.engine.comparison import assert_same_run
from tests.engine.test_families import CASES, DOCUMENTS
from tests.gpu.support import BF16, BRIEF, GPU
from tests.runs import assert_same_bits, layout, train

SEQUENCE_PARALLEL, DUALPIPEV = {"parallel.sequence": True}, {"parallel.schedule": "dualpipev"}
CHECKPOINTED = {"parallel.recompute": "full"}
FOUR_LAYERS = BRIEF | {"model.layers": 4}
FAMILIES = {"decoder": "decoder modern", "encoder": "encoder keel", "pairs": "pairs skip"}
OPTIONS = {
    "tensor 4": layout(tensor=4) | {"train.micro_batch": 6},
    "pipeline 3, every second layer checkpointed": layout(pipeline=3) | {"parallel.recompute": 2},
    "data 3, saved in the background": layout(data=3)
    | {"train.micro_batch": 2, "checkpoint.every": 1, "checkpoint.mode": "background"},
    "plain PyTorch": layout(tensor=2) | SEQUENCE_PARALLEL | {"run.kernels": "torch"},
    "compiled": {"train.compile": True},
}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """One process in fp32."""
    return train(tmp_path_factory.mktemp("cpu"), FOUR_LAYERS)


@pytest.fixture(scope="module")
def family(tmp_path_factory, documents):
    """A family's settings, and their run by one CPU process in fp32."""

    @functools.cache
    def settings_and_run(name):
        settings = CASES[FAMILIES[name]] | {"train.steps": 4, "train.precision": "fp32"}
        settings |= {"data.train": documents} if DOCUMENTS.items() <= settings.items() else {}
        return settings, train(tmp_path_factory.mktemp("cpu"), settings)

    return settings_and_run


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_two_by_two_by_two_matches_one_cpu_process(tmp_path, on_cpu, precision):
    split = train(tmp_path, FOUR_LAYERS, GPU, layout(2, 2, 2), {"train.precision": precision})
    assert f"on cuda in {precision}" in split.output
    assert "kernels: native" in split.output
    assert_same_run(split, on_cpu, precision)


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_matches_one_cpu_process(tmp_path, on_cpu, name):
    assert_same_run(train(tmp_path, FOUR_LAYERS, GPU, BF16, OPTIONS[name]), on_cpu, "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_one_gpu_matches_the_cpu(tmp_path, family, name):
    settings, expected = family(name)
    assert_same_run(train(tmp_path, settings, GPU, BF16), expected, "bf16")


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_run_with_every_memory_option_goes_on_under_another_layout(tmp_path, family, name):
    settings, expected = family(name)
    frugal = layout(2, 2) | SEQUENCE_PARALLEL | CHECKPOINTED | DUALPIPEV
    begun = train(tmp_path, settings, GPU, BF16, frugal, {"train.stop_after": 2})
    resumed = train(tmp_path, settings, GPU, BF16, layout(pipeline=2, data=2))
    assert_same_bits(resumed.first, begun.last)
    assert_same_run(begun, expected, "bf16")  # Its folder holds all four steps.
