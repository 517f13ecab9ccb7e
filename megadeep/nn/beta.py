"""Applies DeepNorm's β to a user's own layers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

import torch
from torch import Tensor, nn

from megadeep.nn.checks import check_choice, check_constant
from megadeep.nn.projections import Projection, branch_projections, check_roles
from megadeep.nn.wrapper import DeepNorm
from megadeep.rules import BetaPlacement, RuleSpec, find_rule


def apply_beta(
    module: nn.Module,
    beta: float,
    rule: str | RuleSpec | None = None,
    *,
    roles: Mapping[str, Sequence[str]] | None = None,
    beta_placement: BetaPlacement = "published",
) -> list[str]:
    """Multiplies the weights that the rule names by `beta`, in place, and returns their names.

    If `module` holds `DeepNorm` wrappers, only their sublayers are scaled, so a whole model may be passed.
    Otherwise all of it is. `rule` defaults to each wrapper's own, or to "deepnorm" without wrappers.

    Queries and keys are known by the usual names of their layers. For other names, `roles` maps the end of a
    layer's path to the roles of its equal blocks of rows: {"attn.inputs": ["q", "k", "v"], "router": []}.
    `beta_placement="output"` gives a feed-forward's last layer β², and leaves its others alone.
    """
    check_constant("beta", beta)
    check_choice("beta_placement", beta_placement, get_args(BetaPlacement))
    check_roles(module, roles or {})
    embeddings = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}

    # All are checked before any changes. A shared weight enters once.
    chosen: dict[Tensor, tuple[Projection, RuleSpec]] = {}
    spared = {"up", "gate"} if beta_placement == "output" else set()
    for projection, row in _projections(module, rule, roles or {}):
        if set(projection.roles) & set(row.scaled_by_beta) - spared and projection.weight not in embeddings:
            _check_scalable(projection)
            chosen.setdefault(projection.weight, (projection, row))
    if not chosen:
        raise ValueError(
            f"found nothing for β to scale in {type(module).__name__}: its branches have no value, output or "
            "feed-forward weight in an nn.MultiheadAttention, nn.Linear or nn.Conv1d, 2d or 3d"
        )

    if spared and not any("down" in projection.roles for projection, _ in chosen.values()):
        raise ValueError(
            f"beta_placement='output' found no feed-forward in {type(module).__name__}; "
            "name its layers, as in roles={'fc1': ['up'], 'fc2': ['down']}"
        )

    with torch.no_grad():
        for (_, weight, packed, _), row in chosen.values():
            for role, rows in zip(packed, weight.chunk(len(packed)), strict=True):
                rows.mul_(row.gain(role, beta, beta_placement))
    return [projection.name for projection, _ in chosen.values()]


def _projections(
    module: nn.Module, rule: str | RuleSpec | None, roles: Mapping[str, Sequence[str]]
) -> Iterator[tuple[Projection, RuleSpec]]:
    wrappers = [(path, layer) for path, layer in module.named_modules() if isinstance(layer, DeepNorm)]
    branches: list[tuple[str, nn.Module, str, int | None]] = [
        (f"{path}.sublayer".lstrip("."), layer.sublayer, layer.rule, layer.d_model)
        for path, layer in wrappers
    ]
    for path, branch, own_rule, width in branches or [("", module, "deepnorm", None)]:
        row = rule if isinstance(rule, RuleSpec) else find_rule(own_rule if rule is None else rule)
        for projection in branch_projections(path, branch, roles, width):
            yield projection, row


def _check_scalable(projection: Projection) -> None:
    name, weight, roles, _ = projection
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"{name} has no values yet; run the lazy module once before applying β")
    if not isinstance(weight, nn.Parameter):
        raise ValueError(f"{name} is computed from other parameters; apply β before parametrizing it")
    if len(weight) % len(roles):
        raise ValueError(f"the {len(weight)} rows of {name} do not divide equally into {', '.join(roles)}")
