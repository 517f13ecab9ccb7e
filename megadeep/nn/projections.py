"""Finds the projections in a user's module, and the role that each plays: q, k, v and so on."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor, nn

ROLES = ("q", "k", "v", "out", "up", "gate", "down")

_QKV = ("q", "k", "v")
_ATTENTION_WEIGHTS = {
    "in_proj_weight": _QKV,
    "q_proj_weight": ("q",),
    "k_proj_weight": ("k",),
    "v_proj_weight": ("v",),
}
_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_AFFIXES = re.compile(r"^(to|linear|proj|fc|w)_?|_?(projection|proj|linear|lin|layer)$")
_ROLES_BY_STEM = {
    "q": ("q",),
    "query": ("q",),
    "queries": ("q",),
    "qs": ("q",),
    "k": ("k",),
    "keys": ("k",),
    "ks": ("k",),
    "key": ("k",),
    "qk": ("q", "k"),
    "kv": ("k", "v"),
    "qkv": _QKV,
    "c_attn": _QKV,
    "v": ("v",),
    "value": ("v",),
    "values": ("v",),
    "up": ("up",),
    "gate": ("gate",),
    "down": ("down",),
}
_ANY_OTHER = ("out",)  # For unknown names. `is` tells it apart from an "out" that the user has given.


class Projection(NamedTuple):
    name: str
    weight: Tensor
    roles: Sequence[str]  # of equal blocks of rows, in order
    bias: Tensor | None


def branch_projections(
    path: str, branch: nn.Module, roles: Mapping[str, Sequence[str]], width: int | None = None
) -> list[Projection]:
    """Finds the projections in `branch`. Given the stream's `width`, it also tells `up` from `down`."""
    found = [
        projection
        for name, layer in branch.named_modules(prefix=path)
        for projection in _projections_of(name, layer, roles)
    ]
    if width is None or any(set(each.roles) & set(_QKV) for each in found):
        return found
    unknown = [each for each in found if each.roles is _ANY_OTHER and not nn.parameter.is_lazy(each.weight)]
    to_stream = [each.name for each in found if "down" in each.roles]
    to_stream = to_stream or [each.name for each in unknown if len(each.weight) == width][-1:]
    guesses = {each.name: ("down",) if each.name in to_stream else ("up",) for each in unknown}
    if not to_stream or len(found) < 2:
        return found
    return [each._replace(roles=guesses.get(each.name, each.roles)) for each in found]


def _projections_of(path: str, layer: nn.Module, roles: Mapping[str, Sequence[str]]) -> Iterator[Projection]:
    """The projections that `layer` holds itself, without those of its children."""
    prefix = f"{path}." if path else ""
    if isinstance(layer, nn.MultiheadAttention):
        for attribute, packed in _ATTENTION_WEIGHTS.items():
            if (weight := getattr(layer, attribute)) is not None:
                yield Projection(prefix + attribute, weight, packed, layer.in_proj_bias)
    elif isinstance(layer, _LAYERS):
        given = [packed for ending, packed in roles.items() if _ends_with(path, ending)]
        weight = layer.weight
        own = given[0] if given else _roles_by_name(path, weight)
        yield Projection(prefix + "weight", weight, own, layer.bias)


def check_roles(module: nn.Module, roles: Mapping[str, Sequence[str]]) -> None:
    paths = [path for path, layer in module.named_modules() if isinstance(layer, _LAYERS)]
    for ending, packed in roles.items():
        if not any(_ends_with(path, ending) for path in paths):
            raise ValueError(f"roles names {ending!r}, but no linear or convolution layer is called that")
        if not set(packed) <= set(ROLES):
            raise ValueError(f"roles[{ending!r}]={packed!r} must be a list drawn from {', '.join(ROLES)}")


def _ends_with(path: str, ending: str) -> bool:
    return f".{path}".endswith(f".{ending}")


def _roles_by_name(path: str, weight: Tensor) -> Sequence[str]:
    name = path.rpartition(".")[2]
    stem = _AFFIXES.sub("", name.lower())
    packed = _ROLES_BY_STEM.get(stem, _ANY_OTHER)
    if stem == "in" and not nn.parameter.is_lazy(weight) and len(weight) == 3 * weight.shape[1]:
        packed = _QKV  # `in_proj`, as PyTorch's own attention calls it
    # GPT-NeoX's layer alternates q, k and v by head, and grouped-query attention has fewer rows of k and v.
    uneven = packed == _QKV and not nn.parameter.is_lazy(weight) and len(weight) != 3 * weight.shape[1]
    if stem == "query_key_value" or uneven:
        raise ValueError(
            f"cannot tell which rows of {path} are q, k and v; "
            f"list its equal blocks of rows, as in roles={{{name!r}: ['q', 'q', 'k', 'v']}}"
        )
    return packed
