"""Kills a job, or one of its ranks, with SIGKILL at random moments, and starts it again each time.

    python -m tests.checkpoint.stress --kills 300

Now and then the layout or the blend changes. The run must end with the weights and moments of one that was
stopped cleanly for the same changes, and with each step logged once. Every tenth start is the
`megadeep train` command itself; the others fork its ranks, which skips the slow imports.
"""

import argparse
import os
import random
import signal
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from benchmarks.runs import PUBLISHED
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from megadeep.runtime.stopping import StopRequest
from megadeep.train.start import run_rank
from megadeep.train.trainer import Trainer
from tests.commands import MEGADEEP, ranks_of, started, wait_until
from tests.ranks import launches, start
from tests.runs import assert_same_bits, events, layout, overrides, small_config, train

SECONDS_TO_END = 30
# Only the heartbeat notices a rank that is killed in the middle of a transfer.
HEARTBEAT = {"run.silence_seconds": 10}
LAYOUTS = [layout(pipeline=2), layout(data=2), layout(tensor=2)]


def _rank(config, launch):
    with open(os.devnull, "w") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    run_rank(lambda: Trainer(config), launch, StopRequest().listen())


def _saves(folder):
    return {path.name for path in folder.glob("checkpoints/.incomplete-*")}


def _starts(folder):
    events = folder / "events.jsonl"
    return events.read_text().count('"start"') if events.exists() else 0


def _await_a_moment(folder, starts_before, pick):
    """Mostly inside the first or second save of this start; else anywhere, start-up included."""
    if pick.random() < 0.1:
        time.sleep(pick.uniform(0, 1))
        return
    wait_until(lambda: _starts(folder) > starts_before)
    if pick.random() < 0.1:
        time.sleep(pick.uniform(0, 0.3))
        return
    seen, wanted = set(), pick.randint(1, 2)
    wait_until(lambda: seen.update(_saves(folder)) or len(seen) >= wanted, pause=0.001)
    time.sleep(pick.expovariate(1 / 0.015))


def _kill_forked(folder, settings, pick):
    starts_before = _starts(folder)
    ranks = [start(_rank, small_config(folder, settings), launch) for launch in launches(2)]
    try:
        _await_a_moment(folder, starts_before, pick)
        # Before the ranks have met, only a launcher would end the survivor.
        one_rank = pick.random() < 0.5 and _starts(folder) > starts_before
        for victim in [pick.choice(ranks)] if one_rank else ranks:
            victim.kill()
        for rank in ranks:
            rank.join(SECONDS_TO_END)
        assert all(rank.exitcode for rank in ranks), "a rank hung, or took the kill for a success"
    finally:
        for rank in ranks:
            rank.kill()
    return "one rank" if one_rank else "the job"


def _kill_command(folder, settings, pick):
    starts_before, command = _starts(folder), [*MEGADEEP, "train", PUBLISHED, *overrides(folder, settings)]
    with started(*command, stderr=subprocess.STDOUT) as job:
        _await_a_moment(folder, starts_before, pick)
        ranks = ranks_of(job) if pick.random() < 0.5 and _starts(folder) > starts_before else []
        with suppress(ProcessLookupError):
            os.kill(pick.choice(ranks).pid, signal.SIGKILL) if ranks else os.killpg(job.pid, signal.SIGKILL)
        output = job.communicate(timeout=SECONDS_TO_END)[0]
    assert job.returncode in (1, -signal.SIGKILL), output
    return "one rank" if ranks else "the job"


def _blends(root):
    """Of sources so short that each goes through several epochs."""
    paths = [root / f"source-{number}.txt" for number in range(3)]
    for number, path in enumerate(paths):
        path.write_text(" ".join(str(value ** (number + 2)) for value in range(500)))
    weights = [{0: 1}, {0: 9, 1: 1}, {1: 1, 0: 1}, {2: 3, 0: 1, 1: 2}, {1: 1, 2: 1}]
    return [{"data.train": [{"path": paths[n], "weight": w} for n, w in blend.items()]} for blend in weights]


def _changes_that_took_effect(folder):
    """By step, the layout and the blend from there on. A start that saved nothing leaves no trace."""
    timeline = {}
    for event in events(folder, "start"):
        config = event["config"]
        timeline = {step: change for step, change in timeline.items() if step < event["step"]}
        change = layout(**event["layout"]) | {"data.train": config["data"]["train"]}
        if change not in list(timeline.values())[-1:]:
            timeline[event["step"]] = change
    return timeline


def stress(root, kills, seed=0, change_every=5):
    """How often each kind of kill happened."""
    pick, folder, tally, blends = random.Random(seed), root / "killed", Counter(), _blends(root)
    run = {"model.layers": 4, "model.hidden": 128, "train.global_batch": 4, "train.steps": 4 * kills + 12}
    change = LAYOUTS[0] | blends[0]
    for number in range(kills):
        if number % change_every == change_every - 1:
            change = change | pick.choice(
                [one for one in LAYOUTS + blends if not one.items() <= change.items()]
            )
        settings = run | change | HEARTBEAT | {"checkpoint.every": 1, "checkpoint.keep": 2}
        before = _saves(folder)
        tally[(_kill_forked if number % 10 else _kill_command)(folder, settings, pick)] += 1
        tally["inside a save"] += bool(_saves(folder) - before)
        for checkpoint in folder.glob("checkpoints/step-*"):
            Checkpoint(checkpoint).verify()
    # Few of the steps that were allowed for are taken, and the rest would only be an unbroken run.
    end = min(max(Store(folder).steps(), default=0) + 12, run["train.steps"])
    finished = train(folder, run, change, {"train.stop_after": end})
    timeline = _changes_that_took_effect(folder)
    for change, stop in zip(timeline.values(), [*list(timeline)[1:], end], strict=True):
        unbroken = train(root / "unbroken", run, change, {"train.stop_after": stop})
    assert_same_bits(finished.last, unbroken.last)
    assert finished.column("step") == list(range(1, end + 1))
    assert finished.column("loss") == unbroken.column("loss")
    assert not _saves(folder)
    for before, after in pairwise(timeline.values()):
        tally["changes of blend" if before["data.train"] != after["data.train"] else "changes of layout"] += 1
    return tally + Counter({"resumes": (folder / "events.jsonl").read_text().count('"resume"')})


if __name__ == "__main__":
    from tests.checkpoint.stress import stress as importable_stress  # Forked ranks find functions by module.

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        counts = importable_stress(Path(scratch), args.kills, args.seed)
    print(f"{args.kills} kills ({dict(counts)}): the run ended bit-equal, with each step logged once")
