"""What a run says and records of itself when it starts and when it ends."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from megadeep.model.cuts import StagePlan
from megadeep.model.spec import ModelSpec
from megadeep.train.callback import Callback, Metrics
from megadeep.version import __version__

if TYPE_CHECKING:
    from megadeep.train.trainer import Trainer

_VERBS = {"resume": "resuming", "init_from": "taking the weights", "branch_from": "branching"}


class Banner(Callback):
    """Writes config.yaml, and the events and messages of a start, a stop and the end."""

    def on_start(self, trainer: "Trainer") -> None:
        owned = [
            shard for held in trainer.engine.optimizer_shards if held.primary for shard, _ in held.shards
        ]
        parameters = sum(trainer.world.all_gather(sum(len(shard.span) for shard in owned)))
        self._config_is_stale = trainer.world.leads
        trainer.world.on_leader(lambda: self._open(trainer, parameters))

    def on_step(self, trainer: "Trainer", metrics: Metrics) -> None:
        self._write_config(trainer)

    def on_end(self, trainer: "Trainer") -> None:
        trainer.console.close()
        trainer.world.on_leader(lambda: _close(trainer))

    def _open(self, trainer: "Trainer", parameters: int) -> None:
        config, engine, layout, say = trainer.config, trainer.engine, trainer.layout, trainer.console.say
        model, compute, stages = config.model, engine.compute, _stage_summaries(engine.plans, engine.spec)
        depth = "+".join(str(stack.layers) for stack in model.stacks)
        shape = f"{depth} layers × {model.hidden}"
        if count := len(trainer.programme.phases):
            phase = trainer.phase
            say(f"phase {phase.number + 1} of {count + 1}: steps {phase.start + 1:,} to {phase.stop:,}")
        say(f"model: {model.residual} {model.arch}, {shape}, {parameters:,} parameters")
        say(f"ranks: {layout.ranks} ({layout}) on {compute.device.type} in {compute.precision}")
        for line in (*map(_stage_line, stages), *compute.describe(config)):
            say(line)
        if layout.pipeline > 1:
            say(f"schedule: {engine.schedule_description}")
        say(f"optimizer: {engine.optimizer.description}")
        say(f"learning-rate multipliers: {engine.scaling.describe()}")
        samples = trainer.progress.samples + trainer.phase.samples
        for line in trainer.restored.data.describe(samples, trainer.restored.skipped):
            say(line)
        _record_resume(trainer)
        # A resume's settings stand there only once they have trained a step.
        if trainer.restored.kind != "resume" or not (trainer.folder.path / "config.yaml").exists():
            self._write_config(trainer)
        trainer.folder.event(
            "start",
            trainer.step,
            version=__version__,
            ranks=layout.ranks,
            layout=asdict(layout),
            **compute.facts(config),
            parameters=parameters,
            optimizer=engine.optimizer.description,
            depth_scaling=engine.scaling.recipe,
            rate_factors=engine.scaling.lr_multipliers,
            stages=stages,
            config=trainer.record.config,
            data=trainer.record.data,
        )

    def _write_config(self, trainer: "Trainer") -> None:
        if self._config_is_stale:
            trainer.folder.write_config(trainer.programme)
            self._config_is_stale = False


def _record_resume(trainer: "Trainer") -> None:
    restored, console = trainer.restored, trainer.console
    repeated = trainer.folder.rewind(trainer.step)
    if restored.kind == "seed":
        if repeated:
            console.warn(
                f"starting again from step 0: the run logged {repeated} step(s) but has no checkpoint"
            )
        return
    repeats = f"; {repeated} step(s) will repeat" if repeated else ""
    if not trainer.goes_on:
        console.say(f"{_VERBS[restored.kind]} from {restored.checkpoint}{repeats}")
    for key, change in restored.changes.items():
        console.say(f"changed {key}: {json.dumps(change['from'])} -> {json.dumps(change['to'])}")
        if restored.kind == "resume" and key in ("train.init_from", "train.branch_from") and change["to"]:
            console.warn(f"{key} is ignored, as the run has a checkpoint of its own; use another run.dir")
    for notice in restored.data.notices:
        console.say(notice)
    details = {"changes": restored.changes, "data_changed": restored.data.changed}
    if not trainer.goes_on:
        trainer.folder.event(restored.kind, trainer.step, checkpoint=str(restored.checkpoint), **details)
    if restored.saved and len(restored.saved.phases) > len(trainer.config.phases) and trainer.phase.number:
        trainer.folder.event("phase", trainer.step, phase=trainer.phase.number + 1, **details)


def _close(trainer: "Trainer") -> None:
    folder, progress, reason, say = trainer.folder, trainer.progress, trainer.stop_reason, trainer.console.say
    folder.remove_stop_file()
    if any(progress.given_up.values()):
        steps, samples = progress.steps_given_up, progress.samples_given_up
        say(f"rollbacks gave up {steps:,} step(s) and {samples:,} sequence(s)")
    if reason is None:
        folder.event("end", progress.step, **progress.given_up)
        skipped = progress.step - progress.updates
        unused = f"; {skipped:,} of them were not finite, and changed no weight" if skipped else ""
        say(f"done: all {progress.step} steps are trained and saved in {folder.path}{unused}")
    else:
        folder.event("stop", progress.step, reason=reason, **progress.given_up)
        advice = "raise or remove it to go on" if reason == "train.stop_after" else "the same command goes on"
        say(f"stopped at step {progress.step} by {reason}; {advice}")


def _stage_summaries(plans: list[list[StagePlan]], spec: ModelSpec) -> list[dict[str, Any]]:
    """One entry for each stack's part of each pipeline rank."""
    return [
        {"stage": stage, "stack": depth.stack, "layers": [layers[0], layers[-1]]}
        | spec.constants_of(depth)._asdict()
        for stage, held in enumerate(plans)
        for plan in held
        for depth, layers in plan.layers.items()
    ]


def _stage_line(summary: dict[str, Any]) -> str:
    first, last = summary["layers"]
    return (
        f"stage {summary['stage']}: {summary['stack']} layers {first}-{last}, "
        f"α {summary['alpha']:.6f}, β {summary['beta']:.6f}"
    )
