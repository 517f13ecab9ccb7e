"""`train.compile`."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.engine.comparison import assert_same_run
from tests.ranks import on_ranks
from tests.runs import FEW_PASSES, assert_same_bits, build_phase, layout, small_config, train

pytestmark = pytest.mark.slow

COMPILED = {"train.compile": True, "train.steps": 6, "monitor.layers_every": 3} | FEW_PASSES


def test_a_compiled_split_run_matches_one_eager_process_and_resumes_exactly(tmp_path):
    whole = train(tmp_path / "whole", COMPILED, layout(2, 2))
    eager = train(tmp_path / "eager", COMPILED, {"train.compile": False})
    assert_same_run(whole, eager)
    assert "GEMMs: the compiler's" in whole.output and "compiler's" not in eager.output
    train(tmp_path / "parts", COMPILED, layout(2, 2), {"train.stop_after": 4})
    assert_same_bits(train(tmp_path / "parts", COMPILED, layout(2, 2)).last, whole.last)


def test_a_users_layer_compiles_with_the_rest_under_sequence_parallelism(tmp_path):
    own = {"model.ffn_class": "tests.model.own_classes:Plain", "model.layers": 2, "train.steps": 3}
    compiled = train(tmp_path / "compiled", COMPILED, own, layout(tensor=2), {"parallel.sequence": True})
    assert_same_run(compiled, train(tmp_path / "eager", COMPILED, own, {"train.compile": False}))


def test_qk_norm_compiles_with_its_gradients_summed_over_tensor_ranks(tmp_path):
    block = {"model.qk_norm": True, "model.bias": False, "model.layers": 1, "train.steps": 3}
    compiled = train(tmp_path / "compiled", COMPILED, block, layout(tensor=2))
    assert_same_run(compiled, train(tmp_path / "eager", COMPILED, block, {"train.compile": False}))


def graphs_by_depth(world, folder):
    counts, losses = [], []
    for layers, compiled in ((3, True), (30, True), (30, False)):
        settings = {"model.layers": layers, "train.precision": "bf16", "train.compile": compiled}
        job = build_phase(world, small_config(folder, COMPILED, settings))
        results = [job.engine.step(job.batches.for_step(step, 0), 1e-3) for step in (1, 2)]
        counts.append(counters["stats"]["unique_graphs"])
        losses.append([(result.loss, result.grad_norm) for result in results])
    return counts, losses


def test_the_number_of_graphs_does_not_grow_with_depth(tmp_path):
    ((counts, losses),) = on_ranks(1, graphs_by_depth, tmp_path)
    assert counts == [2, 4, 4]  # A model has one for its first layer, and one for all the others.
    torch.testing.assert_close(losses[1], losses[2], rtol=2e-2, atol=0)
