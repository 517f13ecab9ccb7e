"""Optimizer parameter groups for a model built from `DeepNorm` wrappers."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Literal, get_args

from torch import Tensor, nn

from megadeep.description.attention import attention_influences
from megadeep.description.feed_forward import feed_forward_influences
from megadeep.multipliers import Multipliers, Recipe, Stack, by_depth, by_width
from megadeep.nn.checks import check_choice, check_constant, check_positive
from megadeep.nn.projections import Projection, branch_projections, check_roles
from megadeep.nn.wrapper import DeepNorm
from megadeep.rules import BetaPlacement, Depth, find_rule


def parameter_groups(
    model: nn.Module,
    lr: float,
    weight_decay: float = 0.01,
    *,
    sublayers: int | None = None,
    depth_scaling: Recipe = "derived",
    optimizer: Literal["adamw", "muon"] = "adamw",
    eps: float = 1e-8,
    base_hidden: int | None = None,
    beta: float | None = None,
    beta_placement: BetaPlacement = "published",
    roles: Mapping[str, Sequence[str]] | None = None,
) -> list[dict[str, Any]]:
    """Parameter groups with the trainer's multipliers, and no weight decay on norms and biases.

    The multipliers come from `sublayers`, which is by default the number of wrappers in `model`. `beta`,
    `beta_placement` and `roles` are what `apply_beta` was given; β is by default the rule's for one stack.
    With `optimizer="muon"`, each group's "muon" says which optimizer it is for.
    """
    check_positive("lr", lr)
    check_positive("eps", eps)
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay={weight_decay} must not be negative")
    check_choice("depth_scaling", depth_scaling, get_args(Recipe))
    check_choice("optimizer", optimizer, ("adamw", "muon"))
    check_choice("beta_placement", beta_placement, get_args(BetaPlacement))
    check_roles(model, roles or {})
    wrappers = {path: layer for path, layer in model.named_modules() if isinstance(layer, DeepNorm)}
    if not wrappers:
        raise ValueError(f"{type(model).__name__} holds no megadeep.nn.DeepNorm, so it has no rule to follow")
    sublayers = len(wrappers) if sublayers is None else sublayers
    for name, value in {"sublayers": sublayers, "base_hidden": base_hidden}.items():
        if value is not None:
            check_positive(name, value)
    if beta is not None:
        check_constant("beta", beta)

    depth, muon = Depth("decoder", layers=math.ceil(sublayers / 2)), optimizer == "muon"
    decayed = {parameter for name, parameter in model.named_parameters() if _decays(model, name, parameter)}
    multipliers: dict[Tensor, Multipliers] = {}
    for_muon: set[Tensor] = set()
    for path, wrapper in wrappers.items():
        rule, found = find_rule(wrapper.rule), []
        if depth_scaling == "derived":
            found = branch_projections(f"{path}.sublayer", wrapper.sublayer, roles or {}, wrapper.d_model)
        own_beta, gated = beta or rule.constants(depth).beta, any("gate" in each.roles for each in found)
        gain = partial(rule.gain, beta=own_beta, placement=beta_placement)
        stack = Stack(rule, depth.sublayers, wrapper.alpha, own_beta, gain)
        influences = attention_influences("attn", stack, stack.reads, qk_norm=False)
        influences |= feed_forward_influences("ffn", stack, gated)
        for parameter, groups in _groups(wrapper, found):
            is_matrix = parameter in decayed
            if muon and is_matrix and parameter.ndim == 2:
                for_muon.add(parameter)
            # Muon's rates are not for a convolution, which AdamW trains.
            table = by_depth(
                stack, influences, depth_scaling, muon and (parameter in for_muon or not is_matrix)
            )
            fallback = table.get("branches" if is_matrix else "branch_vectors", table["branches"])
            # Rows that share a parameter take the lowest of their rates.
            chosen = min((table.get(group, Multipliers()) for group in groups), default=fallback)
            if is_matrix and base_hidden:
                chosen = chosen.times(by_width(wrapper.d_model / base_hidden, parameter in for_muon))
            multipliers[parameter] = chosen

    members: dict[tuple[float, float, float, bool], list[nn.Parameter]] = defaultdict(list)
    for parameter in model.parameters():
        if parameter.requires_grad:
            own = multipliers.get(parameter, Multipliers())
            decay = weight_decay * own.decay * (parameter in decayed)
            members[lr * own.lr, decay, own.eps, parameter in for_muon].append(parameter)
    # The full learning rate comes first, where logging code looks for it.
    return [
        {"params": members[key], "lr": key[0], "weight_decay": key[1]}
        | ({"eps": eps * key[2]} if (depth_scaling == "derived" or base_hidden) and not key[3] else {})
        | ({"muon": key[3]} if muon else {})
        for key in sorted(members, key=lambda key: (key[0] == lr, key), reverse=True)
    ]


def _groups(wrapper: DeepNorm, projections: list[Projection]) -> Iterator[tuple[Tensor, list[str]]]:
    """Yields each parameter of a wrapper, with the names of its groups in `by_depth`, if they are known."""
    known: dict[Tensor | None, list[str]] = defaultdict(list)
    for _, weight, roles, bias in projections:
        groups = [f"{'ffn' if role in ('up', 'gate', 'down') else 'attn'}.{role}" for role in roles]
        known[weight] += groups
        known[bias] += [f"{group}.bias" for group in groups]
    for parameter in wrapper.sublayer.parameters():
        yield parameter, known[parameter]
    for norm, group in ((wrapper.norm, "stream_norms"), (wrapper.input_norm, "input_norms")):
        for parameter in norm.parameters() if norm else ():
            yield parameter, [group]


def _decays(model: nn.Module, name: str, parameter: nn.Parameter) -> bool:
    owner, _, attribute = name.rpartition(".")
    in_norm = isinstance(model.get_submodule(owner), nn.LayerNorm | nn.RMSNorm)
    return parameter.ndim > 1 and not in_norm and "bias" not in attribute
