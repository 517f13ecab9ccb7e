"""The pipeline schedule never changes the maths, and costs what it should."""

from collections import Counter

import pytest
import torch
import torch.distributed as dist

from tests import standin
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import CASES
from tests.engine.test_own_layers import OWN
from tests.gpu.support import BF16, GPU, standin_only
from tests.ranks import on_ranks
from tests.runs import assert_same_bits, build_phase, layout, small_config, train

BRIEF = {"train.steps": 3, "data.valid_samples": 6}
SEQUENCE = {"parallel.sequence": True}
SIX_LAYERS = {"model.layers": 6}


def interleaved(chunks=2):
    return {"parallel.schedule": "interleaved", "parallel.chunks": chunks}


def zero_bubble(chunks=2):
    return {"parallel.schedule": "zero-bubble", "parallel.chunks": chunks}


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """With dropout and a tied table."""
    return train(tmp_path_factory.mktemp("one"), BRIEF)


def test_three_chunks_on_a_rank_match_one_process(tmp_path, single):
    split = train(tmp_path, BRIEF, layout(pipeline=2), zero_bubble(3))
    assert "schedule: zero-bubble, 3 stages on each rank; it defers weight gradients" in split.output
    assert_same_run(split, single)


def make_transfers_block(trainer):
    def blocking(begin):
        def transfer(*arguments):
            work = begin(*arguments)
            work.wait()
            return work

        return transfer

    dist.isend, dist.irecv = blocking(dist.isend), blocking(dist.irecv)


UNEVEN = {
    "2 micro-batches on 3 ranks": (layout(pipeline=3) | interleaved() | {"train.micro_batch": 6}, None),
    "4 on 3, blocking": (layout(pipeline=3) | zero_bubble() | {"train.micro_batch": 3}, make_transfers_block),
    "one chunk, data ranks, blocking": (layout(pipeline=2, data=2) | zero_bubble(1), make_transfers_block),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", UNEVEN)
def test_any_count_of_micro_batches_keeps_nccls_order(tmp_path, single, name):
    settings, before = UNEVEN[name]
    assert_same_run(train(tmp_path, BRIEF, settings, GPU, before=before), single)


# A model, how its run begins, and how it goes on.
RESUMES = {
    "pairs": (
        CASES["pairs pre-ln"] | {"model.layers": 3},
        layout(2, 2) | zero_bubble(3),
        layout(pipeline=2) | interleaved(),
    ),
    "encoder, recomputed": (
        CASES["encoder skip"] | SIX_LAYERS,
        layout(2, 2) | zero_bubble() | SEQUENCE | {"parallel.recompute": 2},
        layout(pipeline=2) | {"parallel.schedule": "dualpipev"},
    ),
    "own classes": (
        OWN | {"model.attention_class": None},
        layout(pipeline=2) | zero_bubble(),
        layout(pipeline=2),
    ),
    "pairs in bf16 on GPUs": (
        CASES["pairs skip"] | BF16,
        layout(2, 2) | interleaved() | GPU,
        layout(2, 2) | zero_bubble() | GPU | SEQUENCE,
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RESUMES)
def test_a_run_that_resumes_on_another_schedule_matches_one_process(tmp_path, name):
    model, first, second = RESUMES[name]
    begun = train(tmp_path / "split", model, BRIEF, first, {"train.stop_after": 1})
    resumed = train(tmp_path / "split", model, BRIEF, second)
    assert_same_bits(resumed.first, begun.last)
    # Its folder holds all steps.
    assert_same_run(begun, train(tmp_path / "one", model, BRIEF), model.get("train.precision", "fp32"))


@pytest.mark.slow
def test_compiled_layers_match_and_the_log_says_that_they_defer_nothing(tmp_path, single):
    split = train(tmp_path, BRIEF, layout(pipeline=2), zero_bubble(), {"train.compile": True})
    assert "under train.compile it defers no weight gradient" in split.output
    assert_same_run(split, single)


def _layers_with_deferred_gradients(world, config):
    """For each layer: how many of its matrices get their gradients in the weights' passes."""
    job, changed = build_phase(world, config), set()
    passes, run_weights = job.engine.passes, job.engine.passes.weights
    matrices = {
        (number, name): parameter.main_grad
        for (_, number), block in job.engine.stage.blocks().items()
        for name, parameter in block.named_parameters()
        if parameter.dim() == 2
    }

    def watched(chunk, micro_batch):
        before = {key: gradient.clone() for key, gradient in matrices.items()}
        run_weights(chunk, micro_batch)
        changed.update(key for key, gradient in matrices.items() if not torch.equal(gradient, before[key]))

    passes.weights = watched
    job.engine.step(job.batches.for_step(1, 0), 1e-3)
    return Counter(number for number, _ in changed)


def test_the_weights_passes_take_all_matrices_but_those_of_recomputed_layers(tmp_path):
    config = small_config(tmp_path, SIX_LAYERS, layout(pipeline=2), zero_bubble(), {"parallel.recompute": 3})
    first, second = on_ranks(2, _layers_with_deferred_gradients, config)
    assert first + second == {1: 4, 2: 4, 4: 4, 5: 4}


def _counts_of_a_step(world, configs):
    found = []
    for config in configs:
        job = build_phase(world, config)
        job.engine.step(job.batches.for_step(1, 0), 1e-3)
        with standin.counted() as counts:
            job.engine.step(job.batches.for_step(2, 0), 1e-3)
        found.append((counts["nccl"]["send"], counts["sent"]["send"], sum(counts.get("sync", {}).values())))
    return found


@pytest.mark.slow
@standin_only
def test_a_micro_batch_costs_one_send_of_a_share_of_the_stream_and_no_synchronisation(tmp_path):
    settings = GPU | layout(2, 2) | {"model.layers": 2}
    configs = [small_config(tmp_path, settings, {"train.global_batch": 2 * count}) for count in (2, 5)]
    half_stream, inputs = 2 * 16 * 32 * 4 // 2, 2 * (2 + 16) * 8
    for rank, (few, many) in enumerate(on_ranks(4, _counts_of_a_step, configs, device="cuda")):
        more = [(after - before) / 3 for before, after in zip(few, many, strict=True)]
        assert more == [1, half_stream + inputs * (rank < 2), 0]
