"""The description of a mixture of experts. docs/experts.md has its equations."""

import math
from dataclasses import dataclass

from megadeep.config.experts import ExpertsConfig
from megadeep.description import kernels
from megadeep.description.expert_work import MixtureWork, Trained
from megadeep.description.feed_forward import feed_forward_influences
from megadeep.description.sublayer import Flops, PartSpec
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Passes, Workload
from megadeep.multipliers import Influence

_ROUTER_SHARE = 1 / 4  # of a query's rate. Measured: a faster router makes a high learning rate worse.


@dataclass(frozen=True, eq=False)
class MixtureSpec(PartSpec):
    """Each expert starts as a slice of the dense feed-forward that a token's experts add up to."""

    compiles = False  # Its shapes follow from its input's values.

    @property
    def experts(self) -> ExpertsConfig:
        assert self.site.config.experts is not None
        return self.site.config.experts

    @property
    def is_gated(self) -> bool:
        return self.site.config.activation == "swiglu"

    def describe_tensors(self) -> tuple[TensorSpec, ...]:
        name, site, config, experts = self.name, self.site, self.site.config, self.experts
        std = config.init_std or 1 / (site.stack.reads * math.sqrt(config.hidden))
        shape = experts.count, config.hidden
        tensors = [
            TensorSpec(f"{name}.router.weight", shape, "router", "matrix", std=std, decays=True),
            TensorSpec(f"{name}.router.balance", shape[:1], "balance", trains=False),
        ]
        for number in range(experts.count):
            own = self._slice(f"{name}.experts.{number}", config.expert_width)
            tensors += [each._replace(expert=number, use=experts.active / experts.count) for each in own]
        if experts.shared:
            tensors += self._slice(f"{name}.shared", experts.shared * config.expert_width)
        return *tensors, *site.to_stream(name, "down", config.expert_width)[1:]

    def flops(self) -> Flops:
        config, matrices = self.site.config, 2 + self.is_gated
        return Flops(2 * config.hidden * (matrices * config.active_width + self.experts.count))

    def influences(self) -> dict[str, Influence]:
        """A gate scales the branch, so the router moves it by its own size, as a query does attention's."""
        name, stack, share = self.name, self.site.stack, self.experts.active / self.experts.count
        size = math.prod(stack.reads * stack.gain(role) for role in self._raising) * stack.gain("down")
        router = Influence(stack.reads * size, _ROUTER_SHARE, _ROUTER_SHARE / stack.reads)
        routed = feed_forward_influences(f"{name}.experts", stack, self.is_gated)
        del routed[f"{name}.experts.down.bias"]
        found = {group: each._replace(batch_share=share) for group, each in routed.items()}
        return found | feed_forward_influences(name, stack, self.is_gated) | {f"{name}.router": router}

    def passes(self, load: Workload) -> Passes:
        return Passes(backward=kernels.recomputed_input(load, self.site)) + self._work(load).passes()

    def saved(self, load: Workload) -> int:
        return kernels.saved_input(load, self.site) + self._work(load).saved()

    def deferred(self, load: Workload) -> int:
        return self._work(load).deferred()

    def _work(self, load: Workload) -> MixtureWork:
        matrices = {each.name: each for each in self.tensors if each.kind == "matrix" and not each.expert}
        names = "router", "experts.0.up", "experts.0.down", "shared.up", "shared.down"
        found = (matrices.get(f"{self.name}.{name}.weight") for name in names)
        return MixtureWork(load, self.site.config, Trained(*(bool(t and load.trains(t)) for t in found)))

    @property
    def _raising(self) -> tuple[str, ...]:
        return ("up", "gate") if self.is_gated else ("up",)

    def _slice(self, name: str, width: int) -> list[TensorSpec]:
        """`width` hidden units of the dense feed-forward, without its output's bias."""
        site, whole = self.site, self.site.config.active_width
        raising = (each for role in self._raising for each in site.from_stream(name, role, whole))
        down = site.to_stream(name, "down", whole)[0]
        tensors = [each._replace(shape=(width, *each.shape[1:])) for each in raising]
        return [*tensors, down._replace(shape=(down.shape[0], width))]
