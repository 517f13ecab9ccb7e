"""From a tensor's whole name to its multipliers of the learning rate, eps and weight decay."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Self

from megadeep.config.model import ModelConfig
from megadeep.config.optimizer import OptimizerConfig
from megadeep.errors import UserError
from megadeep.multipliers import Multipliers, Stack, by_depth, by_width, with_same_decay
from megadeep.rules import Constants, StackName

_NOT_BRANCHES = ("stream_norms", "input_norms")
_UNSCALED = Multipliers()
_LEAST_EPS = 1e-35  # fp32 ends near 1e-38, and the width has a multiplier too


@dataclass(frozen=True)
class Scaling:
    """The multipliers of one run."""

    model: ModelConfig
    optimizer: OptimizerConfig
    groups: dict[str, Multipliers]  # for depth, by names such as "decoder.attn.q"

    @classmethod
    def new(
        cls,
        model: ModelConfig,
        optimizer: OptimizerConfig,
        constants: Mapping[StackName, Constants] | None = None,
        stored: Mapping[str, Multipliers] | None = None,
    ) -> Self:
        """`constants` replace the config's α and β, and `stored` are the groups of `depth_scaling=stored`."""
        groups: dict[str, Multipliers] = {}
        for depth in model.stacks:
            alpha, beta = constants[depth.stack] if constants else model.constants(depth)
            block = model.activation == "swiglu", model.qk_norm, depth.has_cross_attention
            stack = Stack(model.rule, depth.sublayers, alpha, beta, partial(model.gain, beta=beta), *block)
            if optimizer.depth_scaling != "stored":
                own = by_depth(stack, optimizer.depth_scaling, optimizer.name == "muon")
            elif stored:
                named = (name.partition(".") for name in stored)
                own = {group: stored[f"{of}.{group}"] for of, _, group in named if of == depth.stack}
            else:
                raise UserError(
                    "optimizer.depth_scaling=stored is for a run that goes on from a checkpoint; "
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
        return cls(model, optimizer, groups)

    def of(self, name: str, shape: tuple[int, ...]) -> Multipliers:
        """The multipliers of a whole tensor, named as in a checkpoint."""
        is_matrix = len(shape) == 2
        for_depth = next(
            (self.groups[g] for g in self._groups(name, is_matrix) if g in self.groups), _UNSCALED
        )
        return for_depth.times(self._for_width(name, is_matrix)) if self.optimizer.base_hidden else for_depth

    @property
    def lr_multipliers(self) -> dict[str, float]:
        return {group: multipliers.lr for group, multipliers in self.groups.items()}

    def describe(self) -> str:
        """For the log: the learning-rate multipliers of the stream's norms and of the matrices."""
        alike: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name, lr in self.lr_multipliers.items():
            stack, group = name.split(".", 1)
            if not group.endswith(("bias", "vectors")):
                alike[stack, f"{lr:.3g}"].append(group)
        parts = [f"{stack} {', '.join(groups)} {lr}" for (stack, lr), groups in alike.items()]
        if base := self.optimizer.base_hidden:
            parts.append(f"and for hidden {base} -> {self.model.hidden}")
        return "; ".join([self.optimizer.depth_scaling, *parts])

    def _groups(self, name: str, is_matrix: bool) -> list[str]:
        """The groups that may hold a tensor, the narrowest first."""
        stack, _, place = name.partition(".layers.")
        if not place:
            return []
        (number, module, *inner), model = place.split("."), self.model
        if module.endswith("_norm"):
            if module.endswith("_input_norm") or not model.rule.stream_norm:
                return [f"{stack}.input_norms"]
            # The norm that ends a stack sets the scale of its output, and its effect adds to no other's.
            layers = model.encoder_layers if stack == "encoder" and model.encoder_layers else model.layers
            closes = module == "ffn_norm" and int(number) == layers - 1 and not model.rule.final_norm
            return [] if closes else [f"{stack}.stream_norms"]
        is_own = {"attn": model.attention_class, "ffn": model.ffn_class}.get(module)
        roles = [] if is_own else [f"{module}.{'.'.join(inner)}", f"{module}.{inner[0]}"]
        return [f"{stack}.{group}" for group in (*roles, *["branch_vectors"] * (not is_matrix), "branches")]

    def _for_width(self, name: str, is_matrix: bool) -> Multipliers:
        model, rule = self.model, self.model.rule
        ratio = model.hidden / (self.optimizer.base_hidden or model.hidden)
        if is_matrix and ".layers." in name:
            return by_width(ratio, self.optimizer.name == "muon")
        # With no norm before it, the first branch's biases meet embeddings that shrink with the width.
        is_bare = rule.stream_norm == "sum" and not rule.input_norm and not model.has_embed_norm
        if not is_matrix and not (is_bare and ".layers.0.attn." in name and name.endswith(".bias")):
            return _UNSCALED
        if model.tie_embeddings or name == "head.weight":
            return with_same_decay(1 / ratio)
        return with_same_decay(ratio**-0.5)  # A table that is only looked up follows its initial size.
