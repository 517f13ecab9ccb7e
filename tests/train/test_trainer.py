"""`megadeep.Trainer`, as programs call it."""

import gc
import io
import os
import signal
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from pathlib import Path

import psutil
import pytest
import torch

import megadeep
from benchmarks.ports import free_port
from tests.commands import run
from tests.runs import column, events, in_a_process, layout, lines, small_config, train
from tests.train.parts import At, Counter, Diary, SavesAgain, divide_by_zero, greet

SHORT = {"model.layers": 2, "train.steps": 4, "train.micro_batch": 6}
EXAMPLE = Path(__file__).parents[2] / "examples/own_parts.py"


def process_state():
    return {
        "streams": (sys.stdout, sys.stderr, os.fstat(1).st_ino, os.fstat(2).st_ino),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": {thread.name for thread in threading.enumerate()},
        "torch threads": torch.get_num_threads(),
        "excepthook": sys.excepthook,
        "environment": dict(os.environ),
        "process group": torch.distributed.is_initialized(),
    }


def _fit_three_times(folder):
    """With a stream that has no descriptor, as in a notebook; the last time outside the main thread."""
    with redirect_stdout(screen := io.StringIO()):
        before, config = process_state(), small_config(folder, SHORT)
        with pytest.raises(ZeroDivisionError):
            megadeep.Trainer(config, [At(1, divide_by_zero)]).fit()
        assert process_state() == before
        stopped = megadeep.Trainer(config, [At(2, greet), At(2, megadeep.Trainer.stop)]).fit()
        assert process_state() == before
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(megadeep.Trainer(config).fit).result()
        with pytest.raises(megadeep.UserError, match=r"^model\.layers cannot change"):
            megadeep.Trainer(small_config(folder, SHORT, {"model.layers": 3})).fit()
        assert process_state() == before
    return stopped, done, screen.getvalue()


def test_it_runs_repeatedly_in_one_process_raises_and_gives_everything_back(tmp_path):
    stopped, done, screen = in_a_process(_fit_three_times, tmp_path / "run")
    logged = lines(tmp_path / "run/metrics.jsonl")
    assert stopped == (2, tmp_path / "run/checkpoints/step-00000002", logged[1], "a callback")
    assert done == (4, tmp_path / "run/checkpoints/step-00000004", logged[3], None)
    assert column(tmp_path / "run", "loss") == train(tmp_path / "unbroken", SHORT).column("loss")
    assert "hello from a callback" in screen and "done: all 4 steps" in screen
    assert "DeepSpeed" not in screen and "Logging error" not in (tmp_path / "run/logs/rank-0.log").read_text()


def _what_fits_leave(folder):
    """After each fit: whether its model is alive, and the open files and native threads."""
    left, process = [], psutil.Process()
    for number, callbacks in enumerate([[], [At(1, divide_by_zero)], [], []]):
        trainer = megadeep.Trainer(small_config(folder / str(number), SHORT, {"train.steps": 1}), callbacks)
        with suppress(ZeroDivisionError):
            trainer.fit()
        model = weakref.ref(trainer.model)
        del trainer
        gc.collect()
        left.append((model() is not None, process.num_fds(), process.num_threads()))
    return left


def test_a_sweep_in_one_process_leaks_no_model_file_or_thread(tmp_path):
    left = in_a_process(_what_fits_leave, tmp_path)
    assert not any(alive for alive, *_ in left)
    assert all(last <= first for first, last in zip(left[0], left[-1], strict=True))


def _fit_again_after_an_exception(folder):
    counter, failing = Counter(), At(3, divide_by_zero)
    trainer = megadeep.Trainer(small_config(folder, SHORT), [counter, failing])
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    failing.place = None
    with torch.no_grad():
        trainer.fit()
    return counter.steps


def test_a_second_fit_goes_on_from_the_step_at_which_a_callback_failed(tmp_path):
    assert in_a_process(_fit_again_after_an_exception, tmp_path) == [1, 2, 3, 4]


def test_one_rank_may_ask_for_a_save_from_on_save(tmp_path):
    settings = SHORT | layout(data=2) | {"checkpoint.mode": "stream"}
    train(tmp_path, settings, callbacks=[At(1, megadeep.Trainer.save), SavesAgain()])
    assert [event["step"] for event in events(tmp_path, "save")] == [1, 2, 3, 4]


class Spoils(Counter):
    def on_step(self, trainer, metrics):
        self.steps = [torch.zeros(2)]


def test_a_state_that_cannot_be_saved_does_not_cost_the_weights(tmp_path):
    assert (
        "'steps' is none: it holds a Tensor; this checkpoint is saved without"
        in train(tmp_path, SHORT, callbacks=[Spoils()]).output
    )
    assert (tmp_path / "checkpoints/step-00000004").exists()


def test_every_rank_gets_the_logged_line_and_any_rank_saves_or_stops_all(tmp_path):
    requests = [At(1, megadeep.Trainer.save, rank=2), At(3, megadeep.Trainer.stop, rank=3)]
    train(tmp_path, SHORT, layout(2, 2), {"train.eval_every": 2}, callbacks=[Diary(), *requests])
    logged, diaries = (
        lines(tmp_path / "metrics.jsonl"),
        [lines(tmp_path / f"diary-{rank}") for rank in range(4)],
    )
    assert diaries[1:] == diaries[:-1]
    saves = [entry[1:] for entry in diaries[0] if entry[0] == "save"]
    assert saves == [["step-00000001", True], ["step-00000003", True]]
    assert [entry for entry in diaries[0] if entry[0] != "save"] == [
        ["start", 0],
        ["step", logged[0]],
        ["eval", logged[1]["valid_loss"]],
        ["step", logged[1]],
        ["step", logged[2]],
        ["end", 3],
    ]
    assert [(event["step"], event["reason"]) for event in events(tmp_path, "stop")] == [(3, "a callback")]


def test_a_callbacks_state_resumes_on_another_layout_and_outlasts_a_start_without_it(tmp_path):
    named = {"train.callbacks": ["tests.train.parts:Counter"]}
    train(tmp_path, SHORT, named, {"train.stop_after": 2})
    assert "the run had a callback Counter" in train(tmp_path, SHORT, {"train.stop_after": 3}).output
    train(tmp_path, SHORT, layout(pipeline=2), callbacks=[Counter()])
    assert [line.get("counted") for line in lines(tmp_path / "metrics.jsonl")] == [1, 2, None, 3]


class HoldsATensor(megadeep.Callback):
    def state_dict(self):
        return {"best": torch.zeros(2)}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["tests.train.test_trainer:HoldsATensor"], "HoldsATensor.state_dict.* JSON values"),
        (["tests.train.absent:Counter"], "cannot import tests.train.absent:Counter"),
        (["tests.train.parts:At"], "must take no arguments"),
        (["os:getcwd"], "not a subclass of megadeep.Callback"),
    ],
)
def test_an_unusable_callback_is_refused_before_any_work(tmp_path, names, message):
    with pytest.raises(megadeep.UserError, match=message):
        train(tmp_path / "run", {"train.callbacks": names})
    assert not (tmp_path / "run").exists()


def test_wrong_arguments_are_named(tmp_path):
    with pytest.raises(TypeError, match="load_config"):
        megadeep.Trainer("tiny")
    with pytest.raises(TypeError, match="instances"):
        megadeep.Trainer(small_config(tmp_path), [Counter])


@pytest.mark.parametrize("where", ["__main__", "a function"])
def test_ranks_of_its_own_need_callbacks_that_they_can_import(tmp_path, where):
    class Local(megadeep.Callback):
        pass

    kind = type("Watch", (megadeep.Callback,), {"__module__": where}) if where == "__main__" else Local
    with pytest.raises(megadeep.UserError, match=r"(Watch|Local).*torchrun --nproc-per-node 2"):
        megadeep.Trainer(small_config(tmp_path / "run", layout(data=2)), [kind()]).fit()
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_it_starts_its_own_ranks_and_brings_back_their_result_or_their_failure(tmp_path):
    config, counter = small_config(tmp_path, SHORT, layout(pipeline=2)), Counter()
    with pytest.raises(megadeep.RunError, match=r"(?s)rank 1 on .*ZeroDivisionError"):
        megadeep.Trainer(config, [At(2, divide_by_zero, rank=1)]).fit()
    result = megadeep.Trainer(config, [counter]).fit()
    assert (result.step, result.metrics["counted"], counter.steps) == (4, 2, [3, 4])


def torchrun(ranks):
    return ["torchrun", f"--nproc-per-node={ranks}", f"--master-port={free_port()}"]


@pytest.mark.slow
def test_a_script_with_its_own_layer_dataset_and_callback_resumes_across_layouts(tmp_path):
    def script(launcher, folder, *overrides):
        words = [f"run.dir={tmp_path / folder}", "run.device=cpu", *overrides]
        status, out, err = run(*launcher, EXAMPLE, *words, env={"DS_ACCELERATOR": "cpu"})
        assert status == 0, err
        return out

    script([sys.executable], "one")
    script(torchrun(4), "moved", "parallel.tensor=2", "parallel.pipeline=2", "train.stop_after=5")
    assert "resuming" in script([sys.executable], "moved")
    assert len(column(tmp_path / "one", "loss")) > 5
    for key in ("loss", "grad_norm", "best"):
        assert column(tmp_path / "moved", key) == pytest.approx(column(tmp_path / "one", key), rel=1e-4)


TWICE = """import sys, megadeep
from tests.train.parts import At, divide_by_zero
small = ["model.layers=2", "run.device=cpu", "train.steps=2", "data.valid=0"]
try:
    megadeep.Trainer(megadeep.load_config("tiny", [*small, "data.train=absent"])).fit()
except megadeep.UserError as error:
    print(f"caught: {error}", flush=True)
step = megadeep.Trainer(megadeep.load_config("tiny", [*small, "run.dir=a"])).fit().step
print(f"{step} steps\\n", end="", flush=True)  # One write, as the ranks share an unbuffered output.
megadeep.Trainer(megadeep.load_config("tiny", [*small, "run.dir=b"]), [At(1, divide_by_zero, rank=1)]).fit()
"""


@pytest.mark.slow
def test_a_script_under_deepspeed_trains_again_after_a_mistake_and_ends_on_one_ranks_exception(tmp_path):
    (tmp_path / "script.py").write_text(TWICE)
    launcher = ["deepspeed", "--num_accelerators", 2, "--master_port", free_port(), "script.py"]
    status, out, err = run(
        *launcher, cwd=tmp_path, env={"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(EXAMPLE.parents[1])}
    )
    assert (out.count("caught: data.train"), out.count("2 steps\n")) == (2, 2), err
    assert status == 1 and "rank 1 on" in err and "ZeroDivisionError" in err
