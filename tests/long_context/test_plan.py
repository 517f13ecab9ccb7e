"""`plan` on long sequences: context ranks, windows, documents and chunked logits, against the dry run."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megadeep import load_config
from megadeep.config.programme import programme
from megadeep.data.build import open_data
from megadeep.model.flops import TrainingFlops
from megadeep.model.spec import VocabularySpec
from megadeep.model.stage import Inputs
from megadeep.plan.gpus import H100
from megadeep.plan.search import Cluster, Search, fits
from megadeep.plan.speed import least_seconds, step_speed
from megadeep.plan.summary import setting_of, spec_of
from tests.commands import call
from tests.data.support import jsonl
from tests.gpu.support import standin_only
from tests.plan.own import BRANCHES
from tests.plan.test_dry_run import assert_plan_agrees, dry_run  # noqa: F401
from tests.plan.test_plan import plan

LONG = "data.seq_len=131072 parallel.pipeline=1 parallel.schedule=1f1b"
APART = "model.attend_across_documents=false"
SEVENTY_B = (
    "model.layers=176 model.hidden=6144 model.heads=48 model.ffn_hidden=16384 model.vocab_size=128256 "
    "data.seq_len=131072"
)


def documents(folder, lengths):
    """The settings for a text whose documents have so many tokens, with the end token."""
    (folder / "text.jsonl").write_text(jsonl("a" * (length - 1) for length in lengths))
    return [f"data.train={folder}/text.jsonl", "data.valid=0", APART]


@standin_only
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices", "overrides", "length", "waits"),
    [
        pytest.param("deep-7b", 64, "parallel.context=32", None, 0, id="keys"),
        pytest.param("deep-7b", 32, "parallel.context=32", 8192, 2, id="keys, documents"),
        pytest.param("deep-7b", 32, "parallel.context=32 model.arch=encoder", None, 2, id="keys, encoder"),
        pytest.param(
            "deep-7b-muon",
            32,
            "parallel.context=8 parallel.tensor=4 parallel.sequence=true parallel.recompute=2",
            None,
            0,
            id="keys, tensor ranks, recomputation",
        ),
        pytest.param("deep-7b", 8, "parallel.context=8", 4096, 2, id="heads, documents"),
        pytest.param(
            "deep-7b", 16, "parallel.context=16 model.kv_heads=4 model.heads=32", None, 0, id="heads"
        ),
        pytest.param(
            "deep-30b-a3b",
            32,
            "parallel.context=4 data.seq_len=16384 train.global_batch=16 model.experts.dense_layers=0",
            None,
            2 * 8,
            id="heads, experts",
        ),
        pytest.param(
            "deep-7b",
            64,
            "parallel.context=32 parallel.pipeline=2 model.layers=16 model.window=6144 "
            "model.full_attention_every=4",
            None,
            0,
            id="window and keys, stages",
        ),
        pytest.param(
            "deep-7b",
            2,
            "model.window=4096 model.vocab_size=128256 parallel.tensor=2 parallel.sequence=true",
            None,
            0,
            id="a window and chunked logits on one context rank",
        ),
    ],
)
def test_plan_agrees_with_the_dry_run(dry_run, tmp_path, name, devices, overrides, length, waits):  # noqa: F811
    words = f"{LONG} model.layers=8 model.vocab_size=50304 train.global_batch=2 {overrides}".split()
    config = load_config(name, words + (documents(tmp_path, [length] * 64) if length else []))
    found = dry_run(config, devices)
    assert (found["document_length"], found["host_syncs_per_step"]) == (length, 2 + waits)
    assert found["bytes_per_logit"] == pytest.approx(6, abs=0.1)
    assert_plan_agrees(config, devices, found, time=0.02, memory=0.1)


@pytest.mark.slow
def test_each_shipped_phase_is_on_the_best_layout_and_the_last_reaches_40_percent():
    phases = [phase.config for phase in programme(load_config("deep-7b-128k"))]
    assert [config.data.seq_len for config in phases] == [4096, 32768, 131072]
    for config in phases:
        own = setting_of(config, spec_of(config, VocabularySpec(50_304)), config.layout(64), True)
        (best,) = Search(own, Cluster(64, 80 * 10**9, 8)).fastest(1)
        assert (best.setting.layout, best.speed) == (own.layout, step_speed(replace(own, realistic=True)))
    flops = 6 * 32 * 131072 * (144 * (47_185_920 + 131072 * 2048) + 2048 * 50_304)
    assert flops / (step_speed(own).seconds * 64 * H100.best.peak) >= 0.4


@standin_only
@pytest.mark.slow
def test_the_last_shipped_phase_reaches_40_percent_in_the_dry_run(dry_run):  # noqa: F811
    """With a sixth of its layers, to be quick, and so of its vocabulary, to keep the head's share."""
    config = programme(load_config("deep-7b-128k", ["model.layers=24", "model.vocab_size=8384"]))[-1].config
    found = dry_run(config, 64)
    assert found["estimated_mfu"] >= 0.4, found["largest_items"]
    assert_plan_agrees(config, 64, found, time=0.02, memory=0.05)


@standin_only
@pytest.mark.slow
def test_a_70b_model_at_128k_fits_256_gpus(dry_run, capsys):  # noqa: F811
    found = plan(capsys, "deep-7b", *SEVENTY_B.split(), "train.global_batch=32", "--devices=256")
    assert found["parameters"] > 70e9 and found["fits"]
    # Twice as many micro-batches as stages reach the same peak.
    batch = f"train.global_batch={2 * found['layout']['pipeline'] * found['layout']['data']}"
    config = load_config("deep-7b", [*SEVENTY_B.split(), *found["layouts"][0]["overrides"], batch])
    traced = dry_run(config, 256)
    assert fits(traced["estimated_peak_memory"], 80 * 10**9)
    assert traced["estimated_peak_memory"] == pytest.approx(found["estimated_peak_memory"], rel=0.02)
    assert_plan_agrees(config, 256, traced, time=0.02, memory=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["decoder", "encoder"])
def test_the_mfu_counts_the_flops_that_training_would_log(capsys, tmp_path, arch):
    """A few long documents hold most of the tokens, and some do not fit a sequence."""
    lengths = np.random.default_rng(0).lognormal(5, 1.5, 8000).astype(int) + 2
    words = [
        "model.layers=2",
        "model.hidden=256",
        "model.heads=2",
        "model.kv_heads=2",
        "model.ffn_hidden=256",
    ]
    words += [f"model.arch={arch}", "parallel.pipeline=1", "parallel.chunks=1", "train.global_batch=1024"]
    words += ["run.device=cuda", *documents(tmp_path, lengths)]
    found, config = plan(capsys, "deep-7b", *words), load_config("deep-7b", words)
    data = open_data(config.data, config.run.seed, None, arch)
    inputs, targets, _ = data.train.batch(range(1024))
    spec = spec_of(config, VocabularySpec(data.vocab_size, 256, data.vocabulary.pad_id))
    logged = TrainingFlops(spec).of([(Inputs(torch.from_numpy(inputs)), torch.from_numpy(targets))])
    assert found["estimated_mfu"] * found["estimated_step_seconds"] * H100.best.peak == pytest.approx(
        logged, 1e-3
    )
    assert 2 * lengths.mean() < found["document_length"] < 2048
    assert f"typically {found['document_length']:,} tokens" in call(capsys, "plan", "deep-7b", *words)[1]


def test_without_the_data_documents_are_taken_to_fill_their_sequences(capsys, tmp_path):
    words = "deep-7b", "run.device=cuda", "parallel.data=16", "model.vocab_size=50304"
    crossing, assumed, short = (
        plan(capsys, *words, *more) for more in ([], [APART], documents(tmp_path, [256] * 64))
    )
    assert [each["document_length"] for each in (crossing, assumed, short)] == [None, 4096, 256]
    assert (
        "an assumption" in assumed["document_length_from"]
        and "data/corpus" in assumed["document_length_from"]
    )
    seconds = [each["estimated_step_seconds"] for each in (crossing, assumed, short)]
    assert seconds[0] < seconds[1] > 1.15 * seconds[2]  # Packed documents rule out cuDNN.
    assert crossing["estimated_step_seconds_range"][1] == assumed["estimated_step_seconds_range"][1]


def test_documents_without_an_end_token_are_refused(capsys, tmp_path):
    np.ones(5000, np.uint16).tofile(tmp_path / "ids.bin")
    words = f"data.train={tmp_path}/ids.bin", "data.token_dtype=uint16", "model.vocab_size=9", APART
    status, out, err = call(capsys, "plan", "deep-7b", *words)
    assert (status, out, "has an end token" in err) == (2, "", True), err


def test_memory_of_the_logits_does_not_grow_with_the_length(capsys):
    def grown_by_the_vocabulary(length):
        words = "deep-7b", *LONG.split(), f"data.seq_len={length}", "model.layers=1", "--device-memory=900GB"
        small, large = (plan(capsys, *words, f"model.vocab_size={size}") for size in (512, 128256))
        return (
            large["stages"][0]["estimated_memory"]["buffers"]
            - small["stages"][0]["estimated_memory"]["buffers"]
        )

    assert 0 < grown_by_the_vocabulary(131072) <= grown_by_the_vocabulary(4096) < 3e9


@pytest.mark.parametrize(
    ("name", "overrides", "degrees"),
    [
        ("deep-1b", [], {1, 2, 4}),
        ("deep-1b", ["data.seq_len=1024"], {1}),
        ("deep-1b", ["train.compile=true"], {1}),
        pytest.param("deep-1b", [BRANCHES[1]], {1}, marks=pytest.mark.slow),
        ("deepnet-200", [], {1}),
    ],
)
def test_the_search_offers_context_ranks_only_where_train_takes_them(name, overrides, degrees):
    config = load_config(name, ["data.seq_len=8192", *overrides])
    base = setting_of(config, spec_of(config, VocabularySpec(512)), config.layout(), True)
    assert {each.layout.context for each in Search(base, Cluster(4, 80 * 10**9, 8))._candidates()} == degrees


@pytest.mark.slow
def test_the_bounds_hold_with_context_ranks_and_documents():
    config = load_config("deep-7b", [*LONG.split(), "model.layers=8", "train.global_batch=4", APART])
    base = setting_of(config, spec_of(config, VocabularySpec(512)), config.layout(), True, 2048)
    for setting in list(Search(base, Cluster(64, 80 * 10**9, 8))._candidates())[::5]:
        assert least_seconds(setting) <= step_speed(setting).seconds


def test_the_derived_micro_batch_grows_with_the_context_ranks():
    words = ["train.micro_batch=null", "data.seq_len=2048", "parallel.pipeline=1"]
    configs = (load_config("deep-7b", [*words, f"parallel.context={ranks}"]) for ranks in (1, 8))
    assert [config.train.micro_batch for config in configs] == [1, 8]
