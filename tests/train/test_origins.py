"""Where a run's weights come from, and which of its files stay."""

import shutil

import pytest
import torch

import megadeep
from benchmarks.runs import PUBLISHED
from megadeep.checkpoint.store import Store
from megadeep.errors import UserError
from tests.commands import call
from tests.data.support import bpe_files
from tests.gpu.support import GPU
from tests.runs import assert_same_bits, column, in_a_process, layout, train

SHORT = {
    "model.layers": 2,
    "model.dropout": 0,
    "train.steps": 4,
    "train.micro_batch": 6,
    "checkpoint.every": 1,
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return train(folder / "run", SHORT, {"data.tokenizer": bpe_files(folder), "checkpoint.keep": 2})


@pytest.fixture(params=["import", "grow", "average"])
def made(request, tmp_path, capsys, base):
    """A folder that one of the three commands has made, whose source is gone."""
    source, out = shutil.copytree(base.folder, tmp_path / "source"), tmp_path / "made"
    assert call(capsys, "export", source, source / "hf", "--format", "hf")[0] == 0
    words = {
        "import": ["import", source / "hf", out, "train.global_batch=2", "data.valid_samples=2"],
        "grow": ["grow", source, out, "--layers", 3],
        "average": ["average", *source.glob("checkpoints/*"), "--out", out],
    }
    assert call(capsys, *words[request.param])[0] == 0
    shutil.rmtree(source)
    return out


def _fit(config, *overrides):
    megadeep.Trainer(megadeep.load_config(config, [str(each) for each in overrides])).fit()


def fit(config, *overrides):
    in_a_process(_fit, config, "run.device=cpu", *overrides)


def weights(place):
    return megadeep.load(place).named_weights()


def test_any_run_from_its_config_starts_from_its_weights_wherever_it_lies(tmp_path, made):
    wanted, first = weights(made), Store(made).steps()[0]
    fit(made / "config.yaml", "train.steps=10", "checkpoint.every=1", "checkpoint.keep=1")
    assert Store(made).steps() == [10, first]
    moved = made.rename(tmp_path / "moved")
    (tmp_path / "mine.yaml").write_text("extends: moved/config.yaml")
    for name, config in {"again": moved / "config.yaml", "extended": tmp_path / "mine.yaml"}.items():
        fit(config, f"run.dir={tmp_path / name}", "train.steps=0")
        assert_same_bits(weights(tmp_path / name), wanted)
        first_line = (tmp_path / name / "logs/rank-0.log").read_text().splitlines()[0]
        assert f"starting a new run at step 0, taking the weights from {moved}/checkpoints" in first_line
    fit(moved / "config.yaml", "train.steps=11")
    assert column(moved, "step")[-2:] == [10, 11]
    fit(moved.rename(tmp_path / "far") / "config.yaml", f"run.dir={tmp_path / 'again'}", "train.steps=1")
    assert column(tmp_path / "again", "step") == [1]


@pytest.mark.slow
def test_it_comes_back_from_its_mirror_with_its_first_weights_and_its_tokenizer(tmp_path, made):
    wanted = weights(made)
    fit(
        made / "config.yaml",
        f"checkpoint.mirror={tmp_path / 'mirror'}",
        "train.steps=8",
        "train.stop_after=6",
    )
    shutil.rmtree(made)
    fit(tmp_path / "mirror/config.yaml", "train.stop_after=null")
    assert column(made, "step")[-4:] == [5, 6, 7, 8]
    fit(made / "config.yaml", f"run.dir={tmp_path / 'next'}", "checkpoint.mirror=null", "train.steps=0")
    assert_same_bits(weights(tmp_path / "next"), wanted)


@pytest.mark.slow
def test_a_split_run_on_gpus_starts_from_them_too(tmp_path, capsys, base):
    call(capsys, "grow", base.folder, tmp_path / "grown", "--layers", 7)
    settings = {"train.steps": 1, "model.dropout": 0}, GPU, layout(1, 2, 2)
    first = train(tmp_path / "run", *settings, base=tmp_path / "grown/config.yaml").first
    assert_same_bits({name: first[name] for name in weights(tmp_path / "grown")}, weights(tmp_path / "grown"))


def test_a_config_whose_weights_are_gone_is_refused(tmp_path, capsys, base):
    call(capsys, "grow", base.folder, tmp_path / "grown", "--layers", 3)
    shutil.rmtree(tmp_path / "grown/checkpoints")
    with pytest.raises(UserError, match=r"^train\.init_from: .* is not a folder"):
        fit(tmp_path / "grown/config.yaml")


def test_the_first_line_says_how_a_run_starts(tmp_path):
    lines = [train(tmp_path, SHORT, {"train.steps": steps}).output.splitlines()[0] for steps in (1, 2)]
    lines.append(train(tmp_path / "branch", SHORT, {"train.branch_from": tmp_path}).output.splitlines()[0])
    assert lines == [
        "starting a new run with new weights, from run.seed=0",
        f"resuming from {tmp_path}/checkpoints/step-00000001",
        f"starting a new run at step 2, branching from {tmp_path}/checkpoints/step-00000002",
    ]


@pytest.mark.parametrize("key", ["train.init_from", "train.branch_from"])
def test_weights_that_a_resume_would_ignore_are_refused(tmp_path, key):
    train(tmp_path, SHORT, {"train.stop_after": 2})
    with pytest.raises(UserError, match=f"^{key}=.* would have no effect"):
        train(tmp_path, SHORT, {key: Store(tmp_path).path(1)})


def test_the_end_of_each_phase_is_kept_here_and_in_the_mirror(tmp_path):
    phases = [{"after_step": 3, "set": {"optimizer.lr": 1e-3}}]
    settings = SHORT | {"checkpoint.keep": 1, "checkpoint.mirror": tmp_path / "mirror", "train.steps": 12}
    train(tmp_path / "run", settings, layout(2), {"phases": phases, "train.stop_after": 5})
    added = {"phases": [*phases, {"after_step": 5, "set": {"optimizer.lr": 2e-3}}]}
    train(tmp_path / "run", settings, added, {"train.steps": 8})
    train(tmp_path / "run", settings, added)
    assert Store(tmp_path / "run").steps() == Store(tmp_path / "mirror").steps() == [12, 8, 5, 3]


def test_pruning_leaves_what_the_run_did_not_write(tmp_path, base):
    store, folder = Store(tmp_path), tmp_path / "checkpoints"
    train(tmp_path, SHORT, {"train.steps": 9, "train.stop_after": 5, "checkpoint.keep": 1})
    shutil.copytree(Store(base.folder).path(3), store.path(3))
    mine = [store.path(5) / "scores.json", store.path(7) / "model.pt", folder / ".incomplete-mine/a"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    train(tmp_path, SHORT, {"train.steps": 9, "checkpoint.keep": 1})
    assert (store.steps(), [path.read_text() for path in mine]) == ([9, 3], ["mine"] * 3)
    assert [path.name for path in store.path(5).iterdir()] == ["scores.json"]


def test_a_folder_that_holds_anothers_checkpoints_or_logs_is_refused(tmp_path, base):
    train(tmp_path / "a", SHORT, {"train.stop_after": 1})
    (tmp_path / "b").mkdir()
    (tmp_path / "b/checkpoints").symlink_to(tmp_path / "a/checkpoints")
    with pytest.raises(UserError, match="is also the checkpoints folder of the run in"):
        train(tmp_path / "b", SHORT)
    shutil.copytree(Store(base.folder).path(3), Store(tmp_path / "a").path(3))
    with pytest.raises(UserError, match="step-00000003 was saved by another run"):
        train(tmp_path / "a", SHORT)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(UserError, match=r"holds a metrics\.jsonl that is not megadeep's"):
        train(tmp_path, SHORT)


@pytest.mark.parametrize("place", ["train.callbacks", "phases"])
def test_a_checkpoints_callbacks_need_trust_before_a_config_takes_them_over(tmp_path, capsys, place):
    named = ["tests.train.parts:Counter"]
    settings = {place: named if place != "phases" else [{"after_step": 3, "set": {"train.callbacks": named}}]}
    run = train(tmp_path / "run", SHORT, settings, {"train.stop_after": 2}).folder
    grow, average = (
        ["grow", run, tmp_path / "grown", "--layers", 3],
        ["average", run, run, "--out", tmp_path / "mean"],
    )
    for words in (grow, average):
        status, _, err = call(capsys, *words)
        assert (status, "parts:Counter" in err, "--trust-code" in err) == (2, True, True)
        assert call(capsys, *words, "--trust-code")[0] == 0


def _under_other_defaults(folder, dtype):
    torch.set_default_dtype(dtype)
    torch.set_default_device("meta")
    words = ["model.layers=2", "train.steps=3", "data.valid_samples=4", "run.device=cpu", f"run.dir={folder}"]
    for config, name in ((PUBLISHED, "published"), ("tiny", "tiny")):
        with torch.autocast("cpu"), torch.inference_mode():
            megadeep.Trainer(megadeep.load_config(config, [*words, f"run.dir={folder / name}"])).fit()
    models = [
        megadeep.load(megadeep.save(megadeep.load(each), f"{each}-saved"))
        for each in sorted(folder.iterdir())
    ]
    logits = [model(torch.tensor([[5, 9, 2]], device="cpu")).detach() for model in models]
    assert (torch.get_default_dtype(), torch.get_default_device().type) == (dtype, "meta")
    return [each.tolist() for each in logits]


def _under_torchs_own_defaults(folder):
    words = ["model.layers=2", "train.steps=3", "data.valid_samples=4", "run.device=cpu"]
    runs = [
        megadeep.Trainer(megadeep.load_config(each, [*words, f"run.dir={folder / str(n)}"])).fit()
        for n, each in enumerate([PUBLISHED, "tiny"])
    ]
    return [megadeep.load(run.checkpoint)(torch.tensor([[5, 9, 2]])).tolist() for run in runs]


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_torchs_default_dtype_and_device_change_nothing(tmp_path, dtype):
    found = in_a_process(_under_other_defaults, tmp_path / "other", dtype)
    assert found == in_a_process(_under_torchs_own_defaults, tmp_path / "own")
