"""Values that are not finite, spikes, and copies that drift."""

import math
import random
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from megadeep.checkpoint.reader import Checkpoint
from megadeep.errors import RunError
from tests.runs import FEW_PASSES, assert_same_bits, events, layout, lines, train

SPLIT = layout(2, 2) | FEW_PASSES | {"model.layers": 4}


def in_step(job, step):
    return job.engine.pipeline.global_steps == step - 1


def _nan_in_a_replicated_gradient(job):
    if job.world.rank == 3:
        block = job.engine.stage.blocks()["decoder", 2]
        gradient = block.ffn.norm.weight.grad

        def poison(*hook):
            if in_step(job, 3):
                gradient.fill_(math.nan)

        block.register_forward_pre_hook(poison)


def _nan_in_an_activation(job):
    if job.world.rank == 1:
        up = job.engine.stage.blocks()["decoder", 1].ffn.sublayer.up
        step = job.engine.step

        def poisoned_step(*arguments):
            with up.register_forward_hook(lambda *hook: hook[2] * math.nan) as handle:
                if not in_step(job, 3):
                    handle.remove()
                return step(*arguments)

        job.engine.step = poisoned_step


@pytest.fixture(scope="module")
def two_steps(tmp_path_factory):
    return train(tmp_path_factory.mktemp("two"), SPLIT, {"train.stop_after": 2})


@pytest.mark.parametrize(
    ("poison", "phase", "layer"),
    [(_nan_in_a_replicated_gradient, "backward", 2), (_nan_in_an_activation, "forward", 1)],
)
def test_a_nan_on_one_rank_changes_no_weight_and_names_its_layer(tmp_path, two_steps, poison, phase, layer):
    poisoned = train(tmp_path, SPLIT, {"train.stop_after": 3}, before=poison)
    assert_same_bits(poisoned.last, two_steps.last)
    (skip,) = events(tmp_path, "skip")
    assert (skip["step"], skip["phase"], skip["stack"], skip["layer"]) == (3, phase, "decoder", layer)
    assert poisoned.column("grad_norm")[2] is None
    assert Checkpoint(tmp_path / "checkpoints/step-00000003").manifest.updates == 2


def _drift_a_norm(job):
    if job.world.rank == 3:
        job.engine.stage.blocks()["decoder", 3].attn.norm.bias.data[5] += 1e-6


def _drift_the_tied_head(job):
    if job.world.rank == 2:
        job.engine.stage.head.weight.data[7, 7] += 1e-6


@pytest.mark.parametrize(
    ("drift", "message"),
    [
        (
            _drift_a_norm,
            r"decoder.layers.3.attn_norm.bias have drifted apart: rank\(s\) 2 against rank\(s\) 3",
        ),
        (_drift_the_tied_head, r"embed.tokens.weight have drifted apart: rank\(s\) 0 against rank\(s\) 2"),
    ],
)
def test_a_planted_drift_is_named_and_not_saved(tmp_path, drift, message):
    with pytest.raises(RunError, match=message):
        train(tmp_path, SPLIT, {"train.steps": 1}, before=drift)
    assert not list(tmp_path.glob("checkpoints/step-*"))


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Settings for clean text, and for the same with a stretch of it replaced by noise."""
    folder, pick = tmp_path_factory.mktemp("corpus"), random.Random(0)
    text = " ".join(" ".join(sorted(topics.values())).split()).encode("ascii", "ignore").decode()
    noise = "".join(chr(pick.randrange(0x4E00, 0x9FFF)) for _ in range(64))
    contents = {"clean": text[:40_000], "poisoned": text[:9600] + noise + text[9792:40_000]}
    for name, content in (contents | {"valid": text[40_000:48_000]}).items():
        (folder / name).write_text(content, encoding="utf-8")
    settings = {
        "model.layers": 2,
        "data.seq_len": 64,
        "data.valid": folder / "valid",
        "data.valid_samples": None,
    }
    settings |= {"train.steps": 150, "train.global_batch": 4, "train.micro_batch": 4, "checkpoint.every": 10}
    return {name: settings | {"data.train": folder / name, "monitor.layers_every": 10} for name in contents}


@pytest.fixture(scope="module")
def recovered(tmp_path_factory, corpus):
    return train(tmp_path_factory.mktemp("recovered"), corpus["poisoned"], {"checkpoint.keep": 99})


def decisions(run):
    return [(event["step"], event["to_step"], event["skipped"]) for event in events(run.folder, "rollback")]


def held_out(run):
    return lines(run.folder / "metrics.jsonl")[-1]["valid_loss"]


def test_a_poisoned_run_recovers_to_a_clean_ones_loss(tmp_path, corpus, recovered):
    clean = train(tmp_path, corpus["clean"])
    assert not events(clean.folder, "spike")
    assert decisions(recovered)
    assert held_out(recovered) == pytest.approx(held_out(clean), rel=0.02)
    assert recovered.column("step") == list(range(1, 151))
    for spike in events(recovered.folder, "spike"):
        assert recovered.column("loss")[spike["step"] - 1] < (spike["usual"] + spike["value"]) / 2


def test_a_split_run_makes_the_same_decisions(tmp_path, corpus, recovered):
    split = train(tmp_path, corpus["poisoned"], layout(2, 2))
    assert decisions(split) == decisions(recovered)
    assert held_out(split) == pytest.approx(held_out(recovered), rel=1e-4)


def test_a_resume_keeps_the_window_and_the_skipped_batches(tmp_path, corpus, recovered):
    first_spike = decisions(recovered)[0][0]
    for stop in (first_spike - 5, first_spike + 1, None):
        resumed = train(tmp_path, corpus["poisoned"], {"train.stop_after": stop})
    assert [(step, skipped) for step, _, skipped in decisions(resumed)] == [
        (step, skipped) for step, _, skipped in decisions(recovered)
    ]
    assert_same_bits(resumed.last, recovered.last)


def test_without_a_checkpoint_the_seed_gives_the_weights_to_go_back_to(tmp_path, corpus, recovered):
    run = train(tmp_path, corpus["poisoned"], {"checkpoint.every": 0})
    assert {to_step for _, to_step, _ in decisions(run)} == {0}
    assert_same_bits(run.last, recovered.last)


def test_a_spike_can_stop_the_run_or_be_ignored(tmp_path, corpus, recovered):
    spike = decisions(recovered)[0][0]
    with pytest.raises(RunError, match=f"loss jumped .* at step {spike}.*last good checkpoint"):
        train(tmp_path, corpus["poisoned"], {"monitor.on_spike": "stop"})
    ignored = train(tmp_path, corpus["poisoned"], {"monitor.on_spike": "ignore"})
    assert [event["step"] for event in events(tmp_path, "spike")][:2] == [spike, spike]
    assert (decisions(ignored), len(ignored.column("step"))) == ([], 150)


def test_a_run_that_cannot_recover_stops_with_a_diagnosis_and_keeps_its_checkpoint(
    tmp_path, corpus, recovered
):
    older, good = "checkpoints/step-00000130", "checkpoints/step-00000140"
    for name in (older, good):
        shutil.copytree(recovered.folder / name, tmp_path / name)
    with pytest.raises(RunError, match=rf"4 rollbacks did not get past.*optimizer\.lr.*{good}"):
        train(tmp_path, corpus["poisoned"], {"optimizer.lr": 10, "optimizer.schedule": "constant"})
    assert [event["attempt"] for event in events(tmp_path, "rollback")] == [1, 2, 3, 4]
    assert {event["to_step"] for event in events(tmp_path, "rollback")} == {140}
    for name in (f"{older}/manifest.json", f"{good}/manifest.json"):
        assert (tmp_path / name).read_bytes() == (recovered.folder / name).read_bytes()


def _let_the_source_move_on(job):
    source = Path(job.config.train.branch_from)
    (source / "later").rename(source / "checkpoints/step-00000150")


def test_a_branch_rolls_back_to_where_it_began(tmp_path, corpus, recovered):
    source = tmp_path / "source"
    shutil.copytree(recovered.folder / "checkpoints/step-00000010", source / "checkpoints/step-00000010")
    shutil.copytree(recovered.folder / "checkpoints/step-00000150", source / "later")
    settings = {
        "train.branch_from": source,
        "checkpoint.every": 0,
        "train.stop_after": decisions(recovered)[0][0],
    }
    branch = train(tmp_path / "branch", corpus["poisoned"], settings, before=_let_the_source_move_on)
    assert [to_step for _, to_step, _ in decisions(branch)] == [10]


def test_text_with_nothing_to_learn_but_frequencies_gets_the_plateau_warning(tmp_path):
    (tmp_path / "noise").write_text("".join(random.Random(0).choices("abcdefgh", k=100_000)))
    settings = {
        "model.layers": 1,
        "data.train": tmp_path / "noise",
        "train.steps": 150,
        "train.micro_batch": 12,
    }
    run = train(tmp_path / "run", settings, {"optimizer.lr": 1e-2})
    (plateau,) = events(run.folder, "plateau")
    assert plateau["unigram_entropy"] == pytest.approx(math.log(8), abs=0.01)
    assert "WARNING: the loss is stuck" in run.output
