"""Small training runs on real ranks, and whole tensors put together from what each rank holds."""

import io
import json
import os
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.model.spec import VocabularySpec
from megadeep.optim.scaling import Scaling
from megadeep.parallel.shard import shaped
from megadeep.plan.summary import spec_of
from megadeep.runtime.console import Console
from megadeep.runtime.device import choose_device
from megadeep.runtime.failure import FailureReporter
from megadeep.runtime.launch import Launch
from megadeep.runtime.session import Session
from megadeep.runtime.stopping import StopRequest
from megadeep.train.loop import Loop
from megadeep.train.phase import PhaseBuilder
from megadeep.train.resume import plan_resume
from megadeep.train.trainer import Trainer
from tests.ranks import on_ranks

# 7 layers and 259 ids divide by no degree. The clip acts on every step.
SMALL = {
    "run.device": "cpu",
    "model.layers": 7,
    "model.hidden": 32,
    "model.heads": 4,
    "model.dropout": 0.1,
    "data.seq_len": 16,
    "data.valid_samples": 10,
    "train.steps": 10,
    "train.global_batch": 12,
    "train.micro_batch": 2,
    "train.eval_every": 0,
    "train.precision": "fp32",
    "monitor.layers_every": 2,
    "optimizer.lr": 3e-3,
    "optimizer.warmup_steps": 2,
    "optimizer.clip_norm": 0.25,
}
FEW_PASSES = {"train.micro_batch": 6}  # Tensor ranks meet four times a layer and pass, which is slow on CPUs.
ALL_MEMORY_OPTIONS = {
    "parallel.sequence": True,
    "parallel.recompute": "full",
    "parallel.schedule": "dualpipev",
    "train.micro_batch": 3,
}


def layout(tensor=1, pipeline=1, data=1):
    return {"parallel.tensor": tensor, "parallel.pipeline": pipeline, "parallel.data": data}


# The splits on which each example of an own class must give one process's losses.
EXAMPLE_SPLITS = {
    "sequence": layout(tensor=2) | {"parallel.sequence": True},
    "zero-bubble": layout(pipeline=2, data=2) | {"parallel.schedule": "zero-bubble"},
    "micro-batch": {"train.micro_batch": 4},
}


def overrides(folder, *settings):
    merged = SMALL | {"run.dir": folder}
    for setting in settings:
        merged |= setting
    return [f"{key}={json.dumps(value, default=str)}" for key, value in merged.items()]


def small_config(folder, *settings):
    return load_config(PUBLISHED, overrides(folder, *settings))


def multipliers_by_name(config):
    spec = spec_of(config, VocabularySpec(259))
    scaling = Scaling.new(spec, config.optimizer)
    return {tensor.name: scaling.of(tensor) for tensor in spec.tensors()}


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def column(folder, key):
    return [line[key] for line in lines(Path(folder, "metrics.jsonl"))]


def events(folder, kind):
    *whole, _ = Path(folder, "events.jsonl").read_bytes().split(b"\n")  # A job may be writing the last line.
    return [event for event in map(json.loads, whole) if event["event"] == kind]


@dataclass
class Run:
    folder: Path
    first: dict  # the state before the first step: whole masters and moments
    gradients: dict  # of the first step, before clipping
    last: dict
    parameters: dict  # that the layers computed with, at the end
    output: str

    def column(self, key):
        return column(self.folder, key)


def train(folder, *settings, base=PUBLISHED, before=None, environment=None, **arguments):
    """Train on as many ranks as the layout needs. `before(trainer)` runs on each, once it is built."""
    config = load_config(base, overrides(folder, *settings))
    ranks = config.layout().ranks
    results = on_ranks(ranks, _train, config, before, environment or {}, arguments, device=config.run.device)
    wholes = [assemble(piece for result in results for piece in result[part]) for part in range(4)]
    return Run(Path(folder), *wholes, "".join(result[4] for result in results))


def assemble(pieces):
    """Whole tensors. Fails on a gap, and on two ranks whose copies differ in any bit."""
    flats, shards = {}, {}
    for name, shard, values in pieces:
        shards[name] = shard
        flat = flats.setdefault(name, torch.full(shard.shape, torch.nan).flatten())
        place = flat[shard.span.start : shard.span.stop]
        values = torch.from_numpy(values)
        assert (place.isnan() | (place == values)).all(), f"the copies of {name} differ"
        place.copy_(values)
    assert not [name for name, flat in flats.items() if flat.isnan().any()]
    return {name: shaped(flat, shards[name].shape, shards[name].column_major) for name, flat in flats.items()}


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert not [name for name in expected if not torch.equal(found[name], expected[name])]


def in_a_process(function, *args):
    """The result of `function(*args)` in a process that has no process group, as a user's program."""
    return on_ranks(1, _without_a_group, function, args)[0]


def _without_a_group(world, function, args):
    torch.distributed.destroy_process_group()
    return function(*args)


def joined(world, config, console=None):
    """The session of a rank that `on_ranks` has started."""
    launch, console = Launch(world.rank, world.size, world.rank, world.size), console or Console(world.leads)
    failures, device = (
        FailureReporter(console, launch, console.error, True),
        choose_device(config.run.device, launch),
    )
    return Session(world, ["here"] * world.size, console, failures, lambda: None, launch, device, ExitStack())


def build_phase(world, config, console=None):
    """The state to train from. No file is touched."""
    plan = world.on_leader(lambda: plan_resume(config))
    return PhaseBuilder(plan, None, joined(world, config, console)).build(plan)


class Recorded(Trainer):
    """It shows tests what callbacks are not given."""

    engine = property(lambda self: self._state.phase.engine)
    world = property(lambda self: self._state.session.world)

    def record(self, loop):
        self.job = loop.job
        if not loop.phase.is_new:
            return
        engine, self.gradients = self.engine, []
        self.first, update = _state(engine), engine.optimizer.update

        def record_and_update(*arguments):
            self.gradients = self.gradients or _gradients(engine)
            update(*arguments)

        engine.optimizer.update = record_and_update
        if self.before:
            self.before(self)


def _train(world, config, before, environment, arguments):
    os.environ.update(environment)
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        session = joined(world, config)
    trainer = Recorded(config, **arguments)
    trainer.before = before
    with mock.patch.object(
        Loop, "_begin", lambda loop, begin=Loop._begin: (trainer.record(loop), begin(loop))
    ):
        trainer.fit_in(session, StopRequest())
    session.resources.close()
    last, parameters = _state(trainer.engine), _parameters(trainer.engine)
    return trainer.first, trainer.gradients, last, parameters, output.getvalue()


def _state(engine):
    return [
        (shard.name if kind == "weight" else f"{shard.name}.{kind}", shard, values.cpu().numpy().copy())
        for holding in engine.optimizer_shards
        for kind in holding.state
        for shard, values in holding.views(kind)
    ]


def _gradients(engine):
    """Of the mean loss, before clipping."""
    scale = 1 / (engine.update.loss_weight * engine.update.outcome.tokens)
    return [
        (shard.name, shard, (values * scale).cpu().numpy())
        for held in engine.optimizer.memory
        for shard, values in held.owned.views_of(held.own_gradients)
    ]


def _parameters(engine):
    pieces, optimizer = [], engine.optimizer
    for held in [*optimizer.memory, *optimizer.frozen]:
        if held.placement.pooled_weights is not None:
            owned = held.owned.views_of(held.own_weights.float().cpu())
            pieces += [(shard.name, shard, values.numpy().copy()) for shard, values in owned]
            continue
        for slot, _ in held.buffer.slots:
            tensor = getattr(slot.module, slot.attribute).detach().float().cpu()
            flat = (tensor.t() if slot.shards[0].column_major else tensor).flatten().numpy().copy()
            pieces += [(s.name, s, flat[offset : offset + len(s.span)]) for s, offset in slot.placed_shards()]
    return pieces
