"""Between two steps, no rank waits for a disk, a tracker or gloo."""

import threading

import pytest

import megadeep
from megadeep.errors import RunError
from megadeep.monitor.trackers import Trackers
from megadeep.runtime.backlog import Backlog
from megadeep.train.loop import Loop
from megadeep.train.run_folder import JsonLines, RunFolder
from tests import standin
from tests.gpu.support import BF16, GPU, standin_only
from tests.runs import column, layout, train

QUIET = {"model.layers": 2, "train.steps": 6, "train.micro_batch": 3, "monitor.layers_every": 0}


class Stuck(megadeep.Callback):
    """On rank 0, from step 2 on, a method returns only once step 5 is done."""

    def __init__(self, owner, method):
        self.owner, self.method = owner, method

    def on_step(self, trainer, metrics):
        if trainer.step == 2 and trainer.rank == 0:
            self.freed, self.calls, method = threading.Event(), [], getattr(self.owner, self.method)

            def stuck(*arguments):
                self.calls.append(arguments)
                assert self.freed.wait(60), "the steps waited for it"
                return method(*arguments)

            setattr(self.owner, self.method, stuck)
        if trainer.step == 5 and trainer.rank == 0:
            assert len(self.calls) == 1
            self.freed.set()


@pytest.mark.parametrize(
    ("owner", "method", "settings"),
    [
        (JsonLines, "append", {}),
        (RunFolder, "look", {}),
        pytest.param(Trackers, "log", {"monitor.tensorboard": True}, marks=pytest.mark.slow),
    ],
)
def test_steps_go_on_while_rank_0_is_stuck_in_its_logging(tmp_path, owner, method, settings):
    train(tmp_path, QUIET, layout(pipeline=2), settings, callbacks=[Stuck(owner, method)])
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]


def test_a_backlog_keeps_its_order_and_raises_a_failure_later():
    def fail():
        raise RunError("the disk is full")

    backlog, done = Backlog("test"), []
    for number in range(100):
        backlog.add(done.append, number)
    backlog.add(fail)
    backlog.settle(60)
    assert done == list(range(100))
    with pytest.raises(RunError, match="the disk is full"):
        backlog.add(done.append, 100)
    backlog.close()


def _watch_steps_3_and_4(trainer):
    """From the start of one step to the start of another, with the built-in callbacks alone."""
    take_step, counting = Loop._step, standin.counted()

    def watched(loop):
        if trainer.step == 2:
            trainer.counts = counting.__enter__()
        if trainer.step == 4:
            counting.__exit__(None, None, None)
            assert trainer.counts["nccl"] and not trainer.counts["gloo"]
            assert 0 < trainer.counts["sync"].total() <= 2 * 2, trainer.counts["sync"]
        return take_step(loop)

    Loop._step = watched


@standin_only
@pytest.mark.slow
def test_a_step_on_gpus_has_two_synchronisations_and_no_gloo(tmp_path):
    train(tmp_path, QUIET, GPU, BF16, layout(pipeline=2, data=2), before=_watch_steps_3_and_4)
    assert column(tmp_path, "step") == [1, 2, 3, 4, 5, 6]
