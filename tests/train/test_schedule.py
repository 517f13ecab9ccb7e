import pytest

from megadeep.config.optimizer import OptimizerConfig
from megadeep.optim.lr_schedule import learning_rate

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
