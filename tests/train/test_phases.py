"""A run with phases is the run that was stopped and resumed by hand."""

import json
import os
import random
import signal
import weakref
from pydoc_data.topics import topics

import psutil
import pytest

import megadeep
from megadeep import load_config
from megadeep.checkpoint.store import Store
from megadeep.config.programme import programme
from megadeep.errors import UserError
from megadeep.runtime.process_group import process_groups
from tests.commands import call
from tests.gpu.support import BF16, GPU
from tests.runs import assert_same_bits, column, events, in_a_process, layout, lines, small_config, train
from tests.train.parts import Counter

TEXT = " ".join(" ".join(sorted(topics.values())).split()).encode("ascii", "ignore").decode()
BASE = {"model.layers": 2, "model.positions": "rope", "train.global_batch": 4, "train.steps": 12}
FIGURES = ("loss", "grad_norm", "lr", "tokens", "first_sample")


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    """Settings, and the changes after each of three steps."""
    folder = tmp_path_factory.mktemp("texts")
    (folder / "a.txt").write_text(TEXT[:9000])
    (folder / "b.txt").write_text(TEXT[9000:12000])
    blend = [{"path": str(folder / "a.txt"), "weight": 3}, {"path": str(folder / "b.txt"), "weight": 1}]
    longer = {"data.seq_len": 32, "model.rope_scaling": {"type": "yarn", "factor": 2, "original_length": 16}}
    changes = {
        3: {"train.global_batch": 8},
        6: {"data.train.0.weight": 0.25, "optimizer.lr": 1e-3},
        9: longer | {"model.rope_base": 500},
    }
    return BASE | {"data.train": blend, "data.valid": 0.1}, changes


def phases_of(changes):
    return {"phases": [{"after_step": step, "set": keys} for step, keys in changes.items()]}


def by_hand(folder, settings, changes):
    """Only a new length is also a phase, since the order of samples must be laid out for it."""
    lengths = {step: keys["data.seq_len"] for step, keys in changes.items() if "data.seq_len" in keys}
    settings = settings | phases_of({step: {"data.seq_len": length} for step, length in lengths.items()})
    for step, keys in changes.items():
        train(folder, settings, {"train.stop_after": step})
        settings = settings | keys
    return train(folder, settings)


def assert_same_run(found, expected):
    assert_same_bits(found.last, expected.last)
    assert [found.column(key) for key in FIGURES] == [expected.column(key) for key in FIGURES]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, plan):
    return train(tmp_path_factory.mktemp("whole"), plan[0], phases_of(plan[1]), callbacks=[Counter()])


def test_it_equals_the_run_that_was_resumed_by_hand(tmp_path, plan, whole):
    assert_same_run(whole, by_hand(tmp_path, *plan))
    assert whole.column("tokens")[2::3] == [192, 576, 960, 1728]
    assert whole.column("counted") == list(range(1, 13))
    assert [(each["step"], each["phase"]) for each in events(whole.folder, "phase")] == [
        (3, 2),
        (6, 3),
        (9, 4),
    ]
    assert not events(whole.folder, "resume") + events(whole.folder, "stop")
    validated = [line["step"] for line in lines(whole.folder / "metrics.jsonl") if "valid_loss/b" in line]
    assert validated == [3, 6, 9, 12]


def test_phases_may_change_the_layout(tmp_path, plan, whole):
    settings, changes = plan
    changes = changes | {3: changes[3] | layout(1, 2), 9: changes[9] | layout(1, 1, 2)}
    split = train(tmp_path, settings, layout(2), phases_of(changes))
    for key in FIGURES:
        assert split.column(key) == pytest.approx(whole.column(key), rel=1e-5)


@pytest.mark.slow
def test_on_gpus_it_equals_the_run_by_hand_too(tmp_path, plan):
    settings = plan[0] | GPU | BF16 | layout(1, 2) | {"train.cuda_graphs": True, "train.deterministic": True}
    changes = {3: plan[1][3] | plan[1][9]}
    settings |= {"train.steps": 6}
    phased = train(tmp_path / "phased", settings, phases_of(changes))
    assert_same_run(phased, by_hand(tmp_path / "hand", settings, changes))


class Kill(megadeep.Callback):
    """Ends the process just before the save at step 6, just after it, or in the next phase's start."""

    def __init__(self, hook):
        def kill(trainer, *_):
            if trainer.step == 6:
                os.kill(os.getpid(), signal.SIGKILL)

        setattr(self, hook, kill)


def _fit(config, *hooks):
    return megadeep.Trainer(config, [Kill(hook) for hook in hooks]).fit()


@pytest.mark.parametrize("hook", ["before_save", "on_save", "on_phase"])
def test_it_survives_a_kill_at_a_boundary(tmp_path, plan, whole, hook):
    with pytest.raises(AssertionError):
        in_a_process(_fit, small_config(tmp_path, plan[0], phases_of(plan[1])), hook)
    assert Store(tmp_path).steps()[0] == (3 if hook == "before_save" else 6)
    in_a_process(_fit, load_config(tmp_path / "config.yaml"))
    assert column(tmp_path, "loss") == whole.column("loss")


def test_it_stops_at_a_boundary_and_falls_back_across_one(tmp_path, plan, whole):
    settings = plan[0] | phases_of(plan[1]) | {"checkpoint.every": 1}
    for _ in range(2):
        assert len(train(tmp_path, settings, {"train.stop_after": 6}).column("loss")) == 6
    with open(Store(tmp_path).path(6) / "rank-00000.safetensors", "r+b") as file:
        file.write(b"damage")
    assert_same_run(train(tmp_path, settings), whole)


class GoBack(megadeep.Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 7 and not trainer.progress.steps_given_up:
            trainer.roll_back(4)


def test_a_rollback_across_a_boundary_returns_to_that_phase(tmp_path, plan, whole):
    run = train(tmp_path, plan[0], phases_of(plan[1]), {"checkpoint.keep": 9}, callbacks=[GoBack()])
    assert_same_run(run, whole)
    assert events(tmp_path, "end")[0]["steps_given_up"] == 4


class Starts(megadeep.Callback):
    def on_start(self, trainer):
        trainer.event("hook", hook=f"{type(self).__name__}.on_start")

    def on_phase(self, trainer):
        trainer.event("hook", hook=f"{type(self).__name__}.on_phase")


class Later(Starts):
    pass


def test_a_callback_starts_once_and_is_told_of_each_phase(tmp_path):
    later = {2: {"train.callbacks": [f"{__name__}:Later"]}, 3: {"train.global_batch": 8}}
    train(tmp_path, BASE, phases_of(later), {"train.steps": 4}, callbacks=[Starts()])
    assert [(each["step"], each["hook"]) for each in events(tmp_path, "hook")] == [
        (0, "Starts.on_start"),
        (0, "Starts.on_phase"),
        (2, "Later.on_start"),
        (2, "Later.on_phase"),
        (2, "Starts.on_phase"),
        (3, "Later.on_phase"),
        (3, "Starts.on_phase"),
    ]


class Resources(megadeep.Callback):
    def __init__(self):
        self.engines = []

    def on_phase(self, trainer):
        self.engines.append(weakref.ref(trainer.model))

    def on_step(self, trainer, metrics):
        metrics["models"] = sum(each() is not None for each in self.engines)
        metrics["groups"], metrics["files"] = len(process_groups()), psutil.Process().num_fds()


def test_a_phase_gives_back_its_model_and_its_process_groups(tmp_path):
    ramp = phases_of({step: {"train.global_batch": 4 * step} for step in range(1, 6)})
    run = train(tmp_path, BASE, layout(1, 2), ramp, {"train.steps": 6}, callbacks=[Resources()])
    assert run.column("models") == [1] * 6
    assert len(set(run.column("groups"))) == 1
    assert run.column("files")[-1] <= run.column("files")[1] + 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.hidden": 64}, "model.hidden cannot change"),
        ({"optimizer.name": "muon"}, "optimizer.name cannot change"),
        ({"train.global_batch": 5}, "must be a multiple of"),
        ({"parallel.tensor": 2, "train.global_batch": 5}, "must be a multiple of"),
        ({"data.train": "/absent.txt"}, "no such file"),
        ({"data.valid": 0.5}, "would validate on text that the run has trained on"),
        ({"train.callbacks": ["absent:Callback"]}, "cannot import"),
        ({"train.steps": 5}, "would train no step"),
    ],
)
def test_a_later_phase_is_checked_before_anything_is_written(tmp_path, plan, keys, message):
    config = small_config(tmp_path / "run", plan[0], phases_of({2: {"optimizer.lr": 1e-3}, 5: keys}))
    with pytest.raises(UserError, match=f"^phases.1.*{message}"):
        in_a_process(_fit, config)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ("{set: {optimizer.lr: 1}}", "phases.0: give either after_step or after_tokens"),
        ("{after_steps: 1, set: {optimizer.lr: 1}}", "did you mean after_step"),
        ("{after_step: 1, set: {optimizer.lrr: 1}}", "phases.0: unknown key optimizer.lrr; did you mean"),
        ("{after_step: 1, set: {run: {dir: x}}}", "a phase cannot set run.dir"),
        ("{after_step: 1, set: {lr: 1}}", "must look like section.key"),
        ("{after_step: 1, set: {train.global_batch: 0}}", "phases.0: train.global_batch=0"),
        ("{after_step: 99999, set: {optimizer.lr: 1}}", "phases.0 .after_step=99999. would never begin"),
    ],
)
def test_a_mistake_in_a_phase_is_named(phase, message):
    with pytest.raises(UserError, match=message):
        programme(load_config("tiny", [f"phases=[{phase}]"]))


def test_an_override_reaches_into_a_phase():
    scaling = "model.rope_scaling: {type: linear, factor: 2}"
    words = [
        "model.positions=rope",
        f"phases=[{{after_step: 1, set: {{{scaling}, optimizer.betas.0: 0.5}}}}]",
    ]
    words += ["phases.0.set.model.rope_scaling.factor=4", "phases.0.set.optimizer.betas.0=0.25"]
    later = programme(load_config("tiny", words))[1].config
    assert (later.model.rope_scaling.factor, later.optimizer.betas[0]) == (4, 0.25)


def test_a_phases_paths_hold_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config("tiny", ["phases=[{after_step: 1, set: {data: {train: next.txt}}}]"])
    assert config.phases[0].set == {"data.train": str(tmp_path / "next.txt")}


@pytest.mark.parametrize("seed", range(20))
def test_the_programme_is_what_stepping_gives_from_any_step(seed):
    pick, batches = random.Random(seed), [8, 16, 24, 32]
    pick.shuffle(batches)
    starts = [
        {"after_step": pick.randint(1, 5)},
        *({"after_tokens": n * 20_000 + pick.randrange(9000)} for n in (1, 2)),
    ]
    phases = [
        start | {"set": {"train.global_batch": size}} for start, size in zip(starts, batches[1:], strict=True)
    ]
    tokens = pick.randrange(60_000, 70_000)
    words = [f"train.global_batch={batches[0]}", "data.seq_len=64", f"train.tokens={tokens}"]
    config, read, numbers = load_config("tiny", [*words, f"phases={json.dumps(phases)}"]), [0], []
    while read[-1] < tokens:
        done = {"after_step": len(numbers), "after_tokens": read[-1]}
        numbers.append(sum(done[key] >= value for start in starts for key, value in start.items()))
        read.append(read[-1] + 64 * batches[numbers[-1]])
    for step in (0, pick.randrange(len(numbers)), numbers.index(2), len(numbers)):
        ahead = programme(config, step, read[step])
        assert [each.number for each in ahead for _ in range(each.steps)] == numbers[step:]


def test_plan_shows_each_phase(capsys, tmp_path, plan, whole):
    config = whole.folder / "config.yaml"
    phases = json.loads(call(capsys, "plan", config, "run.device=cuda", "--json")[1])["phases"]
    assert [(each["steps"], each["tokens"]) for each in phases] == [(3, 192), (3, 384), (3, 384), (3, 768)]
    assert [list(each["epochs"].values()) for each in phases[1:3]] == [
        pytest.approx([18 / 506, 6 / 168], rel=0.01),
        pytest.approx([5 / 506, 19 / 168], rel=0.01),
    ]
    assert phases[3]["estimated_peak_memory"] > phases[2]["estimated_peak_memory"]
    assert all(each["estimated_days"] > 0 for each in phases)
    out = call(capsys, "plan", config, "data.train.0.path=/absent")[1]
    assert "10-12" in out and "The epochs need the data" in out


def test_inspect_knows_each_phases_batches(capsys, whole):
    batches = [
        json.loads(call(capsys, "inspect", whole.folder, "--batch", n, "--json")[1]) for n in (3, 4, 10)
    ]
    assert [(len(each["samples"]), len(each["samples"][0]["ids"])) for each in batches] == [
        (4, 16),
        (8, 16),
        (8, 32),
    ]
