"""Every setting has an effect or is refused: on the command line, at a resume and in a phase."""

import json

import pytest

import megadeep
from megadeep import load_config
from megadeep.checkpoint.manifest import encode
from megadeep.checkpoint.store import Store
from megadeep.config.derived import DERIVED_KEYS
from megadeep.config.loading import dotted
from megadeep.errors import UserError
from tests.gpu.support import GPU
from tests.runs import column, events, in_a_process, layout, train

PHASED = """
model: {layers: 2, hidden: 16}
data: {train: builtin:python-docs, seq_len: 8, valid: 0}
run: {device: cpu}
train: {steps: 8, global_batch: 4}
optimizer: {schedule: constant, warmup_steps: 0, lr: 4e-3}
phases:
  - {after_step: 2, set: {optimizer.lr: 2e-3}}
  - {after_step: 6, set: {train.global_batch: 8}}
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "phased.yaml").write_text(PHASED)
    return tmp_path / "phased.yaml"


def _fit_in_turn(folder, starts):
    for config, *words in starts:
        megadeep.Trainer(load_config(config, [f"run.dir={folder}", "train.stop_after=null", *words])).fit()


def rates(folder, *starts):
    """Of each step, in thousandths, after starts with these configs and overrides."""
    in_a_process(_fit_in_turn, folder, starts)
    return [1000 * lr for lr in column(folder, "lr")]


def until(step):
    return f"train.stop_after={step}"


def test_a_new_or_changed_override_beats_the_phase_from_then_on(tmp_path, config):
    starts = (
        [until(3)],
        [until(4), "optimizer.lr=1e-3"],
        [until(5), "optimizer.lr=1e-3"],
        ["optimizer.lr=4e-3"],
    )
    assert rates(tmp_path / "run", *([config, *words] for words in starts)) == [4, 4, 2, 1, 1, 4, 4, 4]
    assert [each["changes"].get("optimizer.lr") for each in events(tmp_path / "run", "resume")] == [
        {"from": 2e-3, "to": 1e-3},
        None,
        {"from": 1e-3, "to": 4e-3},
    ]


def test_the_unchanged_command_repeats_an_unbroken_run_also_by_way_of_config_yaml(tmp_path, config):
    run, same = tmp_path / "run", [config, "optimizer.lr=3e-3", "train.global_batch=2"]
    starts = [*same, until(2)], [*same, until(3)], [run / "config.yaml", until(4)], [*same, until(7)], same
    assert rates(run, *starts) == rates(tmp_path / "unbroken", same) == [3, 3, 2, 2, 2, 2, 2, 2]
    assert column(run, "loss") == column(tmp_path / "unbroken", "loss")
    assert "the override of optimizer.lr holds until phases.0" in (run / "logs/rank-0.log").read_text()


def test_config_yaml_keeps_such_an_override_and_dropping_it_gives_the_phases_value_back(tmp_path, config):
    run = tmp_path / "run"
    starts = (
        [config, until(2)],
        [config, until(4), "optimizer.lr=1e-3"],
        [run / "config.yaml", until(7)],
        [config],
    )
    assert rates(run, *starts) == [4, 4, 1, 1, 1, 1, 1, 2]


def test_a_phase_that_has_not_begun_still_sets_its_key(tmp_path, config):
    assert rates(tmp_path / "run", [config, until(1)], [config, "optimizer.lr=1e-3"]) == [4, 1, *[2] * 6]


def test_the_same_command_in_another_folder_is_no_change(tmp_path, config, monkeypatch):
    for name in ("a", "b"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "first.txt").write_text("first " * 100)
    (tmp_path / "second.txt").write_text("second " * 100)
    words = [config, "data.train=first.txt", f"phases.0.set.data.train={tmp_path / 'second.txt'}"]
    for name, stop in (("a", 3), ("b", 4)):
        monkeypatch.chdir(tmp_path / name)
        rates(tmp_path / "run", [*words, until(stop)])
    assert list(events(tmp_path / "run", "resume")[0]["changes"]) == ["train.stop_after"]


@pytest.mark.slow
def test_a_split_run_on_gpus_takes_the_override_too(tmp_path):
    settings = {"train.steps": 4, "optimizer.schedule": "constant", "model.layers": 2}
    settings |= {"phases": [{"after_step": 2, "set": {"optimizer.lr": 2e-3}}]}
    runs = []
    for name, split in (("one", {}), ("split", GPU | layout(1, 2, 2))):
        train(tmp_path / name, settings, split, {"train.stop_after": 2})
        runs.append(train(tmp_path / name, settings, split, {"optimizer.lr": 1e-2}))
    assert runs[1].column("lr")[2:] == [1e-2] * 2
    assert runs[1].column("loss") == pytest.approx(runs[0].column("loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("lr: 4e-3", "lr: 1e-3", r"optimizer\.lr would apply to no step, as phases\.0 has set"),
        ("lr: 4e-3", "lr: 4e-3, momentum: 0.5", r"optimizer\.momentum would have no effect"),
        ("steps: 8", "steps: 8, profile: [3]", r"train\.profile lists step 3"),
    ],
)
def test_an_edit_of_the_file_that_no_step_would_see_is_refused(tmp_path, config, old, new, message):
    rates(tmp_path / "run", [config, until(3)])
    config.write_text(PHASED.replace(old, new))
    with pytest.raises(UserError, match=message):
        rates(tmp_path / "run", [config])


@pytest.mark.parametrize(
    "override",
    [
        "optimizer.momentum=0.5",
        "optimizer.decay_share=0.5",
        "optimizer.min_lr=1e-5",
        "model.rope_base=500",
        "data.mask_rate=0.5",
        "data.pair_keys=[a, b]",
        "parallel.chunks=4",
        "train.eval_every=5",
    ],
)
def test_a_setting_that_the_others_make_idle_is_refused(config, override):
    key = override.partition("=")[0]
    with pytest.raises(UserError, match=f"^{key} would have no effect: it needs"):
        load_config(config, [override])
    with pytest.raises(UserError, match=f"^phases.1: {key} would have no effect"):
        load_config(config, [f"phases.1.set.{override}"])


@pytest.mark.parametrize(
    "setting", [{"data.key": "body"}, {"data.encoding": "cp1252"}, {"data.token_dtype": "uint16"}], ids=str
)
def test_a_way_to_read_files_needs_such_a_file(tmp_path, setting):
    with pytest.raises(UserError, match=f"^{next(iter(setting))} would have no effect: it needs a file"):
        train(tmp_path, setting)


def test_it_is_enough_that_a_later_phase_needs_it(config):
    load_config(config, ["optimizer.decay_share=0.5", "phases.1.set.optimizer.schedule=wsd"])


def test_other_training_data_is_refused_beside_a_dataset_object(tmp_path):
    items = [[(row + place) % 200 for place in range(17)] for row in range(50)]
    with pytest.raises(UserError, match=r"^phases.0: data.train would have no effect"):
        train(tmp_path, {"phases": [{"after_step": 2, "set": {"data.train": __file__}}]}, dataset=items)
    train(tmp_path, {"train.stop_after": 1}, dataset=items)
    with pytest.raises(UserError, match=r"^the new data.train would have no effect"):
        train(tmp_path, {"data.train": __file__}, dataset=items)


FOUR_KEYS = """
extends: recommended
model: {layers: 2, hidden: 32}
data: {train: builtin:python-docs}
train: {steps: 40}
"""


@pytest.mark.parametrize(
    ("layers", "hidden", "steps", "wanted"),
    [
        (4, 32, 200, [2, 64, 8, 2, 1e-2, 20]),
        (64, 128, 10**4, [4, 256, 128, 32, 1e-2, 128]),
        (128, 768, 40_000, [12, 2048, 256, 4, 5e-3, 768]),
        (144, 2048, 70_000, [16, 4096, 512, 1, 5e-3, 2048]),
    ],
)
def test_four_keys_are_a_whole_config(tmp_path, monkeypatch, layers, hidden, steps, wanted):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.yaml").write_text(FOUR_KEYS)
    config = load_config(
        "mine.yaml", [f"model.layers={layers}", f"model.hidden={hidden}", f"train.steps={steps}"]
    )
    assert [dotted(config.sections())[key] for key in DERIVED_KEYS] == wanted
    assert config.run.dir == str(tmp_path / "runs/mine")


def test_the_layout_changes_no_derived_value_but_the_micro_batch(config):
    config.write_text(FOUR_KEYS)
    one, split = (
        load_config(config, words) for words in ([], ["parallel={data: 4, pipeline: 2, tensor: 2}"])
    )
    assert [key for key in DERIVED_KEYS if dotted(one.sections())[key] != dotted(split.sections())[key]] == [
        "train.micro_batch"
    ]
    assert split.layout(16).data == 4


def test_a_longer_run_keeps_the_warm_up_and_the_batch_that_it_began_with(tmp_path, config):
    config.write_text(FOUR_KEYS)
    words = [config, "run.device=cpu", "data.valid=0", "optimizer.schedule=constant"]
    found = rates(
        tmp_path / "run", [*words, until(2)], [*words, until(5), "train.steps=900", "data.seq_len=8"]
    )
    assert found == [2.5, 5, 7.5, 10, 10]
    assert column(tmp_path / "run", "first_sample") == [0, 8, 16, 24, 32]


@pytest.mark.parametrize("key", ["model.alpha", "model.beta", "model.norm_eps", "optimizer.eps"])
@pytest.mark.parametrize("value", [1e-200, 1e200])
def test_a_constant_beyond_fp32_is_refused(tmp_path, key, value):
    with pytest.raises(UserError, match=f"{key}.*must be between"):
        train(tmp_path, {key: value})


def test_a_stored_run_goes_on_with_a_constant_that_a_new_run_is_refused(tmp_path):
    settings = {"model.layers": 1, "train.steps": 1}
    folder = Store(train(tmp_path, settings, {"model.beta": 1e-6}).folder).path(1)
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["config"]["model"]["beta"] = manifest["constants"]["decoder"][1] = 1e-7
    del manifest["checksum"]
    (folder / "manifest.json").write_bytes(encode(manifest))
    assert len(train(tmp_path, settings, {"model.beta": 1e-7, "train.steps": 2}).column("loss")) == 2


def test_so_is_an_eps_that_its_multipliers_take_beyond_it(tmp_path):
    with pytest.raises(UserError, match=r"optimizer\.eps=1e-20 scales to .* fp32 cannot hold"):
        train(tmp_path, {"model.beta": 1e-6, "optimizer.eps": 1e-20, "model.residual": "deepnorm-skip"})
