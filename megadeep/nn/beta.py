"""Applies DeepNorm's β to a user's own layers."""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from megadeep.nn.checks import check_positive
from megadeep.nn.projections import Projection, check_roles, projections_of
from megadeep.nn.wrapper import DeepNorm
from megadeep.rules import Rule, find_rule


def apply_beta(
    module: nn.Module,
    beta: float,
    rule: str | None = None,
    *,
    roles: Mapping[str, Sequence[str]] | None = None,
) -> list[str]:
    """Multiplies the weights that the rule names by `beta`, in place, and returns their names.

    If `module` holds `DeepNorm` wrappers, only their sublayers are scaled, so a whole model may be passed.
    Otherwise all of it is. `rule` defaults to each wrapper's own, or to "deepnorm" without wrappers.

    Queries and keys are known by the usual names of their layers. For other names, `roles` maps the end of a
    layer's path to the roles of its equal blocks of rows: {"attn.inputs": ["q", "k", "v"], "router": []}.
    """
    check_positive("beta", beta)
    check_roles(module, roles or {})
    embeddings = {layer.weight for layer in module.modules() if isinstance(layer, nn.Embedding)}

    # All are checked before any changes. A shared weight enters once.
    chosen: dict[Tensor, tuple[Projection, Rule]] = {}
    for path, layer, row in _branch_layers(module, rule):
        for projection in projections_of(path, layer, roles or {}):
            if set(projection.roles) & set(row.scaled_by_beta) and projection.weight not in embeddings:
                _check_scalable(projection)
                chosen.setdefault(projection.weight, (projection, row))
    if not chosen:
        raise ValueError(
            f"found nothing for β to scale in {type(module).__name__}: its branches have no value, output or "
            "feed-forward weight in an nn.MultiheadAttention, nn.Linear or nn.Conv1d, 2d or 3d"
        )

    with torch.no_grad():
        for (_, weight, packed), row in chosen.values():
            for role, rows in zip(packed, weight.chunk(len(packed)), strict=True):
                if role in row.scaled_by_beta:
                    rows.mul_(beta)
    return [projection.name for projection, _ in chosen.values()]


def _branch_layers(module: nn.Module, rule: str | None) -> Iterator[tuple[str, nn.Module, Rule]]:
    wrappers = [(path, layer) for path, layer in module.named_modules() if isinstance(layer, DeepNorm)]
    branches = [(f"{path}.sublayer".lstrip("."), layer.sublayer, layer.rule) for path, layer in wrappers]
    for prefix, branch, own_rule in branches or [("", module, "deepnorm")]:
        row = find_rule(own_rule if rule is None else rule)
        for path, layer in branch.named_modules(prefix=prefix):
            yield path, layer, row


def _check_scalable(projection: Projection) -> None:
    name, weight, roles = projection
    if nn.parameter.is_lazy(weight):
        raise ValueError(f"{name} has no values yet; run the lazy module once before applying β")
    if not isinstance(weight, nn.Parameter):
        raise ValueError(f"{name} is computed from other parameters; apply β before parametrizing it")
    if len(weight) % len(roles):
        raise ValueError(f"the {len(weight)} rows of {name} do not divide equally into {', '.join(roles)}")
