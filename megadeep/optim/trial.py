"""Trying a user's optimizer before the run, to refuse one whose result would depend on the layout."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from megadeep.config.optimizer import OptimizerConfig
from megadeep.config.own_code import reporting
from megadeep.errors import UserError
from megadeep.optim.own import Call, Tensors, caller
from megadeep.optim.scaling import Hyperparameters
from megadeep.optim.traits import optimizer_traits, own_optimizer

# Each step's number, and the size of its gradients. Some optimizers act only now and then, or above a norm.
_STEPS = ((1, 1.0), (2, 1e-4), (3, 10.0), (10, 1e-2), (100, 1.0), (1000, 1e-2))
_CUTS = (0, 1, 100, 357, 1024)
_MATRICES = ((24, 40), (40, 24), (32, 32))
_LR, _HYPERPARAMETERS = 0.01, Hyperparameters(1.0, 1e-8, 0.1)
_TOLERANCE = 1e-4  # A kernel may round the last elements of a range in another way than the others.
_DEEPEST = 4  # levels of an instance's attributes that are compared


def try_optimizer(config: OptimizerConfig, device: torch.device) -> None:
    """Takes a few steps on made-up tensors with the class that `optimizer.name` names."""
    traits, optimizer, setting = (
        optimizer_traits(config),
        own_optimizer(config),
        f"optimizer.name={config.name}",
    )
    generator, attributes = torch.Generator().manual_seed(0), _frozen_copy(optimizer)
    for shape in _MATRICES if traits.whole_matrices else [_CUTS[-1:]]:
        first = 0.1 * torch.randn(shape, generator=generator).to(device)
        before = {"weight": first} | {name: torch.zeros_like(first) for name in traits.state}
        for step, size in _STEPS:
            gradient = size * torch.randn(shape, generator=generator) * torch.logspace(-2, 0, shape[-1])
            if not traits.whole_matrices:
                gradient[50:60] = 0  # as in the embedding of a token that has not occurred
            before["gradient"] = gradient.to(device)
            after = _stepped(caller(optimizer, traits), before, step, setting)
            if changed := [key for key, now in _frozen_copy(optimizer).items() if now != attributes.get(key)]:
                raise UserError(
                    f"{setting} changes self.{changed[0]} in `update`. That is not saved, and each rank "
                    "would have its own; keep it in `state`, or compute it from `step`"
                )
            if not all(each.isfinite().all() for each in after.values()):
                zeros = "" if traits.whole_matrices else ", some of them zero"
                raise UserError(f"{setting} makes values that are not finite from ordinary gradients{zeros}")
            again = _stepped(caller(own_optimizer(config), traits), before, step, setting)
            if not all(torch.equal(after[kind], again[kind]) for kind in after):
                raise UserError(
                    f"{setting} gives two results for the same input, so it draws random numbers or keeps "
                    "something outside `state`. The run would depend on the layout and on its resumes"
                )
            if not traits.whole_matrices:
                cut = _stepped(caller(optimizer, traits), before, step, setting, _CUTS)
                _refuse_dependence_on_cuts(before, after, cut, setting)
            before = after
        if torch.equal(before["weight"], first):
            raise UserError(f"{setting} has not changed the weight; `update` must change it in place")


def _stepped(call: Call, before: Tensors, step: int, setting: str, cuts: tuple[int, ...] = ()) -> Tensors:
    """A copy of the weight and the state after one step: in one call, or in one between each two `cuts`."""
    tensors = {kind: each.clone() for kind, each in before.items()}
    for start, stop in pairwise(cuts or (0, None)):
        part = {kind: each[start:stop] for kind, each in tensors.items()}
        with reporting(
            f"{setting} failed on a weight of shape {list(part['weight'].shape)}", "optimizer.options"
        ):
            call(part, _HYPERPARAMETERS, _LR, step)
    del tensors["gradient"]
    return tensors


def _refuse_dependence_on_cuts(before: Tensors, whole: Tensors, cut: Tensors, setting: str) -> None:
    for kind, want in whole.items():
        rounding = 4 * torch.finfo(want.dtype).eps * want.norm()
        if not (cut[kind] - want).norm() <= _TOLERANCE * (want - before[kind]).norm() + rounding:
            raise UserError(
                f"{setting} gives another {kind} when its range is cut in pieces, as each layout cuts it. "
                "Treat each element by itself, with no norm or mean, or set whole_matrices = True"
            )


def _frozen_copy(value: Any, depth: int = _DEEPEST) -> Any:
    """What an object holds now, in a form that `==` compares."""
    if isinstance(value, Tensor):
        return repr(value.tolist())
    if not depth:
        return None
    if isinstance(value, list | tuple):
        return [_frozen_copy(each, depth - 1) for each in value]
    if isinstance(value, dict):
        return {key: _frozen_copy(each, depth - 1) for key, each in value.items()}
    if hasattr(value, "__dict__") and (depth == _DEEPEST or not callable(value)):
        return _frozen_copy(vars(value), depth - 1)
    return repr(value)
