"""A config's plan as JSON values."""

from typing import Any

from megadeep.config.whole import Config
from megadeep.errors import UserError
from megadeep.model.cuts import plan_ranks
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.plan.exporting import hf_class, hf_obstacles
from megadeep.plan.memory import Memory, rank_memory
from megadeep.plan.parameters import parameter_count
from megadeep.plan.search import Choice, Cluster, choices
from megadeep.plan.setting import Setting
from megadeep.plan.speed import rank_traffic
from megadeep.plan.vocabulary import vocabulary_size

CHECKPOINT_BYTES_PER_PARAMETER = 12


def setting_of(config: Config, spec: ModelSpec, data: int, on_gpu: bool) -> Setting:
    train = config.train
    bf16 = train.precision == "bf16" or (train.precision == "auto" and on_gpu)
    return Setting(
        spec,
        config.parallel,
        data,
        train.micro_batch,
        train.global_batch,
        bf16,
        on_gpu,
        config.run.kernels != "torch",
    )


def plan_config(config: Config, on_gpu: bool, cluster: Cluster | None) -> dict[str, Any]:
    """Of the config's own layout or, for a cluster, of the best one that fits."""
    if config.model.own_classes:
        raise UserError(
            f"plan cannot count the parameters and activations of {' and '.join(config.model.own_classes)}; "
            "set that to null, to plan for built-in layers of a similar size"
        )
    size, origin = vocabulary_size(config)
    spec = ModelSpec(config.model, VocabularySpec(size), config.data.seq_len)
    plan: dict[str, Any] = {"vocab_size_from": origin}
    plan["hf_export"] = {"class": hf_class(config.model), "obstacles": hf_obstacles(config.model)}
    if cluster:
        best, ranking = _summarise_search(setting_of(config, spec, 1, on_gpu), cluster)
        plan |= ranking
        if best:
            return _summarise(best) | plan
    return _summarise(setting_of(config, spec, config.data_degree(None), on_gpu)) | plan


def _summarise(setting: Setting) -> dict[str, Any]:
    spec, parallel, parameters = setting.spec, setting.parallel, parameter_count(setting.spec)
    stages = []
    for rank, plans in enumerate(plan_ranks(spec, parallel)):
        memory = rank_memory(setting, rank, plans)
        parts = [part for plan in plans for part in plan.layers.items()]
        stages.append(
            {
                "stage": rank,
                "layers": [
                    {"stack": depth.stack, "first": held[0], "last": held[-1]} for depth, held in parts
                ],
                "estimated_memory": dict(zip(Memory._fields[:-1], memory, strict=False))
                | {"peak": memory.peak, "host_copy": memory.host_copy},
                "estimated_traffic": rank_traffic(setting, plans)._asdict(),
            }
        )
    return {
        "parameters": parameters,
        "vocab_size": spec.vocabulary.size,
        "constants": {depth.stack: spec.constants_of(depth)._asdict() for depth in spec.config.stacks},
        "device": "cuda" if setting.on_gpu else "cpu",
        "precision": "bf16" if setting.bf16 else "fp32",
        "layout": parallel.model_dump() | {"data": setting.data, "micro_batch": setting.micro_batch},
        "micro_batches": setting.micro_batches,
        "estimated_bubble": setting.bubble,
        "checkpoint_bytes": CHECKPOINT_BYTES_PER_PARAMETER * parameters,
        "stages": stages,
    }


def _summarise_search(base: Setting, cluster: Cluster) -> tuple[Setting | None, dict[str, Any]]:
    """The best setting that fits, if any, and the ranking."""
    fitting, leanest = choices(base, cluster)

    def row(choice: Choice) -> dict[str, Any]:
        return {
            "overrides": choice.overrides,
            "estimated_peak_memory": choice.peak_memory,
            "estimated_bubble": choice.setting.bubble,
            "estimated_relative_time": choice.seconds / fitting[0].seconds if fitting else None,
        }

    ranking = {"cluster": cluster._asdict(), "layouts": [row(choice) for choice in fitting]}
    if not fitting:
        return None, ranking | {"leanest": leanest and row(leanest)}
    return fitting[0].setting, ranking
