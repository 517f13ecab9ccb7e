"""Optimizer parameter groups for a model built from `DeepNorm` wrappers."""

import math
from collections import defaultdict
from typing import Any

from torch import nn

from megadeep.multipliers import Stack, by_depth
from megadeep.nn.checks import check_positive
from megadeep.nn.wrapper import DeepNorm
from megadeep.rules import Depth, find_rule


def parameter_groups(
    model: nn.Module, lr: float, weight_decay: float = 0.01, *, sublayers: int | None = None
) -> list[dict[str, Any]]:
    """Parameter groups with the rule's learning-rate multipliers, and no weight decay on norms and biases.

    The multipliers come from `sublayers`, which is by default the number of wrappers in `model`.
    """
    check_positive("lr", lr)
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay={weight_decay} must not be negative")
    wrappers = [layer for layer in model.modules() if isinstance(layer, DeepNorm)]
    if not wrappers:
        raise ValueError(f"{type(model).__name__} holds no megadeep.nn.DeepNorm, so it has no rule to follow")
    sublayers = len(wrappers) if sublayers is None else sublayers
    check_positive("sublayers", sublayers)

    depth = Depth("decoder", layers=math.ceil(sublayers / 2))
    lr_multipliers: dict[nn.Parameter, float] = {}
    for wrapper in wrappers:
        multipliers = by_depth(
            Stack(find_rule(wrapper.rule), depth.sublayers, 1, 1, lambda role: 1), "fitted", False
        )
        lr_multipliers |= dict.fromkeys(wrapper.sublayer.parameters(), multipliers["branches"].lr)
        if wrapper.norm is not None:
            lr_multipliers |= dict.fromkeys(wrapper.norm.parameters(), multipliers["stream_norms"].lr)
    members: dict[tuple[float, float], list[nn.Parameter]] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decay = weight_decay if _decays(model, name, parameter) else 0.0
            members[lr * lr_multipliers.get(parameter, 1.0), decay].append(parameter)
    # The full learning rate comes first, where logging code looks for it.
    return [
        {"params": members[group_lr, decay], "lr": group_lr, "weight_decay": decay}
        for group_lr, decay in sorted(members, reverse=True)
    ]


def _decays(model: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    owner, _, attribute = name.rpartition(".")
    in_norm = isinstance(model.get_submodule(owner), nn.LayerNorm | nn.RMSNorm)
    return parameter.ndim > 1 and not in_norm and "bias" not in attribute
