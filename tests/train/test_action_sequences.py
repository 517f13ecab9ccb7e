"""Random sequences of ordinary actions on runs and mirrors, against a model of who owns what.

Everything is real but the training step, which only stirs one weight. That weight then names all the steps
behind it, and the run that took each.
"""

import io
import random
import shutil
import threading
import zlib
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.cli.main import main
from megadeep.config.layout import Layout
from megadeep.convert.run_folder import whole_tensors
from megadeep.engine.results import StepResult
from megadeep.optim.state import OptimizerShard
from megadeep.parallel.mesh import Mesh
from megadeep.runtime.stopping import StopRequest
from megadeep.schedules.schedule import Schedule
from megadeep.world import World
from tests.runs import in_a_process, joined

BASE = """
model: {layers: 1, hidden: 4, heads: 1}
data: {train: text.txt, valid: 0, seq_len: 4}
train: {steps: 900, global_batch: 1, micro_batch: 1}
checkpoint: {every: 2, keep: 2}
"""
TABLE = "embed.tokens.weight"
ACTIONS = 12


class Killed(BaseException):
    pass


def stirred(*values):
    return float(zlib.crc32(repr(values).encode()) % 2**24)


class FakeEngine:
    """`trail` gets the step and the stirred weight: once loaded, and after each step."""

    reads_data, data_rank, plans = False, 0, ()
    stage = SimpleNamespace(modules=list, refuse_changed_requires_grad=lambda culprit: None)
    stage.watch, stage.runtime = lambda watcher: None, SimpleNamespace(selective=False)
    overlap = SimpleNamespace(await_weights=lambda: None, expose_parameters=lambda: None)
    optimizer = SimpleNamespace(description="none", held_bytes=lambda: (0, 0))
    compute = SimpleNamespace(device=torch.device("cpu"), dtype=None, precision="fp32", describe=lambda _: [])
    compute.facts = lambda _: {}

    def __init__(self, opened, name, kill_after, trail):
        self.spec, self.scaling, self.name = opened.spec, opened.record.scaling, name
        self.kill_after, self.trail = kill_after, trail
        self.mesh, self.schedule = Mesh(Layout(), 0), Schedule()
        self.optimizer_shards = [
            OptimizerShard.before_training(shard, *torch.zeros(2, len(shard.span)))
            for shard in whole_tensors(opened.spec)
        ]
        self.table = next(each for each in self.optimizer_shards if each.shards[0][0].name == TABLE).state[
            "weight"
        ]

    def initialise(self, seed):
        self.table[0] = stirred(seed)
        self.adopt_optimizer_shards(0)

    def adopt_optimizer_shards(self, updates, missed_updates=None):
        self.trail[:] = [(updates, self.table[0].item())]

    def step(self, batches, lr, monitored):
        if len(self.trail) - 1 == self.kill_after:
            raise Killed
        self.table[0] = stirred(self.name, lr, self.trail[-1])
        self.trail.append((self.trail[-1][0] + 1, self.table[0].item()))
        return StepResult(1.0, 1.0, 4, [], None, 0.0)

    def evaluate(self, batches, count):
        return 1.0

    def audit(self, world):
        pass


@dataclass(eq=False)
class Run:
    """What the model knows of one run."""

    name: str
    folder: Path
    config: Path
    settings: dict
    states: set  # each step and weight that it may go on from
    safe_step: int = 0  # It must go on from this one or a later one.
    made_with: tuple | None = None  # the step and weight that `import` or `grow` gave it
    has_moved: bool = False  # since its last start


@dataclass
class MirrorModel:
    owner: Run
    place: Path  # of the owner, when it last wrote there
    safe_step: int = 0


@dataclass
class Lab:
    root: Path
    pick: random.Random
    runs: list = field(default_factory=list)
    mirrors: dict = field(default_factory=dict)
    foreign: dict = field(default_factory=dict)
    names: int = 0
    refusals: int = 0

    def new_name(self):
        self.names += 1
        return f"n{self.names}"

    def files(self):
        return {path: path.read_bytes() for path in self.root.rglob("*") if path.is_file()}

    def checked(self, action, *may_change):
        """No file changes outside those folders, and none that a user put there changes anywhere."""
        before = self.files()
        try:
            return action()
        finally:
            for thread in threading.enumerate():
                if thread.name == "megadeep-mirror":
                    thread.join()
            after = self.files()
            changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
            assert not [path for path in changed if not any(map(path.is_relative_to, may_change))]
            assert {path: after.get(path) for path in self.foreign} == self.foreign

    def fit(self, run, steps, kill_after, trail):
        settings = run.settings | {"run.dir": run.folder}
        config = megadeep.load_config(run.config, [f"{key}={value}" for key, value in settings.items()])
        stop, session = StopRequest(), joined(World(), config)

        class Stops(megadeep.Callback):
            def on_step(self, trainer, metrics):
                if len(trail) > steps:
                    trainer.stop()

        def engine(config, opened, *_):
            return FakeEngine(opened, run.name, kill_after, trail)

        with session.resources, mock.patch("megadeep.train.phase.build_engine", engine):
            return megadeep.Trainer(config, [Stops()]).fit_in(session, stop)

    def start(self, run, kills=False):
        """Trains some steps. It is refused, and changes nothing, exactly if its mirror is not its own."""
        url, trail, steps = run.settings.get("checkpoint.mirror", "null"), [], self.pick.randint(1, 6)
        mirror = self.mirrors.get(url)
        is_in_the_way = url != "null" and Path(url, "metrics.jsonl") in self.foreign
        is_lost = mirror and not run.folder.exists() and mirror.place != run.folder
        if is_in_the_way or (mirror and mirror.owner is not run) or is_lost:
            with pytest.raises(megadeep.UserError, match=r"checkpoint\.mirror"):
                self.checked(lambda: self.fit(run, steps, None, trail))
            self.refusals += 1
            assert not trail
            return False
        kill_after = self.pick.randrange(steps) if kills else None
        try:
            self.checked(lambda: self.fit(run, steps, kill_after, trail), run.folder, Path(url))
        except Killed:
            assert kills
        assert trail[0] in run.states and trail[0][0] >= run.safe_step, (run, trail)
        run.states |= set(trail)
        last = trail[-1][0]
        run.safe_step, run.has_moved = max(trail[0][0], last - last % 2 * kills), False
        if url != "null":
            mirror = self.mirrors.setdefault(url, MirrorModel(run, run.folder))
            mirror.place, mirror.safe_step = run.folder, mirror.safe_step if kills else last
            assert kills or stored(url) == trail[-1]
        if run.made_with and not kills:
            assert stored(run.folder / f"checkpoints/step-{run.made_with[0]:08d}") == run.made_with
        return True

    def add(self, config, settings, states, **more):
        run = Run(name := self.new_name(), self.root / name, config, settings, states, **more)
        self.runs.append(run)
        return run

    def any_mirror(self):
        return self.pick.choice(["null", str(self.root / self.new_name()), *self.mirrors])

    def start_or_drop_the_mirror(self, run):
        if not self.start(run):
            run.settings["checkpoint.mirror"] = "null"
            assert self.start(run)

    # The actions.

    def new(self, _):
        seed = self.pick.randrange(2)
        settings = {"run.seed": seed, "checkpoint.mirror": self.any_mirror()}
        self.start_or_drop_the_mirror(self.add(self.root / "base.yaml", settings, {(0, stirred(seed))}))

    def train(self, run):
        if (run.folder / "config.yaml").exists() and self.pick.random() < 0.3:
            run.config = run.folder / "config.yaml"
        self.start_or_drop_the_mirror(run)

    def kill(self, run):
        self.start(run, kills=True)

    def change_a_setting(self, run):
        run.settings["optimizer.lr"] = self.pick.choice([1e-4, 1e-3, 1e-2])
        self.start_or_drop_the_mirror(run)

    def share_a_mirror(self, run):
        run.settings["checkpoint.mirror"] = self.any_mirror()
        self.start_or_drop_the_mirror(run)

    def copy(self, run):
        if run.has_moved:  # Until it starts in its new place, nothing can tell it from a copy.
            self.train(run)
        copy = self.add(run.config, dict(run.settings), set(run.states), safe_step=run.safe_step)
        shutil.copytree(run.folder, copy.folder)
        copy.config, copy.made_with = copy.folder / "config.yaml", run.made_with
        self.foreign |= self.rebased(run.folder, copy.folder)
        self.start_or_drop_the_mirror(copy)

    def move(self, run):
        old, run.folder = run.folder, run.folder.rename(self.root / self.new_name())
        self.foreign = self.without(old) | self.rebased(old, run.folder)
        run.config, run.has_moved = run.folder / "config.yaml", True

    def branch(self, run):
        kind, (step, weight) = self.pick.choice(["init_from", "branch_from"]), stored(run.folder)
        settings = run.settings | {"train.init_from": "null", "train.branch_from": "null"}
        settings |= {f"train.{kind}": run.folder, "checkpoint.mirror": self.any_mirror()}
        first = (step if kind == "branch_from" else 0, weight)
        self.begin(self.add(run.folder / "config.yaml", settings, {first}))

    def grow(self, run):
        layers = Checkpoint(candidates(run.folder)[0]).manifest.spec.config.layers + 1
        self.make(
            stored(run.folder), lambda out: ["grow", run.folder, out, "--layers", layers, "--method", "stack"]
        )

    def import_(self, run):
        export = self.root / self.new_name()
        self.checked(lambda: command("export", run.folder, export, "--format", "safetensors"), export)
        data = ["data.train=text.txt", "data.valid=0", "train.global_batch=1", "checkpoint.every=2"]
        self.make((0, stored(run.folder)[1]), lambda out: ["import", export, out, *data])

    def lose_the_folder(self, run):
        mirror = self.mirrors.get(url := run.settings.get("checkpoint.mirror"))
        shutil.rmtree(run.folder)
        self.foreign, run.config = self.without(run.folder), Path(url or "null", "config.yaml")
        if mirror and mirror.owner is run and run.config.exists():
            run.safe_step = mirror.safe_step
            if self.start(run):
                run.config = run.folder / "config.yaml"
                return
        self.runs.remove(run)

    def lose_the_mirror(self, run):
        if (url := run.settings.get("checkpoint.mirror")) in self.mirrors:
            shutil.rmtree(url)
            self.foreign = self.without(Path(url))
            del self.mirrors[url]

    def leave_a_file(self, run):
        url = run.settings.get("checkpoint.mirror")
        home = Path(url) if url in self.mirrors and self.pick.random() < 0.5 else run.folder
        ahead = home / f"checkpoints/step-{run.safe_step + self.pick.randint(1, 4):08d}"
        place = self.pick.choice(
            [home, home / "checkpoints", ahead, *sorted(home.glob("checkpoints/step-*"))]
        )
        self.put(place / self.pick.choice(["notes.txt", "model.pt", ".incomplete-mine"]))

    def mirror_to_a_used_folder(self, run):
        self.put((folder := self.root / self.new_name()) / "metrics.jsonl")
        run.settings["checkpoint.mirror"] = str(folder)
        self.start_or_drop_the_mirror(run)

    # What they share.

    def make(self, state, words):
        made = self.add(None, {"checkpoint.mirror": self.any_mirror()}, {state}, made_with=state)
        made.config, made.safe_step = made.folder / "config.yaml", state[0]
        self.checked(lambda: command(*words(made.folder)), made.folder)
        self.start_or_drop_the_mirror(made)
        if self.pick.random() < 0.5:
            self.begin(self.add(made.config, {"checkpoint.mirror": self.any_mirror()}, {(0, state[1])}))

    def begin(self, run):
        """From another run's config, which may move or go away later."""
        self.start_or_drop_the_mirror(run)
        run.config = run.folder / "config.yaml"

    def put(self, path):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content := self.pick.randbytes(8))
        self.foreign[path] = content

    def without(self, folder):
        return {path: content for path, content in self.foreign.items() if not path.is_relative_to(folder)}

    def rebased(self, old, new):
        inside = self.foreign.keys() - self.without(old).keys()
        return {new / path.relative_to(old): self.foreign[path] for path in inside}


WEIGHTS = {
    **dict.fromkeys([Lab.train, Lab.kill, Lab.leave_a_file, Lab.share_a_mirror], 3),
    **dict.fromkeys([Lab.new, Lab.change_a_setting, Lab.copy, Lab.move, Lab.branch, Lab.lose_the_folder], 2),
    **dict.fromkeys([Lab.grow, Lab.import_, Lab.lose_the_mirror, Lab.mirror_to_a_used_folder], 1),
}


def stored(place):
    checkpoint = Checkpoint(candidates(place)[0])
    return checkpoint.manifest.step, checkpoint.whole_tensor(TABLE)[0, 0].item()


def command(*words):
    with pytest.raises(SystemExit) as status:
        main(list(map(str, words)))
    assert status.value.code == 0


def play(folder, seeds):
    """Returns how many starts were refused."""
    refusals = 0
    for seed in seeds:
        (root := folder / str(seed)).mkdir()
        (root / "base.yaml").write_text(BASE)
        (root / "text.txt").write_text("The same few words. " * 5)
        lab, done = Lab(root, random.Random(seed)), []
        with (
            pytest.MonkeyPatch.context() as patch,
            redirect_stdout(said := io.StringIO()),
            redirect_stderr(said),
        ):
            patch.chdir(root)
            patch.setattr("os.fsync", lambda descriptor: None)
            try:
                for action in lab.pick.choices(list(WEIGHTS), list(WEIGHTS.values()), k=ACTIONS):
                    action, run = (action, lab.pick.choice(lab.runs)) if lab.runs else (Lab.new, None)
                    done.append(f"{action.__name__} {run and run.folder.name}")
                    action(lab, run)
                for run in lab.runs:
                    lab.train(run)
            except BaseException as error:
                raise AssertionError(f"seed {seed}: {done}\n{said.getvalue()[-2000:]}") from error
        refusals += lab.refusals
        shutil.rmtree(root)
    return refusals


@pytest.mark.parametrize(
    "seeds",
    [range(2), *(pytest.param(range(n, n + 25), marks=pytest.mark.slow) for n in range(2, 202, 25))],
    ids=str,
)
def test_no_run_gets_anothers_weights_and_no_foreign_file_changes(tmp_path, seeds):
    assert in_a_process(play, tmp_path, seeds) > 0
