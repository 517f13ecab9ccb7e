"""Whole jobs under real launchers, as users start and stop them."""

import os
import pty
import signal
from contextlib import suppress

import psutil
import pytest
import torch

from benchmarks.ports import free_port
from benchmarks.runs import PUBLISHED
from megadeep import load_config
from tests.commands import MEGADEEP, logged_steps, ranks_of, run, started, wait_until
from tests.runs import FEW_PASSES, column, events, overrides, small_config, train

pytestmark = pytest.mark.slow

ENDLESS = {"parallel.pipeline": 2, "train.steps": 10**6}
ON_CPU = {"DS_ACCELERATOR": "cpu"}


def deepspeed(ranks):
    return ["deepspeed", "--num_accelerators", ranks, "--master_port", free_port(), "--module", "megadeep"]


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/*"))


def test_ranks_under_the_deepspeed_launcher_speak_once_and_log_the_losses_of_one_process(tmp_path):
    folder, settings = tmp_path / "a run", FEW_PASSES | {"train.steps": 4}
    split = settings | {"parallel.pipeline": 2, "train.callbacks": ["tests.train.parts:Chatty"]}
    (old := tmp_path / "ds_config.json").write_text(
        '{"train_micro_batch_size_per_gpu": 6, "gradient_accumulation_steps": 2, "gradient_clipping": "auto"}'
    )
    words = [word for word in overrides(folder, split) if "_batch=" not in word]
    words += ["--deepspeed", "--deepspeed_config", old]
    status, out, err = run(*deepspeed(2), "train", PUBLISHED, *words, env=ON_CPU)
    assert status == 0 and err.count("6 × 2 pass(es) × 1 data rank(s) = 12") == 1, err
    single = train(tmp_path / "one", settings)
    torch.testing.assert_close(column(folder, "loss"), single.column("loss"), rtol=1e-4, atol=0)

    for message in (
        "stage 0: decoder layers 0-3, α 1.934336, β 0.365555",
        "stage 1: decoder layers 4-6",
        "step 4/4",
    ):
        assert out.count(message) == 1
    assert "chatter" not in out + err and out.count("hello from a callback") == 2
    assert "chatter" in (folder / "logs/rank-1.log").read_text()
    assert len(list(folder.glob("logs/rank-*.log"))) == 2
    (start,) = events(folder, "start")
    assert (start["ranks"], start["kernels"], start["stages"][1]["layers"]) == (2, "native", [4, 6])
    assert load_config(str(folder / "config.yaml")) == small_config(folder, split)


def test_torchrun_works_and_its_ranks_end_with_it(tmp_path):
    def command(steps):
        launcher = ["torchrun", "--nproc-per-node=2", f"--master-port={free_port()}", "-m", "megadeep"]
        return [*launcher, "train", PUBLISHED, *overrides(tmp_path, {"train.steps": steps})]

    with started(*command(10**6)) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        job.kill()
        job.communicate(timeout=20)  # The pipes close when the last rank has ended.
    status, _, err = run(*command(2))
    assert status == 0, err
    assert events(tmp_path, "start")[-1]["layout"] == {"tensor": 1, "pipeline": 1, "data": 2}


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    command = [*MEGADEEP, "train", PUBLISHED, *overrides(tmp_path / "[red]x", {"train.steps": 3})]
    with started(*command, stdout=theirs, stderr=theirs, env={"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        with suppress(OSError):  # The other end has closed, and all that it wrote has been read.
            while part := os.read(ours, 1 << 16):
                shown += part
        process.wait()
    os.close(ours)
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "3/3", "tokens/s", "left", "[red]x"))


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"model.layrs": 3}, "model.layers"),
        ({"model.heads": 5}, "model.heads"),
        ({"train.global_batch": 7}, "train.global_batch"),
        ({"parallel.pipeline": 8}, "parallel.pipeline"),
        ({"data.train": "absent.txt"}, "absent.txt"),
        ({"data.train": "short.txt"}, "short.txt"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_message_before_any_rank_starts(tmp_path, mistake, named):
    (tmp_path / "short.txt").write_text("Too short.")
    words = overrides("run", {"parallel.pipeline": 2}, mistake)
    status, out, err = run(*MEGADEEP, "train", PUBLISHED, *words, cwd=tmp_path)
    assert (status, out, err.count("\n"), named in err) == (2, "", 1, True)
    assert not (tmp_path / "run").exists()


def test_a_mistake_under_a_launcher_is_one_message_too(tmp_path):
    status, out, err = run(
        *deepspeed(2), "train", PUBLISHED, *overrides(tmp_path, {"model.layrs": 3}), env=ON_CPU
    )
    assert (status, (out + err).count("unknown key"), "Traceback" in err) == (2, 1, False)


@pytest.mark.parametrize("how", ["SIGTERM to the command", "Ctrl-C"])
def test_a_signal_saves_and_exits_0(tmp_path, how):
    through_a_pipe = [
        "bash",
        "-c",
        'exec "$1" -m megadeep train <(cat benchmarks/published.yaml) "${@:2}"',
        "-",
        MEGADEEP[0],
    ]
    with started(*through_a_pipe, *overrides(tmp_path, ENDLESS)) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        os.killpg(job.pid, signal.SIGINT) if how == "Ctrl-C" else job.terminate()
        out, err = job.communicate(timeout=60)
    assert (job.returncode, err, out.count("stopped at step")) == (0, "", 1)
    assert checkpoints(tmp_path) == [logged_steps(tmp_path)]


def test_a_signal_during_start_up_is_not_lost(tmp_path):
    (tmp_path / "tokenize.py").write_text("raise SystemExit('a script of the user was imported')")
    with started("megadeep", "train", PUBLISHED, *overrides(tmp_path, ENDLESS), cwd=tmp_path) as job:
        wait_until(lambda: psutil.Process(job.pid).children(), job)
        job.terminate()
        job.communicate(timeout=200)
    assert (job.returncode, checkpoints(tmp_path)) == (0, [0])


def test_ending_the_outer_deepspeed_command_saves_first(tmp_path):
    with started(*deepspeed(2), "train", PUBLISHED, *overrides(tmp_path, ENDLESS), env=ON_CPU) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        job.terminate()
        job.communicate(timeout=60)  # The pipes close when the last rank has ended.
    assert checkpoints(tmp_path) == [logged_steps(tmp_path)]


@pytest.mark.parametrize("victim", [0, 1])
def test_the_command_names_a_killed_rank(tmp_path, victim):
    words = overrides(tmp_path, ENDLESS, {"run.silence_seconds": 10})
    with started(*MEGADEEP, "train", PUBLISHED, *words) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        next(rank for rank in ranks_of(job) if f"--local_rank={victim}" in rank.cmdline()).kill()
        _, err = job.communicate(timeout=60)
    assert (job.returncode, err.count(f"ended by signal 9 (rank {victim} ended first)")) == (1, 1), err


def test_a_second_job_is_refused_and_a_killed_one_leaves_no_rank_and_no_lock(tmp_path):
    words = overrides(tmp_path, ENDLESS, {"checkpoint.every": 0})
    with started(*MEGADEEP, "train", PUBLISHED, *words) as job:
        wait_until(lambda: logged_steps(tmp_path) >= 2, job)
        ranks = ranks_of(job)
        status, _, err = run(*MEGADEEP, "train", PUBLISHED, *overrides(tmp_path))
        assert (status, "another job" in err, job.poll()) == (2, True, None)
        job.kill()
        job.communicate(timeout=20)
        assert len(ranks) == 2
    assert train(tmp_path).column("step") == list(range(1, 11))
