"""Checking the globs of `train.freeze` and `optimizer.groups` against a model's tensors."""

import difflib
from fnmatch import filter as matching

from megadeep.config.optimizer import OptimizerConfig
from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec

_NAMES_COMPARED = 500  # with a misspelt pattern; a deep model has tens of thousands


def check_patterns(spec: ModelSpec, optimizer: OptimizerConfig) -> None:
    """Refuses a pattern that would have no effect, and a model that has nothing to train."""
    names = [tensor.name for tensor in spec.tensors()] if spec.freeze or optimizer.groups else []
    for pattern in spec.freeze:
        _matches("train.freeze", pattern, names)
    taken: set[str] = set()
    for number, group in reversed(list(enumerate(optimizer.groups))):
        found = _matches(f"optimizer.groups.{number}", group.match, names)
        if taken.issuperset(found):
            raise UserError(
                f"optimizer.groups.{number} would have no effect: later groups match all that "
                f"{group.match!r} does, and a tensor takes the last group that matches it. Move it down"
            )
        taken.update(found)
    if spec.freeze and spec.config.experts:
        _refuse_partly_frozen_experts(spec)
    if not any(tensor.trains for tensor in spec.tensors()):
        raise UserError("train.freeze freezes every tensor, so there is nothing to train")


def _refuse_partly_frozen_experts(spec: ModelSpec) -> None:
    """One grouped GEMM computes the gradients of all of a mixture's experts."""
    assert spec.config.experts is not None
    for depth in spec.config.stacks:
        for layer in spec.config.experts.mixture_layers(depth.layers):
            first: dict[object, TensorSpec] = {}
            for each in spec.layer_tensors(depth, layer):
                other = first.setdefault((each.sublayer, each.kind, each.split, each.expert is None), each)
                if each.sublayer == "ffn" and each.split and other.trains != each.trains:
                    frozen, thawed = sorted((each, other), key=lambda tensor: tensor.trains)
                    raise UserError(
                        f"train.freeze matches {frozen.name} but not {thawed.name}, which one GEMM computes "
                        "together. Freeze both, or give one a small lr_scale in optimizer.groups"
                    )


def _matches(key: str, pattern: str, names: list[str]) -> list[str]:
    if found := matching(names, pattern):
        return found
    some = names[:_NAMES_COMPARED] + names[-3:]
    like = matching(names, f"*{pattern}*") or difflib.get_close_matches(pattern[:200], some, 1, cutoff=0)
    raise UserError(
        f"{key}: {pattern!r} matches no tensor. A pattern must match a whole name, such as {like[0]}, "
        "and * stands for any text"
    )
