"""A slip in a user's callback or dataset costs no trained step, and their dataset is read by one thread."""

import threading
import time

import numpy as np
import pytest

import megadeep
from megadeep.checkpoint.store import Store
from tests.gpu.support import GPU, as_launched
from tests.runs import assert_same_bits, column, events, in_a_process, layout, small_config, train

SHORT = {"model.layers": 2, "train.steps": 6, "train.micro_batch": 3, "train.eval_every": 3}
ITEMS = [[(row * 7 + place) % 200 for place in range(17)] for row in range(200)]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), SHORT)


class Slips(megadeep.Callback):
    """From step 3 on, one hook fails on one rank."""

    def __init__(self, hook, rank=0):
        self.hook, self.rank, self.is_due, self.has_exited = hook, rank, False, False

    def slip(self, hook, trainer=None):
        self.is_due = self.is_due or (trainer is not None and (trainer.rank, trainer.step) == (self.rank, 3))
        if self.is_due and hook == self.hook:
            raise KeyError("val_loss")

    def before_step(self, trainer):
        self.slip("before_step", trainer)

    def on_eval(self, trainer, metrics):
        self.slip("on_eval", trainer)

    def on_step(self, trainer, metrics):
        self.slip("on_step", trainer)
        if trainer.step == 3:
            trainer.save()

    def before_save(self, trainer):
        self.slip("before_save")

    def on_save(self, trainer, checkpoint):
        self.slip("on_save")

    def state_dict(self):
        self.slip("state_dict")
        return {}

    def kept_checkpoints(self):
        self.slip("kept_checkpoints")
        return ()

    def on_exit(self, trainer):
        self.has_exited = True


def _fit_and_fail(config, callback):
    with pytest.raises(KeyError, match="val_loss") as raised:
        megadeep.Trainer(config, [callback]).fit()
    return raised.value.__notes__, callback.has_exited


@pytest.mark.parametrize(
    "hook", ["before_step", "on_eval", "on_step", "before_save", "on_save", "state_dict", "kept_checkpoints"]
)
def test_the_steps_are_saved_before_the_exception_comes_out(tmp_path, unbroken, hook):
    config = small_config(tmp_path, SHORT, {"checkpoint.mode": "stream"})
    notes, has_exited = in_a_process(_fit_and_fail, config, Slips(hook))
    assert (notes, has_exited) == ([f"The steps so far are saved in {Store(tmp_path).path(3)}"], True)
    assert (column(tmp_path, "step"), events(tmp_path, "end")) == ([1, 2, 3], [])
    assert_same_bits(train(tmp_path, SHORT).last, unbroken.last)


def _fit(config, *callbacks):
    megadeep.Trainer(config, callbacks).fit()


@pytest.mark.parametrize("device", [{}, pytest.param(GPU, marks=pytest.mark.slow)], ids=["cpu", "gpu"])
@pytest.mark.parametrize("hook", ["before_step", "on_eval"])
def test_one_ranks_slip_is_saved_by_all(tmp_path, unbroken, device, hook):
    config = small_config(
        tmp_path / "run", SHORT, device, layout(1, 2, 2), {"checkpoint.mirror": tmp_path / "m"}
    )
    statuses, _, err = as_launched(tmp_path, 4, _fit, config, Slips(hook, rank=3), device=config.run.device)
    assert (statuses, "rank 3 on" in err, "KeyError: 'val_loss'" in err) == ([1] * 4, True, True)
    assert Store(tmp_path / "run").steps() == Store(tmp_path / "m").steps() == [3]
    assert train(tmp_path / "run", SHORT).column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-4)


class SlipsBeforeItsCollective(megadeep.Callback):
    def on_step(self, trainer, metrics):
        import torch.distributed as dist

        assert trainer.rank == 0, "a slip"
        dist.barrier()


@pytest.mark.slow
def test_ranks_that_wait_for_the_failed_one_do_not_hang(tmp_path):
    config = small_config(tmp_path / "run", SHORT, layout(data=2), {"run.silence_seconds": 5})
    statuses, _, err = as_launched(tmp_path, 2, _fit, config, SlipsBeforeItsCollective(), device="cpu")
    assert (statuses, "AssertionError: a slip" in err) == ([1, 1], True)


class AddsAnArray(megadeep.Callback):
    def on_eval(self, trainer, metrics):
        metrics["histogram"] = np.arange(3)


def test_a_metric_that_cannot_be_logged_costs_neither_the_step_nor_its_line(tmp_path):
    with pytest.raises(megadeep.UserError, match=r"(?s)'histogram' is none.*saved in .*step-00000006"):
        train(tmp_path, SHORT, {"train.eval_every": 0}, callbacks=[AddsAnArray()])
    assert (Store(tmp_path).steps(), len(column(tmp_path, "loss"))) == ([6], 6)


class Shelf:
    """A dataset that notices a second reader. Once it is broken, reading ahead fails."""

    def __init__(self):
        self.reading, self.clashes, self.is_broken = threading.Lock(), 0, False

    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, number):
        if self.is_broken and threading.current_thread() is not threading.main_thread():
            raise OSError("a torn item")
        if self.reading.acquire(blocking=False):
            time.sleep(0.001)
            self.reading.release()
        else:
            self.clashes += 1
        return ITEMS[number]


class ReadsToo(megadeep.Callback):
    def __init__(self, shelf, breaks_at=None):
        self.shelf, self.breaks_at = shelf, breaks_at

    def on_step(self, trainer, metrics):
        for number in range(5):
            self.shelf[number]
        trainer.evaluate(range(4))
        self.shelf.is_broken |= trainer.step == self.breaks_at
        metrics["clashes"] = self.shelf.clashes


def test_a_dataset_object_is_never_read_by_two_threads_at_once(tmp_path):
    settings = {"train.eval_every": 1, "checkpoint.every": 1, "data.valid": 0.1, "train.micro_batch": 12}
    settings |= {"phases": [{"after_step": 3, "set": {"optimizer.lr": 1e-3}}]}
    in_a_process(_fit_on_a_shelf, small_config(tmp_path, SHORT, settings), None)
    assert column(tmp_path, "clashes") == [0] * 6


def _fit_on_a_shelf(config, breaks_at):
    shelf = Shelf()
    megadeep.Trainer(config, [ReadsToo(shelf, breaks_at)], shelf).fit()


def test_a_dataset_that_fails_costs_no_step_either(tmp_path):
    with pytest.raises(OSError, match="a torn item"):
        in_a_process(_fit_on_a_shelf, small_config(tmp_path, SHORT), 1)
    assert Store(tmp_path).steps() == [3] == column(tmp_path, "step")[-1:]


class Vanishes(megadeep.Callback):
    """A dataset of which one rank can read nothing after a step, as if its disk had gone."""

    def __init__(self, step, rank=0):
        self.due, self.is_gone = (step, rank), False

    def __len__(self):
        return len(ITEMS)

    def __getitem__(self, number):
        if self.is_gone:
            raise OSError("the disk has gone")
        return ITEMS[number]

    def on_step(self, trainer, metrics):
        self.is_gone |= (trainer.step, trainer.rank) == self.due


def _fit_on(config, dataset):
    megadeep.Trainer(config, [dataset], dataset).fit()


@pytest.mark.parametrize(("step", "saved"), [(1, 3), (2, 3), (3, 5), (5, 6), (6, 6)])
def test_nor_does_one_that_validation_or_the_last_save_cannot_read(tmp_path, step, saved):
    config = small_config(tmp_path / "run", SHORT, {"data.valid": 0.1})
    with pytest.raises(OSError, match="the disk has gone"):
        in_a_process(_fit_on, config, Vanishes(step))
    assert Store(tmp_path / "run").steps() == [saved] == column(tmp_path / "run", "step")[-1:]
    resumed, whole = (
        train(tmp_path / name, SHORT, {"data.valid": 0.1}, dataset=ITEMS) for name in ("run", "whole")
    )
    assert resumed.column("loss") == whole.column("loss")


@pytest.mark.parametrize("device", [{}, pytest.param(GPU, marks=pytest.mark.slow)], ids=["cpu", "gpu"])
def test_all_ranks_save_if_one_cannot_read_its_validation_data(tmp_path, device):
    config = small_config(tmp_path / "run", SHORT, {"data.valid": 0.1}, device, layout(2, 2))
    statuses, _, err = as_launched(tmp_path, 4, _fit_on, config, Vanishes(2, 3), device=config.run.device)
    assert (statuses, "the disk has gone" in err, Store(tmp_path / "run").steps()) == ([1] * 4, True, [3])


class GoesBackTooFar(megadeep.Callback):
    def on_step(self, trainer, metrics):
        if trainer.step == 3:
            trainer.roll_back(2)


def test_a_rollback_to_nowhere_saves_the_present_step(tmp_path):
    with pytest.raises(megadeep.RunError, match="nothing to roll back to"):
        train(tmp_path, SHORT, callbacks=[GoesBackTooFar()])
    assert Store(tmp_path).steps() == [3]
