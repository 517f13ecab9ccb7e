"""A rollback is for a harmed model, and not for an unusual batch."""

import base64
import random
import shutil
import statistics
from pydoc_data.topics import topics

import pytest

import megadeep
from megadeep.errors import RunError
from megadeep.report.page import write_report
from tests.runs import assert_same_bits, column, events, layout, lines, train
from tests.train.parts import Counter

TEXT = " ".join(" ".join(sorted(topics.values())).split()).encode("ascii", "ignore").decode()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Settings for clean text, and for the same with a stretch of it replaced by noise."""
    folder, pick = tmp_path_factory.mktemp("corpus"), random.Random(0)
    noise = "".join(chr(pick.randrange(0x4E00, 0x9FFF)) for _ in range(64))
    contents = {"clean": TEXT[:40_000], "poisoned": TEXT[:9600] + noise + TEXT[9792:40_000]}
    for name, content in (contents | {"valid": TEXT[40_000:48_000]}).items():
        (folder / name).write_text(content, encoding="utf-8")
    settings = {
        "model.layers": 2,
        "data.seq_len": 64,
        "data.valid": folder / "valid",
        "data.valid_samples": None,
    }
    settings |= {"train.steps": 150, "train.global_batch": 4, "train.micro_batch": 4, "checkpoint.every": 10}
    return {name: settings | {"data.train": folder / name, "monitor.layers_every": 10} for name in contents}


class Harm(megadeep.Callback):
    """Makes the noise wreck the weights. By itself, one batch cannot harm so small a model."""

    def on_step(self, trainer, metrics):
        batch = trainer.samples(range(metrics["first_sample"], trainer.progress.samples))
        if (batch.inputs > 127).sum() > 32:
            for owned in trainer.engine.optimizer_shards:
                owned.state["weight"].mul_(3)
            trainer.engine.adopt_optimizer_shards(trainer.progress.updates)


def harmed(folder, corpus, *settings, also=()):
    return train(folder, corpus["poisoned"], *settings, callbacks=[Harm(), *also])


@pytest.fixture(scope="module")
def recovered(tmp_path_factory, corpus):
    return harmed(tmp_path_factory.mktemp("recovered"), corpus, {"checkpoint.keep": 99}, also=[Counter()])


@pytest.fixture(scope="module")
def clean(tmp_path_factory, corpus):
    return train(tmp_path_factory.mktemp("clean"), corpus["clean"])


def decisions(run):
    return [(event["step"], event["to_step"], event["skipped"]) for event in events(run.folder, "rollback")]


def first_spike(run):
    return events(run.folder, "spike")[0]["step"]


def validation_loss(run):
    return lines(run.folder / "metrics.jsonl")[-1]["valid_loss"]


def test_poison_that_harms_nothing_costs_no_step(tmp_path, corpus):
    fast = {"optimizer.depth_scaling": "none"}  # It learns enough in 150 steps for the poison to stand out.
    run, clean = (train(tmp_path / name, corpus[name], fast) for name in ("poisoned", "clean"))
    assert max(run.column("loss")[30:]) > 1 + statistics.median(run.column("loss"))
    assert not events(run.folder, "spike") + events(clean.folder, "spike")
    assert validation_loss(run) == pytest.approx(validation_loss(clean), rel=0.02)


def test_a_harmed_run_recovers_to_a_clean_ones_loss(recovered, clean):
    assert decisions(recovered)
    assert validation_loss(recovered) == pytest.approx(validation_loss(clean), rel=0.02)
    assert recovered.column("step") == recovered.column("counted") == list(range(1, 151))
    assert max(recovered.column("loss")[30:]) < 4


def test_the_end_and_the_report_say_what_was_given_up(tmp_path, recovered):
    steps = len(lines(recovered.folder / "logs/discarded-metrics.jsonl"))
    samples = recovered.column("first_sample")[-1] - 149 * 4
    (end,) = events(recovered.folder, "end")
    assert (end["steps_given_up"], end["samples_given_up"]) == (steps, samples) > (0, 0)
    assert f"undid {steps} step(s), and skipped {samples} sequence(s)" in recovered.output
    write_report([recovered.folder], tmp_path / "report.html")
    assert f"{steps} steps, {samples} sequences" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_split_run_makes_the_same_decisions(tmp_path, corpus, recovered):
    split = harmed(tmp_path, corpus, layout(1, 2, 2), {"train.micro_batch": 2, "train.stop_after": 90})
    assert decisions(split) == decisions(recovered)[:1]
    assert split.column("loss") == pytest.approx(recovered.column("loss")[:90], rel=1e-4)


@pytest.mark.slow
def test_a_resume_keeps_the_suspicion_and_the_skipped_batches(tmp_path, corpus, recovered):
    """With one checkpoint kept, and that one saved while the model was harmed."""
    for stop in (first_spike(recovered) - 5, first_spike(recovered) + 2, None):
        resumed = harmed(tmp_path, corpus, {"train.stop_after": stop, "checkpoint.keep": 1})
    assert [(step, skipped) for step, _, skipped in decisions(resumed)] == [
        (step, skipped) for step, _, skipped in decisions(recovered)
    ]
    assert_same_bits(resumed.last, recovered.last)


@pytest.mark.slow
def test_without_a_checkpoint_the_seed_gives_the_weights_to_go_back_to(tmp_path, corpus, recovered):
    run = harmed(tmp_path, corpus, {"checkpoint.every": 0, "train.stop_after": 90}, also=[Counter()])
    assert {to_step for _, to_step, _ in decisions(run)} == {0}
    assert run.column("counted") == run.column("step")
    assert run.column("loss") == recovered.column("loss")[:90]


@pytest.mark.slow
def test_a_spike_can_stop_the_run_or_be_ignored(tmp_path, corpus, recovered):
    spike, good = first_spike(recovered), f"step-{decisions(recovered)[0][1]:08d}"
    with pytest.raises(RunError, match=f"loss jumped .* at step {spike}.*last healthy checkpoint .*{good}"):
        harmed(tmp_path, corpus, {"monitor.on_spike": "stop"})
    ignoring = {"monitor.on_spike": "ignore", "checkpoint.keep": 1}
    assert (
        "has not recovered from a spike"
        in harmed(tmp_path, corpus, ignoring, {"train.stop_after": 149}).output
    )
    for _ in range(2):
        with pytest.raises(RunError, match=f"diverged at the end.*last healthy checkpoint .*{good}"):
            harmed(tmp_path, corpus, ignoring)
    assert [event["step"] for event in events(tmp_path, "spike")] == [spike, spike]
    assert (events(tmp_path, "rollback") + events(tmp_path, "end"), len(column(tmp_path, "step"))) == (
        [],
        150,
    )
    assert sorted(path.name for path in tmp_path.glob("checkpoints/*")) == [good, "step-00000150"]


def test_a_run_that_cannot_recover_stops_with_a_diagnosis_and_keeps_its_checkpoint(
    tmp_path, corpus, recovered
):
    older, good = "checkpoints/step-00000110", "checkpoints/step-00000120"
    for name in (older, good):
        shutil.copytree(recovered.folder / name, tmp_path / name)
    with pytest.raises(RunError, match=rf"4 rollbacks did not get past.*optimizer\.lr.*{good}"):
        train(tmp_path, corpus["poisoned"], {"optimizer.lr": 10, "optimizer.schedule": "constant"})
    assert [event["to_step"] for event in events(tmp_path, "rollback")] == [120] * 4
    for name in (f"{older}/manifest.json", f"{good}/manifest.json"):
        assert (tmp_path / name).read_bytes() == (recovered.folder / name).read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", [{"train.global_batch": 8}, {"run.seed": 1}], ids=lambda change: next(iter(change))
)
def test_a_change_at_a_resume_does_not_make_a_harmed_model_healthy(tmp_path, corpus, recovered, change):
    settings = {"checkpoint.keep": 1, "train.stop_after": first_spike(recovered) + 2}
    harmed(tmp_path, corpus, settings)
    resumed = train(tmp_path, corpus["poisoned"], settings, change, {"train.stop_after": 100})
    assert [to_step for _, to_step, _ in decisions(resumed)] == [decisions(recovered)[0][1]]
    assert max(resumed.column("loss")[-10:]) < 5


class PrunesTheParent(megadeep.Callback):
    def before_step(self, trainer):
        shutil.rmtree(trainer.config.train.branch_from, ignore_errors=True)


def test_a_branch_rolls_back_to_where_it_began_after_its_parent_has_pruned(tmp_path, corpus, recovered):
    parent = shutil.copytree(recovered.folder / "checkpoints/step-00000060", tmp_path / "parent")
    settings = {
        "train.branch_from": parent,
        "checkpoint.every": 0,
        "train.stop_after": decisions(recovered)[0][0] + 1,
    }
    branch = harmed(tmp_path / "branch", corpus, settings, also=[PrunesTheParent()])
    assert [to_step for _, to_step, _ in decisions(branch)] == [60]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "share"), [("cyrillic", 0.005), ("base64", 0.05)])
def test_a_little_of_another_kind_of_text_is_no_spike(tmp_path, kind, share):
    to_cyrillic = {ord("a") + place: 0x430 + place for place in range(26)}
    other = {
        "cyrillic": TEXT[:50_000].translate(to_cyrillic),
        "base64": base64.b64encode(random.Random(0).randbytes(50_000)).decode(),
    }
    (tmp_path / "other").write_text(other[kind], encoding="utf-8")
    blend = [
        {"path": "builtin:python-docs", "weight": 1 - share},
        {"path": tmp_path / "other", "weight": share},
    ]
    settings = {
        "model.layers": 2,
        "model.dropout": 0,
        "data.train": blend,
        "data.seq_len": 128,
        "train.steps": 400,
    }
    settings |= {
        "train.global_batch": 4,
        "train.micro_batch": 4,
        "optimizer.clip_norm": 1.0,
        "monitor.layers_every": 0,
    }
    losses = train(tmp_path / "run", settings).column("loss")
    assert max(losses[100:]) > 0.6 + statistics.median(losses[100:])
    assert [event["event"] for event in lines(tmp_path / "run/events.jsonl")] == ["start", "save", "end"]


@pytest.mark.parametrize(
    ("on_spike", "message"), [("rollback", "4 rollbacks"), ("ignore", "diverged at the end")]
)
def test_a_short_last_phase_that_wrecks_the_model_fails_the_run(tmp_path, on_spike, message):
    settings = {"model.layers": 1, "train.steps": 14, "train.micro_batch": 6, "monitor.on_spike": on_spike}
    phases = [{"after_step": 10, "set": {"train.global_batch": 6, "optimizer.lr": 3, "optimizer.min_lr": 3}}]
    with pytest.raises(RunError, match=f"{message}.*last healthy checkpoint is .*step-00000010"):
        train(tmp_path, settings, {"phases": phases})
    assert not events(tmp_path, "end")
