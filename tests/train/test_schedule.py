import pytest

from megadeep import load_config
from megadeep.config.optimizer import OptimizerConfig
from megadeep.errors import UserError
from megadeep.optim.lr_schedule import learning_rate
from tests.runs import layout, train

STEPS = (1, 5, 10, 35, 60, 105, 110)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.2, 1, 2, 2, 2, 2, 2]),
        ("linear", [0.2, 1, 2, 1.75, 1.5, 1.05, 1]),
        ("cosine", [0.2, 1, 2, 1.853553, 1.5, 1.006156, 1]),
        ("inverse-sqrt", [0.2, 1, 2, 1.069045, 1, 1, 1]),
        ("wsd", [0.2, 1, 2, 2, 2, 1 + 5 / 11, 1]),
    ],
)
def test_schedules(schedule, rates):
    config = OptimizerConfig(lr=2, min_lr=1, warmup_steps=10, schedule=schedule)
    assert [learning_rate(config, step, 110) for step in STEPS] == pytest.approx(rates)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "inverse-sqrt", "wsd"])
def test_runs_shorter_than_their_warm_up_or_without_one(schedule):
    assert learning_rate(OptimizerConfig(lr=2, schedule=schedule), 1, 1) == 2
    assert learning_rate(OptimizerConfig(lr=2, warmup_steps=10, schedule=schedule), 5, 5) == 1


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"decay_steps": 60}, [0.2, 1, 2, 1.5, 1, 1, 1]),
        ({"decay_steps": 210}, [0.2, 1, 2, 1.875, 1.75, 1.525, 1.5]),
        ({"decay_steps": 5}, [0.2, 1, 2, 1, 1, 1, 1]),
        ({"initial_lr": 1}, [1.1, 1.5, 2, 1.75, 1.5, 1.05, 1]),
        ({"warmup_shape": "log"}, [0, 1.39794, 2, 1.75, 1.5, 1.05, 1]),
        (
            {"schedule": "wsd", "decay_share": 1, "decay_shape": "1-sqrt"},
            [0.2, 1, 2, 1.5, 1.292893, 1.025321, 1],
        ),
    ],
    ids=str,
)
def test_the_curves_of_other_trainers(keys, rates):
    config = OptimizerConfig(**{"lr": 2, "min_lr": 1, "warmup_steps": 10, "schedule": "linear"} | keys)
    assert [learning_rate(config, step, 110) for step in STEPS] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.decay_tokens=9", "needs train.tokens"),
        ("optimizer.decay_steps=9 train.tokens=1e6", "needs train.steps"),
        ("optimizer.decay_steps=9 optimizer.schedule=constant", "would have no effect"),
        ("optimizer.decay_shape=cosine", "would have no effect"),
        ("optimizer.initial_lr=1", "is above optimizer.lr"),
        ("optimizer.warmup_shape=log optimizer.warmup_tokens=9 train.tokens=1e6", "counts steps"),
    ],
)
def test_keys_of_a_curve_that_do_not_go_together(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("tiny", overrides.split())


def test_tokens_give_the_schedule_of_as_many_steps(tmp_path):
    shape = {"model.layers": 1, "train.global_batch": 2}
    by_steps = train(tmp_path / "steps", shape)
    by_tokens = train(tmp_path / "tokens", shape, {"train.tokens": 10 * 2 * 16})
    assert by_tokens.column("lr") == pytest.approx(by_steps.column("lr"), rel=1e-12)


@pytest.mark.parametrize(
    "warmup", [{"optimizer.warmup_steps": 2}, {"optimizer.warmup_tokens": 64, "optimizer.warmup_steps": 0}]
)
def test_the_schedule_counts_tokens_through_a_change_of_batch(tmp_path, warmup):
    settings = {"model.layers": 1, "train.global_batch": 2, "train.tokens": 400, "optimizer.lr": 1e-3}
    settings |= {"optimizer.schedule": "linear", "optimizer.min_lr": 0} | warmup
    train(tmp_path, settings, {"train.stop_after": 3})
    run = train(tmp_path, settings, {"train.global_batch": 8}, layout(data=2))
    assert run.column("tokens_read") == [32, 64, 96, 224, 352, 480]
    assert run.column("lr") == pytest.approx([5e-4, 1e-3, *(1e-3 * left / 336 for left in (304, 176, 48, 0))])
    assert len(train(tmp_path, settings, {"train.global_batch": 8}).column("lr")) == 6
    with pytest.raises(UserError, match=r"train\.tokens=300 is before the checkpoint"):
        train(tmp_path, settings, {"train.tokens": 300})


def test_a_length_displaces_an_earlier_one_of_the_other_kind():
    assert load_config("tiny", ["train.tokens=1e9"]).train.steps is None
    assert load_config("tiny", ["train.tokens=1e9", "train.steps=3"]).train.tokens is None
    with pytest.raises(UserError, match="cannot both be set"):
        load_config("tiny", ["train={tokens: 9, steps: 3}"])
