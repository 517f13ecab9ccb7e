"""A feed-forward that sends each token to a few of many experts. No token is dropped."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.model.context import Context
from megadeep.model.experts.banks import ExpertBank
from megadeep.model.experts.losses import router_losses
from megadeep.model.experts.passes import MixtureOperands, mix
from megadeep.model.sublayers import Pieces
from megadeep.ops.experts.routing import RoutingSettings, choose, gates_of
from megadeep.ops.norm import widen
from megadeep.parallel.linear import Branch
from megadeep.parallel.shard import ShardedModule


class Mixture(ShardedModule):
    router: Tensor
    balance: Tensor  # It is added to the logits for the choice alone, and no gradient trains it.
    bias: Tensor | None

    def __init__(self, make: Pieces) -> None:
        super().__init__()
        config, runtime = make.config.experts, make.runtime
        assert config is not None
        self.config, self.runtime = config, runtime
        self.settings = RoutingSettings(
            config.active, config.scores == "sigmoid", config.normalises, config.gate_scale
        )
        self.activation = runtime.backend.activation(make.config.activation)
        self.loads: Tensor | None = None  # set for training: where the step's choices are counted
        router, balance = make.of("router", "balance")
        self.declare_whole("router", router)
        self.declare_whole("balance", balance)
        self.balance_name = balance.name
        projections, held = make.of("up", "gate", "down"), runtime.expert_group.share(config.count)
        self.declare_whole("bias", next((each for each in projections if each.split is None), None))
        routed = [each for each in projections if each.expert is not None and each.expert in held]
        shared = [each for each in projections if each.expert is None and each.split]
        self.routed = ExpertBank(routed, len(held), runtime)
        self.shared = ExpertBank(shared, 1, runtime) if shared else None

    def forward(self, x: Tensor, context: Context) -> Branch:
        if not self.runtime.backend.fuses_accumulation():
            return Branch(self.formula(x), self.bias)
        counted, added = context.unpadded, context.added_losses
        loads = None if counted is None or context.is_repeated else self.loads
        group = self.runtime.context_group
        held = None if counted is None else group.held(counted.flatten())
        mixed, logits, experts = mix(x, self._operands, held, loads)
        if counted is not None and added is not None and self.config.losses:
            share = 1 / self.runtime.group.size
            terms = router_losses(logits, experts, counted, self.config, group)
            mixed = added.attach(mixed, terms, share, share, "model.experts")
        return Branch(mixed, self.bias)

    def formula(self, x: Tensor) -> Tensor:
        """The unsplit mixture, through autograd."""
        with torch.autocast(x.device.type, enabled=False):
            logits = F.linear(widen(x), widen(self.router))
        experts = choose(logits, self.balance, self.config.active)
        gates, mixed = gates_of(logits, experts, self.settings), torch.zeros_like(widen(x))
        for number, weights in enumerate(_each_expert(self.routed)):
            tokens, choices = (experts == number).nonzero(as_tuple=True)
            mixed = mixed.index_add(
                0, tokens, gates[tokens, choices, None] * self._expert(x[tokens], *weights)
            )
        for weights in () if self.shared is None else _each_expert(self.shared):
            mixed = mixed + self._expert(x, *weights)
        return mixed.to(x.dtype)

    def _expert(self, x: Tensor, up: Tensor, down: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(self.activation.formula(F.linear(x, up, bias)), down)

    @cached_property
    def _operands(self) -> MixtureOperands:
        weights = self.router, self.balance, self.routed, self.shared
        return MixtureOperands(*weights, self.settings, self.activation, self.runtime)


def _each_expert(bank: ExpertBank) -> list[tuple[Tensor, Tensor, Tensor | None]]:
    biases = [None] * bank.count if bank.up_bias is None else bank.up_bias.unbind()
    ups, downs = bank.by_expert(bank.up, bank.down)
    return list(zip(ups.unbind(), downs.unbind(), biases, strict=True))
