"""`grow --experts`: the same function as a mixture of experts. docs/growing.md gives the reasoning."""

from dataclasses import replace
from typing import Any

import torch

from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.optim.state import OptimizerShard
from megadeep.optim.traits import BUILT_IN
from megadeep.parallel.shard import Shard

DEFAULT_ACTIVE = 2


def upcycled_experts(dense: ModelConfig, count: int, active: int) -> dict[str, Any]:
    """The `model.experts` under which copies of the feed-forward add up to it: their gates sum to 1.

    While the copies are equal, only a balance loss gives the router a gradient. Without one it would get
    rounding errors, which depend on the layout, and which Muon and Adam scale up to a whole step.
    """
    if dense.experts is not None:
        raise UserError(f"--experts is for a dense model; the checkpoint has {dense.experts.count} already")
    if active == 1:
        raise UserError("--active 1 would make every gate 1, so the router could not learn; give 2 or more")
    if active > count:
        raise UserError(f"--experts {count} is fewer than the {active} that each token goes to (--active)")
    sizes = {"count": count, "active": active, "ffn_hidden": dense.ffn_width}
    return sizes | {"normalise": True, "scale": 1, "balance": "sequence"}


class Upcycling:
    """Makes the tensors of the `new` model from its `base`: the same, with only `old`'s experts."""

    def __init__(self, new: ModelSpec, old: ModelConfig, seed: int) -> None:
        self.experts, self.seed = new.config.experts, seed
        self.base = replace(new, config=new.config.model_copy(update={"experts": old.experts}))
        self._by_name = {each.name: each for each in self.base.tensors()}
        self._by_place = {_place(each): each for each in self._by_name.values()}

    def source(self, tensor: TensorSpec) -> TensorSpec | None:
        """The base model's tensor that this one is a copy of. A new router has none."""
        return self._by_name.get(tensor.name) or self._by_place.get(_place(tensor))

    def upcycled(self, shard: Shard, old: OptimizerShard | None) -> OptimizerShard:
        """A whole tensor with its optimizer state, from its source's. Without state, it starts anew."""
        if old is None:
            shard.write_initial_values(self.seed, weight := torch.empty(len(shard.span)))
            return OptimizerShard([(shard, 0)], True, {"weight": weight}, None)
        if shard.name in self._by_name or self.experts is None:
            return OptimizerShard([(shard, 0)], True, old.state, old.optimizer)
        if old.optimizer not in BUILT_IN:
            return OptimizerShard([(shard, 0)], True, {"weight": old.state["weight"]}, None)
        # An expert gets active / count of the tokens, each at a gate of about 1 / active. That divides the
        # gradient's mean by count, and its variance by count × active.
        count, active = self.experts.count, self.experts.active
        divisors = {"weight": 1, "exp_avg": count, "momentum": count, "exp_avg_sq": count * active}
        state = {kind: flat / divisors[kind] for kind, flat in old.state.items()}
        return OptimizerShard([(shard, 0)], True, state, old.optimizer)


def _place(tensor: TensorSpec) -> tuple[object, ...]:
    return tensor.stack, tensor.layer, tensor.sublayer, tensor.role, tensor.kind
