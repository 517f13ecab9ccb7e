"""A config's plan as JSON values."""

from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from megadeep.config.layout import Layout
from megadeep.config.programme import PhasePlan, programme
from megadeep.config.ranks import ranks_to_start
from megadeep.config.whole import Config
from megadeep.errors import UserError, blaming
from megadeep.model.cuts import idle_parameters
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.optim.patterns import check_patterns
from megadeep.optim.traits import optimizer_traits
from megadeep.plan.contents import CutModel
from megadeep.plan.documents import Documents, documents_of
from megadeep.plan.exporting import hf_obstacles, stock_class
from megadeep.plan.gpus import H100, Gpu
from megadeep.plan.memory import rank_memory
from megadeep.plan.parameters import whole_parameters
from megadeep.plan.phases import epochs_by_phase, layouts_in_turn, overrides_in
from megadeep.plan.ranges import ranged
from megadeep.plan.search import Choice, Cluster, Search, fits
from megadeep.plan.setting import ADAMW, OptimizerNeeds, Setting
from megadeep.plan.speed import mfu, step_speed
from megadeep.plan.step import rank_steps
from megadeep.plan.traffic import rank_traffic
from megadeep.plan.vocabulary import vocabulary_size
from megadeep.schedules.timeline import StageTimes, bubble

_RANKED_LAYOUTS = 8
_LONGEST_TRACED = 448  # tokens; it is the width of few layers, so attention's scores are known by their shape
_MEMORY_KEYS = (
    "weights",
    "gradients",
    "optimizer",
    "activations",
    "buffers",
    "peak",
    "host_copy",
    "offloaded",
)
_PHASE_TIMES = ("estimated_days", "estimated_gpu_hours", "estimated_mfu")
_PHASE_KEYS = (
    "layout",
    "estimated_peak_memory",
    "fits",
    *_PHASE_TIMES,
    *(f"{key}_range" for key in _PHASE_TIMES),
)


def spec_of(config: Config, vocabulary: VocabularySpec, device: str = "cpu") -> ModelSpec:
    """Returns the model's description. A user's classes are imported and traced, and only they need torch."""
    spec = ModelSpec(config.model, vocabulary, config.data.seq_len, freeze=config.train.freeze)
    if not config.model.own_classes:
        return spec
    import torch

    from megadeep.model.own.trial import try_own_classes

    length = min(config.data.seq_len, _LONGEST_TRACED)
    tried = try_own_classes(config.model, length, torch.device(device), config.parallel.context)
    return replace(spec, traces=tried.traces)


def optimizer_needs(config: Config) -> OptimizerNeeds:
    traits = optimizer_traits(config.optimizer)
    others = ADAMW.other_states if traits.whole_matrices else len(traits.state)
    return OptimizerNeeds(len(traits.state), others, traits.whole_matrices)


def setting_of(
    config: Config,
    spec: ModelSpec,
    layout: Layout,
    on_gpu: bool,
    document_length: int | None = None,
    gpu: Gpu = H100,
) -> Setting:
    train = config.train
    if on_gpu:
        gpu.check_precision(train.precision)
    if train.deterministic or not config.model.attend_across_documents or config.run.attention == "flash":
        gpu = gpu.with_flash_attention()
    bf16 = train.precision in ("bf16", "fp8") or (train.precision == "auto" and on_gpu)
    return Setting(
        CutModel(spec),
        config.parallel,
        layout,
        train.micro_batch,
        train.global_batch,
        bf16,
        on_gpu,
        native=config.run.kernels != "torch",
        optimizer=optimizer_needs(config),
        cuda_graphs=on_gpu and train.cuda_graphs,
        compiled=train.compile,
        document_length=document_length,
        gpu=gpu,
        fp8=train.precision == "fp8",
    )


def plan_config(
    config: Config, on_gpu: bool, cluster: Cluster | None, gpu: Gpu = H100, gpu_hours: float | None = None
) -> dict[str, Any]:
    """Plans the config's own layout or, given a `cluster`, the best layout that fits it.

    A cluster's phases are planned in turn, and the best layout's overrides cover them all. What does not fit
    the cluster's devices, or the `gpu` if there is no cluster, gets no estimate of its time.
    """
    room = cluster.device_memory if cluster else gpu.memory if on_gpu else None
    phases = programme(config)
    first = phases[0]
    size, origin = vocabulary_size(first.config)
    spec = spec_of(first.config, VocabularySpec(size))
    check_patterns(spec, first.config.optimizer)
    documents = [documents_of(phase.config) for phase in phases]
    settings = [_setting_in(*each, spec, on_gpu, gpu) for each in zip(phases, documents, strict=True)]
    plan: dict[str, Any] = _facts(first, documents[0]) | {"vocab_size_from": origin}
    chosen: list[tuple[Setting | None, list[str]]]
    if cluster:
        searches = [Search(setting, cluster) for setting in settings]
        best, ranking = _summarise_search(first, searches[0])
        layouts = layouts_in_turn(phases, searches, best) if config.phases else ()
        chosen = [(choice and choice.setting, overrides) for choice, overrides in layouts]
        plan |= ranking
        shown = best.setting if best else replace(settings[0], layout=first.config.layout())
    else:
        ranks = ranks_to_start(config)
        own = [_on_ranks(*each, ranks) for each in zip(phases, settings, strict=True)]
        chosen, shown = [(setting, []) for setting in own], own[0]
    plan = _summarise(shown, first.steps, room) | plan
    if on_gpu:
        plan["gpu"] = {"name": gpu.name, "basis": gpu.basis}
    if not config.phases:
        return plan | _budget(gpu_hours, [plan])
    rows = [
        _summarise_phase(phase, typical, *layout, room) | epochs
        for phase, typical, layout, epochs in zip(
            phases, documents, chosen, epochs_by_phase(phases), strict=True
        )
    ]
    if cluster and all(row["fits"] for row in rows):
        plan["layouts"][0]["overrides"] = [word for row in rows for word in row["overrides"]]
    return plan | {"phases": rows} | _budget(gpu_hours, rows)


def _budget(gpu_hours: float | None, phases: list[dict[str, Any]]) -> dict[str, Any]:
    """The tokens that so many GPU-hours buy, if all phases grow or shrink in proportion."""
    if gpu_hours is None:
        return {}
    key = "estimated_budget_tokens"
    if not all(phase["fits"] for phase in phases):
        return {"budget_gpu_hours": gpu_hours, key: None, f"{key}_range": None}
    tokens = sum(phase["tokens"] for phase in phases)
    hours = map(sum, zip(*(phase["estimated_gpu_hours_range"] for phase in phases), strict=True))
    return {"budget_gpu_hours": gpu_hours} | ranged(
        *({key: round(tokens * gpu_hours / each)} for each in hours)
    )


def _setting_in(
    phase: PhasePlan, documents: Documents | None, first: ModelSpec, on_gpu: bool, gpu: Gpu
) -> Setting:
    """The phase's own settings, on the fewest data ranks."""
    config, length = phase.config, documents.length if documents else None
    spec = replace(first, config=config.model, seq_len=config.data.seq_len, freeze=config.train.freeze)
    return setting_of(config, spec, config.parallel.layout(config.parallel.expert), on_gpu, length, gpu)


def _on_ranks(phase: PhasePlan, setting: Setting, ranks: int) -> Setting:
    with blaming(f"phases.{phase.number - 1}") if phase.number else nullcontext():
        return replace(setting, layout=phase.config.layout(ranks))


def _facts(phase: PhasePlan, documents: Documents | None) -> dict[str, Any]:
    """What holds of the first phase on any layout."""
    config, stock = phase.config, stock_class(phase.config.model)
    plan: dict[str, Any] = {"steps": phase.steps, "tokens": phase.tokens}
    plan["hf_export"] = {"class": stock and stock.name, "obstacles": hf_obstacles(config.model)}
    if config.model.own_classes:  # Not even --custom-code can export these.
        plan["hf_export"]["refused"] = config.model.own_classes
    length, origin = documents or (None, None)
    return plan | {"document_length": length, "document_length_from": origin}


def _summarise_phase(
    phase: PhasePlan,
    documents: Documents | None,
    setting: Setting | None,
    overrides: list[str],
    room: int | None,
) -> dict[str, Any]:
    """There is no `setting` if no layout of the phase uses all of a cluster's devices."""
    own = _summarise(setting, phase.steps, room) if setting else {"fits": False}
    return {
        "first_step": phase.start + 1,
        "last_step": phase.stop,
        "steps": phase.steps,
        "tokens": phase.tokens,
        "global_batch": phase.config.train.global_batch,
        "seq_len": phase.config.data.seq_len,
        "document_length": documents.length if documents else None,
        **{key: own.get(key) for key in _PHASE_KEYS},
        "overrides": overrides,
    }


def _summarise(setting: Setting, steps: int, room: int | None) -> dict[str, Any]:
    """`room` is a device's memory, where that is known."""
    spec, parallel, parameters = setting.spec, setting.parallel, whole_parameters(setting.model)
    stages, peak = [], 0
    for rank, step in enumerate(rank_steps(setting)):
        memory, plans = rank_memory(setting, rank), setting.shares[rank].plans
        peak = max(peak, memory.peak)
        parts = [part for plan in plans for part in plan.layers.items()]
        stages.append(
            {
                "stage": rank,
                "layers": [
                    {"stack": depth.stack, "first": held[0], "last": held[-1]} for depth, held in parts
                ],
                "estimated_memory": {key: getattr(memory, key) for key in _MEMORY_KEYS},
                "estimated_traffic": rank_traffic(setting, step),
            }
        )
    does_fit = None if room is None else fits(peak, room)
    if setting.on_gpu:
        speed = _summarise_speed(setting, steps, bool(does_fit))
        speed |= (
            _fp8_speedup("estimated_fp8_speedup", setting, replace(setting, fp8=False))
            if setting.fp8 and does_fit
            else {}
        )
    else:  # There is no model of a CPU, so its stages count as equal.
        times = [StageTimes(1, 1, 1)] * parallel.stages
        speed = {"estimated_bubble": bubble(setting.schedule, setting.micro_batches, times)}
    return {
        "parameters": parameters.total,
        "active_parameters": parameters.total - idle_parameters(spec),
        "trained_parameters": parameters.total - parameters.frozen,
        "vocab_size": spec.vocabulary.size,
        "constants": {depth.stack: spec.constants_of(depth)._asdict() for depth in spec.config.stacks},
        "device": "cuda" if setting.on_gpu else "cpu",
        "precision": "fp8" if setting.fp8 else "bf16" if setting.bf16 else "fp32",
        "layout": parallel.model_dump() | setting.layout.degrees | {"micro_batch": setting.micro_batch},
        "allows_cuda_graphs": setting.can_use_graphs,
        "micro_batches": setting.micro_batches,
        "estimated_peak_memory": peak,
        "device_memory": room,
        "fits": does_fit,
        **speed,
        "checkpoint_bytes": 4 * (parameters.total + parameters.states(setting.optimizer)),
        "stages": stages,
    }


def _summarise_speed(setting: Setting, steps: int, does_fit: bool) -> dict[str, Any]:
    def figures(seconds: float) -> dict[str, float]:
        return {
            "estimated_step_seconds": seconds,
            "estimated_tokens_per_second": setting.global_batch * setting.spec.seq_len / seconds,
            "estimated_mfu": mfu(setting, seconds),
            "estimated_days": steps * seconds / 86_400,
            "estimated_gpu_hours": steps * seconds / 3600 * setting.layout.ranks,
        }

    speed, realistic = (step_speed(replace(setting, realistic=on)) for on in (False, True))
    timed = ranged(figures(speed.seconds), figures(realistic.seconds))
    timed["estimated_host_bound"] = speed.host_bound or realistic.host_bound
    return {"estimated_bubble": speed.bubble, **(timed if does_fit else dict.fromkeys(timed))}


def _fp8_speedup(key: str, in_fp8: Setting, in_bf16: Setting) -> dict[str, Any]:
    def speedup(realistic: bool) -> dict[str, float]:
        bf16, fp8 = (step_speed(replace(setting, realistic=realistic)) for setting in (in_bf16, in_fp8))
        return {key: bf16.seconds / fp8.seconds}

    return ranged(speedup(False), speedup(True))


def _summarise_search(phase: PhasePlan, search: Search) -> tuple[Choice | None, dict[str, Any]]:
    """The best choice that fits, if any, and the ranking."""
    fitting = search.fastest(_RANKED_LAYOUTS)

    def row(choice: Choice) -> dict[str, Any]:
        does_fit = fits(choice.peak_memory, search.cluster.device_memory)
        relative = choice.speed.seconds / fitting[0].speed.seconds if fitting and does_fit else None
        return {
            "settings": choice.settings,
            "overrides": overrides_in(phase, choice),
            "data_ranks": choice.setting.layout.data,
            "estimated_peak_memory": choice.peak_memory,
            "fits": does_fit,
            "estimated_relative_time": relative,
            **_summarise_speed(choice.setting, phase.steps, does_fit),
        }

    ranking: dict[str, Any] = {"cluster": search.cluster._asdict(), "own_layout": None}
    with suppress(UserError):  # It may not suit so many devices.
        own = replace(search.base, layout=phase.config.layout(search.cluster.devices))
        ranking["own_layout"] = row(search.judge(own))
    ranking["layouts"] = [row(choice) for choice in fitting]
    if not fitting:
        leanest = search.leanest()
        return None, ranking | {
            "leanest": leanest and row(leanest),
            "host_memory_to_fit": search.host_memory_to_fit(),
        }
    if search.base.fp8:  # Its copies of the weights may force a slower layout than bf16 needs.
        for rival in Search(replace(search.base, fp8=False), search.cluster).fastest(1):
            ranking |= _fp8_speedup("estimated_fp8_speedup_over_best", fitting[0].setting, rival.setting)
    return fitting[0], ranking
