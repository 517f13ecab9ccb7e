"""`model.streams` in whole runs: on every layout, across a resume, and with the other features."""

import pytest

from tests.engine.comparison import assert_same_run
from tests.engine.test_costs import saved_and_planned
from tests.engine.test_families import ENCODER, PAIRS
from tests.gpu.support import BF16, GPU
from tests.gpu.test_cuda_graphs import EXACT, GRAPHS, assert_same_results, verdicts
from tests.ranks import on_ranks
from tests.runs import ALL_MEMORY_OPTIONS, assert_same_bits, layout, train

SHORT = {"model.layers": 4, "model.streams": 3, "train.steps": 4, "train.micro_batch": 3}
PRE_LN = {"model.residual": "pre-ln"}
MODERN = {"model.norm": "rmsnorm", "model.bias": False, "model.tie_embeddings": False, "model.dropout": 0}
MUON = {"optimizer.name": "muon"}
slow = pytest.mark.slow


def schedule(name, **sizes):
    return layout(**{"pipeline": 2} | sizes) | {"parallel.schedule": name}


@pytest.mark.parametrize(
    ("settings", "split"),
    [
        pytest.param({}, schedule("1f1b"), id="1f1b"),
        pytest.param(PRE_LN | MUON, schedule("interleaved", data=2), id="interleaved", marks=slow),
        pytest.param(
            MODERN | MUON | GPU, schedule("zero-bubble", tensor=2), id="zero-bubble on GPUs", marks=slow
        ),
        pytest.param({}, layout(2, 2) | ALL_MEMORY_OPTIONS, id="dualpipev, recomputed", marks=slow),
        pytest.param(PAIRS, layout(pipeline=4), id="pairs", marks=slow),
        pytest.param(PAIRS | PRE_LN | GPU, layout(2, 2) | ALL_MEMORY_OPTIONS, id="pairs on GPUs", marks=slow),
        pytest.param(ENCODER | GPU, layout(1, 2, 2), id="encoder on GPUs", marks=slow),
    ],
)
def test_a_split_run_gives_one_processs_losses_across_a_resume(tmp_path, settings, split):
    begun = train(tmp_path / "split", SHORT, settings, split, {"train.stop_after": 2})
    assert_same_bits(train(begun.folder, SHORT, settings, split).first, begun.last)
    assert_same_run(begun, train(tmp_path / "one", SHORT, settings, {"run.device": "cpu"}))


@slow
@pytest.mark.parametrize(
    ("settings", "precision"),
    [
        (PAIRS, "fp32"),
        (PAIRS | PRE_LN | {"train.freeze": ["*.1.*_read*", "*.2.*_norm*", "embed.*"]}, "fp32"),
        (MODERN | BF16 | {"model.ffn_class": "tests.model.own_classes:Experts"}, "bf16"),
    ],
    ids=["pairs", "frozen", "bf16"],
)
def test_the_kernels_train_as_the_formulas_do(tmp_path, settings, precision):
    plain = train(tmp_path / "plain", SHORT, settings, {"run.kernels": "torch"})
    assert_same_run(train(tmp_path / "native", SHORT, settings, {"run.kernels": "native"}), plain, precision)


@slow
def test_it_compiles(tmp_path):
    settings = SHORT | {"model.layers": 2, "monitor.layers_every": 3}
    compiled = train(tmp_path / "compiled", settings, {"train.compile": True})
    assert_same_run(compiled, train(tmp_path / "eager", settings))


@slow
@pytest.mark.parametrize("family", [{}, PAIRS], ids=["decoder", "pairs"])
def test_cuda_graphs_replay_it(tmp_path, family):
    settings = EXACT | BF16 | family | {"model.streams": 2} | layout(pipeline=2)
    replayed = train(tmp_path / "graphs", settings, GRAPHS)
    assert [used for used, _ in verdicts(replayed)] == [True]
    assert_same_results(replayed, train(tmp_path / "eager", settings))


@slow
def test_plan_counts_the_saved_bytes_and_four_streams_add_about_a_third(tmp_path):
    four, plain = {"model.streams": 4}, {"run.kernels": "torch"}
    cases = [{}, four, four | PRE_LN, four | MODERN | {"train.precision": "fp32"}]
    cases += [four | plain, four | plain | MODERN, four | plain | PRE_LN]
    ((saved, planned),) = on_ranks(1, saved_and_planned, tmp_path, cases)
    assert saved == pytest.approx(planned, rel=0.02)
    assert saved[1] < 1.37 * saved[0]


@slow
def test_plan_covers_what_a_compiled_layer_saves(tmp_path):
    settings = {"model.streams": 4, "train.compile": True, "monitor.layers_every": 0}
    (((saved,), (planned,)),) = on_ranks(1, saved_and_planned, tmp_path, [settings])
    assert saved <= planned <= 1.15 * saved
