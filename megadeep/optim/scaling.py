"""From a tensor's description to its optimizer, and its learning rate, eps and weight decay."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from megadeep.config.optimizer import OptimizerConfig
from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.model.spec import ModelSpec
from megadeep.multipliers import Multipliers, Recipe, by_depth, by_width, with_same_decay
from megadeep.optim.traits import BUILT_IN, OptimizerTraits, optimizer_traits
from megadeep.rules import Depth

_NOT_BRANCHES = ("stream_norms", "input_norms", "stream_shares")
_UNSCALED = Multipliers()
_LEAST_EPS = 1e-35  # fp32 ends near 1e-38, and the width has a multiplier too


class Hyperparameters(NamedTuple):
    """The hyperparameters with which one whole tensor trains."""

    lr_multiplier: float
    eps: float
    weight_decay: float
    missed_updates: int = 0  # the run's updates before its state began, as when it was frozen until then


@dataclass(frozen=True)
class Scaling:
    """The multipliers of one run."""

    spec: ModelSpec
    optimizer: OptimizerConfig
    groups: dict[str, Multipliers]  # for depth, by names such as "decoder.attn.q"
    traits: OptimizerTraits  # of `optimizer.name`

    @classmethod
    def new(
        cls,
        spec: ModelSpec,
        optimizer: OptimizerConfig,
        stored: Mapping[str, Multipliers] | None = None,
        traits: OptimizerTraits | None = None,
    ) -> Self:
        """`stored` are the groups that `optimizer.depth_scaling=stored` takes.

        Without `traits`, it imports a user's optimizer to learn them.
        """
        traits = traits or optimizer_traits(optimizer)
        groups: dict[str, Multipliers] = {}
        for depth in spec.config.stacks:
            if optimizer.depth_scaling != "stored":
                own = _by_depth(spec, depth, optimizer.depth_scaling, traits.whole_matrices)
            elif stored:
                named = (name.partition(".") for name in stored)
                own = {group: stored[f"{of}.{group}"] for of, _, group in named if of == depth.stack}
            else:
                raise UserError(
                    "optimizer.depth_scaling=stored is for a run that continues from a checkpoint; "
                    "set it to derived for a new one"
                )
            if optimizer.branch_rate is not None:
                own = {group: own[group] for group in _NOT_BRANCHES if group in own}
                own["branches"] = Multipliers(optimizer.branch_rate)
            if optimizer.norm_rate is not None:
                own["stream_norms"] = Multipliers(optimizer.norm_rate)
            groups |= {f"{depth.stack}.{group}": multipliers for group, multipliers in own.items()}
        least = optimizer.eps * min(each.eps for each in groups.values())
        if stored is None and least < _LEAST_EPS:
            raise UserError(
                f"optimizer.eps={optimizer.eps:g} scales to {least:.1g} under this α and β, which fp32 "
                "cannot hold; raise it, or bring model.alpha and model.beta nearer to 1"
            )
        return cls(spec, optimizer, groups, traits)

    def optimizer_of(self, tensor: TensorSpec) -> str | None:
        """The name of the optimizer that trains a tensor, or None if it is frozen."""
        if not tensor.trains:
            return None
        return self.optimizer.name if tensor.is_layer_matrix or not self.traits.whole_matrices else "adamw"

    def traits_of(self, name: str) -> OptimizerTraits:
        return BUILT_IN.get(name, self.traits)

    def hyperparameters(self, tensor: TensorSpec) -> Hyperparameters:
        """What a tensor trains with: the `optimizer` section, its multipliers and its group together."""
        config, (lr, eps, decay) = self.optimizer, self.of(tensor)
        weight_decay = config.weight_decay * tensor.decays
        if config.groups and (group := config.group_of(tensor.name)):
            lr *= group.lr_scale
            weight_decay = weight_decay if group.weight_decay is None else group.weight_decay
        return Hyperparameters(lr, config.eps * eps, weight_decay * decay)

    def of(self, tensor: TensorSpec) -> Multipliers:
        """A tensor's multipliers for depth and width."""
        names = (f"{tensor.stack}.{group}" for group in self._groups(tensor))
        for_depth = next((self.groups[name] for name in names if name in self.groups), _UNSCALED)
        is_wider = self.optimizer.base_hidden or self.spec.config.streams > 1
        return for_depth.times(self._for_width(tensor)) if is_wider else for_depth

    @property
    def lr_multipliers(self) -> dict[str, float]:
        return {group: multipliers.lr for group, multipliers in self.groups.items()}

    def describe(self) -> str:
        """Names the settings that the multipliers come from, for the log."""
        base = self.optimizer.base_hidden
        return f"optimizer.depth_scaling={self.optimizer.depth_scaling}" + f" (base_hidden={base})" * bool(
            base
        )

    def _groups(self, tensor: TensorSpec) -> list[str]:
        """The groups that may hold a tensor, the narrowest first."""
        if tensor.layer is None:
            return []
        if tensor.role == "input_norm":
            return ["input_norms"]
        if tensor.role in ("read", "write"):
            return ["stream_shares"]
        if tensor.role == "stream_norm":
            # The norm that ends a stack sets the scale of its output, and its effect adds to no other's.
            return [] if self._closes_its_stack(tensor) else ["stream_norms"]
        own = tensor.group
        if tensor.kind == "matrix":
            return [own, "branches"]
        if tensor.kind == "array":
            return [f"{own}.array", "branch_arrays", "branches"]
        return [f"{own}.{tensor.kind}", own, "branch_vectors", "branches"]

    def _closes_its_stack(self, tensor: TensorSpec) -> bool:
        layers = next(depth.layers for depth in self.spec.config.stacks if depth.stack == tensor.stack)
        return (tensor.layer, tensor.sublayer) == (layers - 1, "ffn") and not self.spec.rule.final_norm

    def _for_width(self, tensor: TensorSpec) -> Multipliers:
        model, rule = self.spec.config, self.spec.rule
        ratio = model.hidden / (self.optimizer.base_hidden or model.hidden)
        if tensor.is_layer_matrix or tensor.kind == "array":
            return by_width(ratio, tensor.is_layer_matrix and self.traits.whole_matrices)
        # With no norm before it, the first branch's biases meet embeddings that shrink with the width.
        is_bare = rule.stream_norm == "sum" and not rule.input_norm and not model.has_embed_norm
        in_first_branch = (tensor.layer, tensor.sublayer) == (0, "attn") and tensor.role != "stream_norm"
        if tensor.kind != "matrix" and not (is_bare and in_first_branch and tensor.kind == "bias"):
            return _UNSCALED
        ratio *= model.streams  # The tables are as wide as all streams together.
        if model.tie_embeddings or tensor.role == "head":
            return with_same_decay(1 / ratio)
        return with_same_decay(ratio**-0.5)  # A table that is only looked up follows its initial size.


def _by_depth(spec: ModelSpec, depth: Depth, recipe: Recipe, muon: bool) -> dict[str, Multipliers]:
    parts = (part for _, layer in spec.layers(depth) for part in layer.parts)
    influences = {group: influence for part in parts for group, influence in part.influences().items()}
    groups = by_depth(spec.site(depth).stack, influences, recipe, muon)
    given = spec.traces.rule.lr_multipliers[depth.stack] if spec.traces.rule and recipe == "derived" else {}
    if unknown := given.keys() - groups.keys():
        raise UserError(
            f"model.residual={spec.config.residual} gives a learning-rate multiplier for {min(unknown)!r}, "
            f"but the groups are {', '.join(groups)}"
        )
    return groups | {group: with_same_decay(lr, groups[group].eps) for group, lr in given.items()}
