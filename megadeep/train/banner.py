"""What a run says of itself when it starts."""

from typing import Any

from megadeep.config.model import ModelConfig
from megadeep.model.cuts import StagePlan


def stage_summaries(plans: list[list[StagePlan]], model: ModelConfig) -> list[dict[str, Any]]:
    """One entry for each stack's part of each pipeline rank."""
    return [
        {"stage": stage, "stack": depth.stack, "layers": [layers[0], layers[-1]]}
        | model.constants(depth)._asdict()
        for stage, held in enumerate(plans)
        for plan in held
        for depth, layers in plan.layers.items()
    ]


def stage_line(summary: dict[str, Any]) -> str:
    first, last = summary["layers"]
    return (
        f"stage {summary['stage']}: {summary['stack']} layers {first}-{last}, "
        f"α {summary['alpha']:.6f}, β {summary['beta']:.6f}"
    )
