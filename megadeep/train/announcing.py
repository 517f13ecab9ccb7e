"""What a run says and records of itself: at its start, after each load of its weights, and at its end."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megadeep.checkpoint.url import StoreError, Url, read_or_empty
from megadeep.config.layout import REPLICAS
from megadeep.config.loading import value_at
from megadeep.config.model import WINDOW_KEYS, ModelConfig
from megadeep.config.zero import Zero
from megadeep.errors import MirrorUnavailable, ReportedError
from megadeep.model.cuts import StagePlan, idle_parameters, token_flops
from megadeep.model.spec import ModelSpec
from megadeep.optim.rates import role_table
from megadeep.plan.selective import spared_share
from megadeep.plan.summary import setting_of
from megadeep.runtime.device import GpuMemory, fullest_gpu
from megadeep.runtime.session import Session
from megadeep.text import byte_size
from megadeep.train.layout_advice import give_advice
from megadeep.train.resume import ResumePlan
from megadeep.train.run_folder import RunFolder
from megadeep.train.view import State
from megadeep.version import __version__


def decision(plan: ResumePlan, folder: RunFolder, session: Session) -> None:
    """The first lines of the log. A folder whose logs are behind the mirror's gets those back."""
    for line in (plan.describe(), *plan.notes):
        session.console.say(line)
    for _, problem in plan.source.damaged:
        session.console.warn(f"{problem}; falling back to {plan.source.checkpoint}")
    if plan.source.silent_mirror:
        session.console.warn("checkpoint.mirror has not answered, so the run resumes from its own folder")
    session.world.on_leader(lambda: _fetch_logs(plan, folder))


def load(state: State, is_first: bool) -> None:
    """Logs that weights were loaded, and describes the phase if it is new. All ranks must call it."""
    phase, world = state.phase, state.session.world
    world.on_leader(lambda: _record_load(state, is_first))
    if phase.is_new:
        owned = [shard for held in phase.engine.optimizer_shards if held.primary for shard, _ in held.shards]
        parameters = sum(world.all_gather(sum(len(shard.span) for shard in owned)))
        memory = fullest_gpu(state.session.device, world)
        held = world.max(list(phase.engine.optimizer.held_bytes()))
        world.on_leader(lambda: _record_start(state, parameters, memory, *held))
        give_advice(phase, state.session)


def first_step(state: State) -> None:
    """Writes the settings to config.yaml. A resume's are written only once they have trained a step."""
    if state.session.world.leads and not state.folder.gone:
        state.folder.backlog.add(state.folder.write_config, state.phase.plan.config)


def end(state: State, reason: str | None, not_uploaded: ReportedError | None) -> None:
    """Logs the end of the run or a stop. Only rank 0 calls it.

    If `not_uploaded` is given, it is raised, and the STOP file stays for the start that will upload.
    """
    folder, progress, console = state.folder, state.progress, state.session.console
    console.close()
    if any(progress.given_up.values()):
        steps, samples = progress.steps_given_up, progress.samples_given_up
        console.say(f"rollbacks undid {steps:,} step(s), and skipped {samples:,} sequence(s) of the data")
    details: dict[str, Any] = progress.given_up | ({"reason": reason} if reason else {})
    folder.event("stop" if reason else "end", progress.step, **details)
    if not_uploaded:
        raise not_uploaded
    folder.remove_stop_file()
    if reason is None:
        skipped = progress.step - progress.updates
        unused = (
            f"; {skipped:,} of them changed no weight, as the loss or gradient was not finite"
            if skipped
            else ""
        )
        console.say(f"done: all {progress.step} steps are trained and saved in {folder.path}{unused}")
    else:
        advice = (
            "raise or remove that setting" if reason == "train.stop_after" else "run the same command again"
        )
        console.say(f"stopped at step {progress.step} by {reason}; to resume, {advice}")


def _fetch_logs(plan: ResumePlan, folder: RunFolder) -> None:
    url, is_behind = plan.config.checkpoint.mirror, folder.metrics.last().get("step", -1) < plan.progress.step
    if url and plan.mirrored and is_behind:
        try:
            folder.take_logs(partial(read_or_empty, Url(url)))
        except StoreError as error:
            raise MirrorUnavailable(str(error)) from None


def _record_load(state: State, is_first: bool) -> None:
    phase, folder, console, step = state.phase, state.folder, state.session.console, state.progress.step
    plan, source, repeated = phase.plan, phase.plan.source, folder.rewind(state.progress.step)
    if plan.undone:
        ahead = sum(max(0, stop - max(start, state.progress.samples)) for start, stop in state.skipped)
        given_up = state.progress.given_up | {"samples_given_up": state.progress.samples_given_up + ahead}
        data = phase.record.model_dump(include={"config", "data"})  # It may go on from an earlier start's.
        folder.event(
            "rollback", plan.undone.progress.step, to_step=step, skipped=state.skipped, **given_up, **data
        )
        console.warn(f"rolled back to step {step}; training will skip {ahead:,} sequences of the data")
    elif repeated and source.kind == "new":
        console.warn(f"starting again from step 0: the run logged {repeated} step(s) but has no checkpoint")
    elif repeated:
        console.say(f"{repeated} step(s) were logged after this checkpoint, and will be trained again")
    for key, change in () if plan.undone else phase.changes.items():
        console.say(f"changed {key}: {json.dumps(change['from'])} -> {json.dumps(change['to'])}")
    if source.kind == "init_from" and source.saved:
        _warn_of_other_windows(source.saved.spec.config, phase.config.model, console.warn)
    for notice in phase.data.notices:
        console.say(notice)
    details = {"changes": phase.changes, "data_changed": phase.data.changed}
    for line in phase.match.describe() if phase.match else ():
        console.say(line)
    if phase.match and (idle := [each.name for each in phase.match.from_seed if each.is_frozen]):
        console.warn(
            f"{len(idle):,} frozen tensor(s), such as {idle[0]}, are not loaded, and so stay as drawn"
        )
    if is_first and source.kind != "new":
        matched = {"tensors": phase.match.to_json()} if phase.match else {}
        folder.event(source.kind, step, checkpoint=str(source.checkpoint), **details, **matched)
    saved = source.continued
    if phase.is_new and saved and len(saved.phases) > len(phase.config.phases) and phase.steps.number:
        folder.event("phase", step, phase=phase.steps.number + 1, **details)
    if is_first and (source.kind != "resume" or not (folder.path / "config.yaml").exists()):
        folder.write_config(plan.config)


def _warn_of_other_windows(was: ModelConfig, now: ModelConfig, warn: Callable[[str], None]) -> None:
    """A config that says nothing of windows has none, which would drop the checkpoint's unnoticed."""
    if was.windowed_layers and (keys := [k for k in WINDOW_KEYS if getattr(was, k) != getattr(now, k)]):
        had, has = (
            " ".join(f"model.{k}={json.dumps(getattr(each, k))}" for k in keys) for each in (was, now)
        )
        warn(f"the weights of train.init_from were trained with {had}, and this run has {has}")


def _record_start(
    state: State, parameters: int, memory: GpuMemory | None, on_device: int, on_host: int
) -> None:
    phase, say = state.phase, state.session.console.say
    config, engine, layout, steps = phase.config, phase.engine, phase.layout, phase.steps
    model, compute, stages = config.model, engine.compute, _stage_summaries(engine.plans, engine.spec)
    depth = "+".join(str(stack.layers) for stack in model.stacks)
    if count := len(phase.plan.config.phases):
        say(f"phase {steps.number + 1} of {count + 1}: steps {steps.start + 1:,} to {steps.stop:,}")
    width = f"{model.hidden}{model.describe_streams()}{model.describe_experts()}{model.describe_window()}"
    active = parameters - idle_parameters(engine.spec)
    sizes = f"{parameters:,} parameters" + f" ({active:,} active)" * (active < parameters)
    say(f"model: {model.residual} {model.arch}, {depth} layers × {width}, {sizes}")
    derived = sorted(phase.plan.config.provenance.derived)
    if derived and not steps.number:
        values = (f"{key}={value_at(phase.record.config, key)}" for key in derived)
        say(f"derived for this model: {' '.join(values)}")
    say(f"ranks: {layout.ranks} ({layout}) on {compute.device.type} in {compute.precision}")
    for line in (*map(_stage_line, stages), *compute.describe(config)):
        say(line)
    if memory:
        say(f"memory before the first step: {memory}")
    if (zero := config.parallel.zero_settings) != Zero():
        held = byte_size(on_device) + f" on its GPU, and {byte_size(on_host)} on its host" * bool(on_host)
        divided = zero.describe(layout.size(*REPLICAS))
        say(f"ZeRO: {divided}; a rank's weights, gradients and optimizer state take {held}")
    if engine.stage.runtime.selective:
        _describe_selective(state)
    if engine.schedule.ranks > 1:
        say(f"schedule: {engine.schedule_description}")
    if model.experts and model.experts.active == 1 and model.experts.normalises:
        state.session.console.warn(
            "model.experts.normalise=true with one active expert makes every gate the same, so the router "
            "cannot learn from the loss"
        )
    if config.train.compile and model.experts:
        state.session.console.warn(
            "train.compile leaves out the layers with experts, which run on their own kernels"
        )
    say(f"optimizer: {engine.optimizer.description}")
    if config.optimizer.has_own_class and "optimizer.lr" in derived and not steps.number:
        state.session.console.warn(
            f"optimizer.lr is not set, so {config.optimizer.name} gets AdamW's default of "
            f"{config.optimizer.lr:g}, which may not suit it"
        )
    if frozen := sum(tensor.numel for tensor in engine.spec.tensors() if tensor.is_frozen):
        say(f"frozen: {frozen:,} parameters; the other {parameters - frozen:,} train")
    say(f"peak learning rates, from optimizer.lr={config.optimizer.lr:g} and {engine.scaling.describe()}:")
    for line in role_table(engine.scaling):
        say(line)
    for line in phase.data.describe(state.progress.samples + steps.samples, state.skipped):
        say(line)
    state.folder.event(
        "start",
        state.progress.step,
        version=__version__,
        run_id=phase.plan.identity.id,
        ranks=layout.ranks,
        layout=layout.record,
        **compute.facts(config),
        gpu_memory=memory and memory._asdict(),
        state_bytes=on_device,
        parameters=parameters,
        active_parameters=active,
        frozen_parameters=frozen,
        flops_per_token=token_flops(engine.spec),
        optimizer=engine.optimizer.description,
        depth_scaling=config.optimizer.depth_scaling,
        lr_multipliers=engine.scaling.lr_multipliers,
        stages=stages,
        config=phase.record.config,
        data=phase.record.data,
    )


def _describe_selective(state: State) -> None:
    phase, console = state.phase, state.session.console
    config, compute = phase.config, phase.engine.compute
    setting = setting_of(config, phase.engine.spec, phase.layout, compute.device.type == "cuda")
    if share := spared_share(replace(setting, native=compute.kernels.backend == "native")):
        console.say(f"recompute: selective, by which the layers keep {share:.0%} less for the backward pass")
        return
    cause = (
        "under train.compile, the compiler chooses what to keep"
        if config.train.compile
        else "it needs a built-in dense feed-forward, or the native kernels and one stream of a Post-LN rule"
    )
    console.warn(f"parallel.recompute=selective recomputes nothing here: {cause}. Try parallel.recompute=4")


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
