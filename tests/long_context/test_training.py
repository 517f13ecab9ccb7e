"""Training on context ranks gives one process's losses and gradients."""

import re
import shutil
from itertools import accumulate

import pytest

from megadeep import load_config
from megadeep.errors import UserError
from tests.commands import call
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import PAIRS
from tests.engine.test_random_configs import LAYERS, OWN_RULES, assert_same_steps
from tests.gpu.support import BF16, GPU, Counted, standin_only
from tests.long_context.support import (
    GROUPED,
    ROPE,
    SHORT,
    WINDOWS,
    assert_first_step_is_the_equations,
    short_documents,
    split,
)
from tests.runs import assert_same_bits, events, small_config, train

ENCODER, MUON = {"model.arch": "encoder"}, {"optimizer.name": "muon"}
STREAMS, QK_NORM = {"model.streams": 2}, {"model.qk_norm": "all-heads"}
EXPERTS = {"model.experts": {"count": 4, "active": 2, "balance": "sequence", "z_loss": 0.01}}
BIASED_EXPERTS = {"model.experts": {"count": 4, "active": 1, "shared": 1}}
DOCUMENTS = {"documents": True}

# Each size meets each other axis. Between them, the models have each feature on each transport.
CASES = {
    "2": (split(2), ROPE | GROUPED | DOCUMENTS),
    "3": (split(3, recompute="full"), ROPE | DOCUMENTS | WINDOWS),
    "4": (split(4), ENCODER | GROUPED | MUON),
    "2 tensor": (split(2, tensor=2), ENCODER | ROPE | DOCUMENTS | QK_NORM),
    "3 tensor": (split(3, tensor=2), ENCODER | DOCUMENTS | EXPERTS),
    "4 tensor": (split(4, tensor=2), ROPE | GROUPED | STREAMS),
    "2 sequence": (split(2, tensor=2, sequence=True), GROUPED | EXPERTS | WINDOWS | MUON),
    "3 sequence": (split(3, tensor=2, sequence=True), ROPE | STREAMS | {"model.window": 7}),
    "4 sequence": (split(4, tensor=2, sequence=True), ENCODER | ROPE | {"model.ffn_class": LAYERS + "Plain"}),
    "2 pipeline": (split(2, pipeline=2, schedule="dualpipev"), ROPE | STREAMS | {"model.window": 7}),
    "3 pipeline": (split(3, pipeline=2, schedule="zero-bubble"), GROUPED | DOCUMENTS | QK_NORM),
    "4 pipeline": (split(4, pipeline=2, schedule="interleaved", recompute=2), ROPE | WINDOWS | DOCUMENTS),
    "2 pipeline, 1f1b": (split(2, pipeline=2), {"model.residual": OWN_RULES + "Streams"}),
    "2 data": (split(2, data=2, recompute="full"), MUON | {"train.freeze": ["embed.*", "*.1.attn.[kv]*"]}),
    "3 data": (split(3, data=2), ROPE | MUON | {"run.kernels": "torch"} | WINDOWS),
    "4 data": (split(4, data=2, overlap=False), ROPE | {"model.tie_embeddings": False}),
    "2 expert": (split(2, data=2, expert=2), BIASED_EXPERTS | ROPE | MUON),
    "3 expert": (split(3, data=2, expert=2, recompute="full"), EXPERTS | DOCUMENTS),
    "4 expert": (split(4, data=2, expert=2), ENCODER | BIASED_EXPERTS),
}


def settings_of(folder, model):
    return (
        SHORT
        | (short_documents(folder) if "documents" in model else {})
        | {key: value for key, value in model.items() if key != "documents"}
    )


@pytest.mark.parametrize("name", [pytest.param(n, marks=pytest.mark.slow) if n != "3" else n for n in CASES])
def test_context_ranks_train_as_one_process_on_cpus_and_after_a_resume_on_gpus(tmp_path, name):
    layout, settings, half = CASES[name][0], settings_of(tmp_path, CASES[name][1]), {"train.stop_after": 2}
    first = train(tmp_path / "split", settings, layout, half)
    assert_same_steps(first, train(tmp_path / "one", settings, half), slice(2))
    shutil.copytree(first.folder, tmp_path / "copy")
    resumed = train(first.folder, settings, layout, GPU if name != "3" else split(2))
    assert_same_bits(resumed.first, first.last)
    assert_same_steps(resumed, train(tmp_path / "copy", settings), slice(2, 4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        WINDOWS | ROPE,
        {"model.window": 5, "model.full_attention_first": 1} | split(2) | GROUPED,
        {"model.window": 3, "run.kernels": "torch"},
        {"model.window": 9, "model.layers": 1, "data.seq_len": 300, "train.global_batch": 3}
        | {"run.kernels": "torch"},
    ],
    ids=["every second", "but the first", "by a mask", "in tiles"],
)
def test_windows_are_the_equations(tmp_path, change):
    assert_first_step_is_the_equations(tmp_path / "run", change, short_documents(tmp_path))


@pytest.mark.slow
@standin_only
@pytest.mark.parametrize("layout", [split(2, pipeline=2), split(3), split(3, tensor=2, sequence=True)])
def test_bf16_runs_on_the_fused_kernels_and_has_connected_before_its_first_step(tmp_path, layout):
    settings = SHORT | BF16 | ROPE | GROUPED | WINDOWS | EXPERTS | short_documents(tmp_path)
    run = train(tmp_path / "split", settings, layout, GPU, callbacks=[Counted("attention", "connect")])
    assert_same_run(run, train(tmp_path / "one", settings), "bf16")
    assert run.column("attention") == [["varlen"]] * 4
    assert run.column("connect") == [[]] * 4


@pytest.mark.slow
@pytest.mark.parametrize("length", [1, 2, 3])
def test_a_sequence_may_have_fewer_tokens_than_there_are_ranks(tmp_path, length):
    settings = SHORT | {"data.seq_len": length, "train.micro_batch": 1, "train.global_batch": 2} | EXPERTS
    assert_same_run(
        train(tmp_path / "split", settings, split(3 + length % 2)), train(tmp_path / "one", settings)
    )


@pytest.mark.slow
def test_phases_change_the_context_ranks_and_the_window_with_the_length(tmp_path):
    def phases(*layouts):
        longer = {"data.seq_len": 41, "model.window": 5}, {"data.seq_len": 64, "model.window": None}
        return {
            "phases": [{"after_step": n, "set": longer[n - 1] | each} for n, each in enumerate(layouts, 1)]
        }

    settings = SHORT | ROPE | {"train.global_batch": 4, "train.micro_batch": 1}
    run = train(tmp_path / "split", settings, split(1, data=4), phases(split(2, data=2), split(4)))
    single = train(tmp_path / "one", settings, phases({}, {}))
    for key in ("loss", "grad_norm", "tokens"):
        assert run.column(key) == pytest.approx(single.column(key), rel=1e-4)
    assert run.column("tokens") == [4 * length for length in accumulate([19, 41, 64, 64])]


def _own_share(trainer):
    held = sum(owned.state["weight"].numel() for owned in trainer.engine.optimizer_shards)
    whole = sum(each.weights.numel() for each in trainer.engine.optimizer.memory)
    assert 4 * held == whole


@pytest.mark.slow
def test_context_ranks_share_the_optimizers_state_and_count_the_work_once(tmp_path):
    run = train(tmp_path / "split", SHORT, split(2, data=2), before=_own_share)
    (start,), (single,) = events(run.folder, "start"), events(train(tmp_path / "one", SHORT).folder, "start")
    assert start["layout"] == {"tensor": 1, "pipeline": 1, "data": 2, "context": 2}
    assert start["flops_per_token"] == single["flops_per_token"]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (PAIRS, "parallel.context=2 is not for model.arch=encoder-decoder"),
        ({"model.attention_class": LAYERS + "GatedAttention"}, "GatedAttention would see only a part"),
        ({"train.compile": True}, "train.compile cannot trace the transfers of parallel.context=2"),
        (ENCODER | {"model.window": 4}, "model.window .* not for model.arch=encoder"),
        ({"model.full_attention_every": 2}, "model.full_attention_every would have no effect"),
        ({"model.window": 4, "model.full_attention_first": 7}, "model.window would have no effect"),
        ({"model.window": 4, "model.full_attention_every": 8}, "every would have no effect: it needs enough"),
        (
            {"model.window": 4, "model.full_attention_every": 4, "model.full_attention_first": 4},
            "every would have no effect: it needs enough",
        ),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, change, problem):
    with pytest.raises(UserError, match=problem):
        small_config(tmp_path, split(2), change)


def test_a_trial_may_have_too_few_layers_for_the_full_attention_that_its_file_sets(tmp_path):
    path = tmp_path / "windows.yaml"
    path.write_text(
        "extends: tiny\nmodel: {window: 8, full_attention_every: 4}\n"
        "phases: [{after_step: 1, set: {model.full_attention_every: 5}}]"
    )
    assert load_config(path, ["model.layers=2"]).model.window_of("decoder", 1) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("Shifting", "mixes tokens or reads their places, but parallel.context=2"),
        ("Experts", "adds a loss for each sequence, but under parallel.context=2"),
        ("Mixer", "must take any number of tokens, as parallel.context=2"),
    ],
)
def test_a_feed_forward_that_needs_whole_sequences_is_refused_before_any_work(tmp_path, name, problem):
    settings = SHORT | {"model.ffn_class": LAYERS + name, "data.seq_len": 64}
    later = {"phases": [{"after_step": 2, "set": split(2)}]}
    with pytest.raises(UserError, match=f"{name}.*{re.escape(problem)}"):
        train(tmp_path / "run", settings, split(1, data=2), later)
    assert not (tmp_path / "run").exists()


def test_eval_cannot_measure_the_layers_on_context_ranks(tmp_path, capsys):
    run = train(tmp_path, SHORT, {"train.steps": 1})
    status, _, err = call(capsys, "eval", run.folder, "--layers", "parallel.context=2")
    assert status and "--layers needs whole sequences" in err
