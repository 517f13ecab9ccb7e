"""A run that is stopped and started again is the run that was never stopped."""

import shutil
from unittest import mock

import pytest
import torch

from megadeep.errors import UserError
from tests.ranks import on_ranks
from tests.runs import FEW_PASSES, assert_same_bits, build_phase, column, events, layout, small_config, train

TWENTY = {"train.steps": 20}


@pytest.mark.parametrize(
    ("precision", "split"), [("fp32", layout()), ("bf16", layout()), ("bf16", layout(pipeline=2, data=2))]
)
def test_twenty_steps_equal_ten_and_ten_bit_for_bit(tmp_path, precision, split):
    settings = TWENTY | split | {"train.precision": precision, "train.micro_batch": 3, "train.eval_every": 5}
    unbroken = train(tmp_path / "unbroken", settings)
    train(tmp_path / "broken", settings, {"train.stop_after": 10})
    resumed = train(tmp_path / "broken", settings)
    assert_same_bits(resumed.last, unbroken.last)
    for key in ("step", "loss", "grad_norm", "lr", "tokens"):
        assert resumed.column(key) == unbroken.column(key)
    assert [event["step"] for event in events(resumed.folder, "resume")] == [10]


def test_a_background_save_holds_its_own_step_while_training_goes_on(tmp_path):
    saves = {"checkpoint.every": 3, "checkpoint.keep": 9, "checkpoint.mode": "background"}
    unbroken = train(tmp_path, saves, layout(pipeline=2))
    losses = unbroken.column("loss")
    assert [event["mode"] for event in events(tmp_path, "save")] == ["background"] * 3 + ["stream"]
    for step in (6, 9, 10):
        shutil.rmtree(tmp_path / f"checkpoints/step-{step:08d}")
    resumed = train(tmp_path, saves, layout(pipeline=2))
    assert_same_bits(resumed.last, unbroken.last)
    assert resumed.column("loss") == losses


@pytest.mark.slow
def test_a_run_moves_from_layout_to_layout(tmp_path):
    settings = {"train.steps": 42, "optimizer.lr": 1e-2}
    unbroken = train(tmp_path / "unbroken", settings)
    before = train(tmp_path / "moved", settings, {"train.stop_after": 30})
    assert before.column("loss")[-1] < before.column("loss")[0] - 2
    moves = [
        layout(2, 2, 2) | FEW_PASSES,
        layout(pipeline=3),
        layout(data=3) | {"train.micro_batch": 1},
        layout(),
    ]
    for stop, split in zip((33, 36, 39, None), moves, strict=True):
        after = train(tmp_path / "moved", settings, split, {"train.stop_after": stop})
        assert_same_bits(after.first, before.last)
        before = after
    for key in ("loss", "grad_norm"):
        torch.testing.assert_close(after.column(key), unbroken.column(key), rtol=1e-4, atol=0)


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    return train(tmp_path_factory.mktemp("halfway"), {"train.stop_after": 5})


@pytest.fixture
def folder(tmp_path, halfway):
    return shutil.copytree(halfway.folder, tmp_path / "run")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"))


def test_the_precision_may_change(folder, halfway, finished):
    resumed = train(folder, {"train.precision": "bf16"}, layout(data=2))
    assert_same_bits(resumed.first, halfway.last)
    torch.testing.assert_close(resumed.column("loss"), finished.column("loss"), rtol=2e-2, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        {"optimizer.lr": 1e-2},
        {"optimizer.schedule": "constant"},
        {"optimizer.weight_decay": 5.0},
        {"optimizer.betas": [0.5, 0.5]},
        {"optimizer.norm_rate": 0.1},
        {"train.steps": 14},
        {"train.global_batch": 4},
        {"model.dropout": 0.0},
        {"data.train": [{"path": "builtin:python-docs", "weight": 1.0}, {"path": __file__, "weight": 3.0}]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_applies_and_is_logged(folder, finished, change):
    resumed, ((key, value),) = train(folder, change), change.items()
    assert resumed.column("loss")[:5] == finished.column("loss")[:5]
    assert abs(resumed.column("loss")[9] - finished.column("loss")[9]) > 1e-4
    assert events(folder, "resume")[0]["changes"][key]["to"] == value
    assert f"changed {key}" in resumed.output


def test_a_new_batch_size_goes_on_at_the_next_sample(tmp_path):
    """With frozen weights, two steps of 6 sequences see what one step of 12 would."""
    frozen = {"optimizer.lr": 0, "optimizer.min_lr": 0, "model.dropout": 0, "train.steps": 3}
    whole = train(tmp_path / "whole", frozen).column("loss")
    train(tmp_path / "halved", frozen, {"train.stop_after": 1})
    halved = train(tmp_path / "halved", frozen, {"train.global_batch": 6})
    assert sum(halved.column("loss")[1:]) / 2 == pytest.approx(whole[1], rel=1e-6)
    assert halved.column("tokens") == [192, 288, 384]


@pytest.mark.parametrize(
    "change",
    [
        {"model.layers": 8},
        {"model.hidden": 64},
        {"model.heads": 2},
        {"model.residual": "post-ln"},
        {"model.alpha": 2},
        {"model.tie_embeddings": False},
        {"model.vocab_size": 300},
        {"data.seq_len": 32},  # beyond the learned table
        {"train.steps": 4},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_change_is_refused_by_name_and_touches_nothing(folder, change):
    before = {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"
    }
    with pytest.raises(UserError, match=f"^{next(iter(change))}"):
        train(folder, change)
    assert before == {path: path.read_bytes() for path in before}


def _start_without_an_engine(world, config):
    with mock.patch("megadeep.engine.engine.Engine", side_effect=AssertionError("the model was built")):
        build_phase(world, config)


def test_a_change_is_refused_before_the_model_is_built(folder):
    with pytest.raises(UserError, match=r"^model\.layers"):
        on_ranks(1, _start_without_an_engine, small_config(folder, {"model.layers": 8}))


def test_another_tokenizer_of_the_same_size_is_refused(folder, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<|endoftext|>", *map(str, range(258))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(UserError, match=r"^data\.tokenizer cannot change"):
        train(folder, {"data.tokenizer": tmp_path / "tokenizer.json"})


def test_spelling_out_a_default_is_no_change(folder, finished):
    spelt = {"model.ffn_hidden": 128, "model.kv_heads": 4, "model.norm_eps": 1e-5, "model.vocab_size": 259}
    assert_same_bits(train(folder, spelt).last, finished.last)


def test_init_from_takes_the_weights_alone_and_only_once(tmp_path, folder, halfway):
    settings = {"train.init_from": folder, "run.seed": 5}
    run = train(tmp_path / "new", settings, layout(pipeline=2), {"train.stop_after": 2})
    moments = [name for name in run.first if ".exp_avg" in name]
    assert_same_bits(run.first, halfway.last | {name: torch.zeros_like(run.first[name]) for name in moments})
    shutil.rmtree(folder)
    resumed = train(tmp_path / "new", settings)
    assert_same_bits(resumed.first, run.last)
    assert resumed.column("step") == list(range(1, 11))


def test_branch_from_takes_everything(tmp_path, halfway, finished):
    branch = train(tmp_path, {"train.branch_from": halfway.folder / "checkpoints/step-00000005"})
    assert_same_bits(branch.last, finished.last)
    assert branch.column("loss") == finished.column("loss")[5:]
    assert column(halfway.folder, "step") == [1, 2, 3, 4, 5]


def test_no_steps_saves_the_initial_weights_and_a_finished_run_stays_as_it_is(tmp_path, finished):
    train(tmp_path, {"train.steps": 0})
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000000"]
    assert_same_bits(train(tmp_path).last, finished.last)
    assert train(tmp_path).column("loss") == finished.column("loss")
    assert [event["step"] for event in events(tmp_path, "save")] == [0, 10]
