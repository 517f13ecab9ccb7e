"""Routing, the permutation and the weighted sum in PyTorch's operators. They define the fused kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from megadeep.ops.norm import widen


class RoutingSettings(NamedTuple):
    active: int
    sigmoid: bool  # else softmax
    normalises: bool
    scale: float


class Routes(NamedTuple):
    """Where each token goes. The experts' rows are sorted by expert, and then by token."""

    experts: Tensor  # [tokens, active], int32, the best first
    gates: Tensor  # [tokens, active], fp32
    places: Tensor  # [tokens, active], int32: the row of each choice
    ends: Tensor  # [experts], int32: the row at which each expert's rows end


def choose(logits: Tensor, balance: Tensor, active: int) -> Tensor:
    """Each token's experts. A tie goes to the lowest number, which `topk` does not promise."""
    ranks = (logits.detach() + balance).nan_to_num(-torch.inf, torch.inf, -torch.inf)
    return ranks.argsort(dim=1, descending=True, stable=True)[:, :active]


def gates_of(logits: Tensor, experts: Tensor, settings: RoutingSettings) -> Tensor:
    """The weights of the chosen experts. Normalising works on logarithms, as all scores may underflow."""
    chosen = logits.gather(1, experts)
    if settings.normalises:
        scores = (torch.nn.functional.logsigmoid(chosen) if settings.sigmoid else chosen).softmax(dim=1)
    else:
        scores = chosen.sigmoid() if settings.sigmoid else logits.softmax(dim=1).gather(1, experts)
    return settings.scale * scores


class Routing:
    """The steps around the experts, outside autograd. Sums are taken in fp32, and rounded once."""

    def route(
        self,
        logits: Tensor,
        balance: Tensor,
        settings: RoutingSettings,
        counted: Tensor | None,
        loads: Tensor | None,
    ) -> Routes:
        """`logits` are [tokens, experts]. If given, int64 `loads` gains the choices of `counted` tokens."""
        experts = choose(logits, balance, settings.active)
        flat = experts.flatten()
        in_order, order = flat.sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(flat), device=flat.device))
        numbers = torch.arange(logits.shape[1], device=flat.device)
        ends = torch.searchsorted(in_order, numbers, right=True, out_int32=True)
        if loads is not None and counted is not None:
            loads.index_add_(0, flat, counted[:, None].expand_as(experts).flatten().long())
        return Routes(experts.int(), gates_of(logits, experts, settings), places.view_as(experts).int(), ends)

    def logits_gradient(
        self, logits: Tensor, routes: Routes, of_gates: Tensor, settings: RoutingSettings
    ) -> Tensor:
        with torch.enable_grad():
            leaf = logits.detach().requires_grad_()
            return torch.autograd.grad(gates_of(leaf, routes.experts.long(), settings), leaf, of_gates)[0]

    def scatter(self, x: Tensor, places: Tensor) -> Tensor:
        """Copies each row of `x` to its `places`, which name each row of the result once."""
        rows = x.new_empty(places.numel(), x.shape[1])
        rows[places] = x[:, None]
        return rows

    def gather(self, rows: Tensor, places: Tensor, gates: Tensor | None, onto: Tensor | None) -> Tensor:
        """Each token's sum of the `rows` at its `places`, times their `gates`, plus its row of `onto`."""
        terms = widen(rows[places])
        total = (terms if gates is None else terms * gates[..., None]).sum(dim=1)
        return (total if onto is None else total + onto).to(rows.dtype)

    def gather_gradients(self, grad: Tensor, rows: Tensor, routes: Routes) -> tuple[Tensor, Tensor]:
        """The gradients of `gather`'s rows and gates."""
        of_rows, grad = torch.empty_like(rows), widen(grad)[:, None]
        of_rows[routes.places] = (grad * routes.gates[..., None]).to(rows.dtype)
        return of_rows, (grad * rows[routes.places]).sum(dim=2)

    def add_used(self, totals: Tensor, terms: Tensor, ends: Tensor) -> None:
        """Adds each expert's bf16 `terms`, which it may overwrite, to its fp32 `totals`, if it has rows."""
        is_idle = ends.diff(prepend=ends.new_zeros(1)) == 0
        totals.add_(terms.masked_fill_(is_idle.view(-1, *[1] * (terms.dim() - 1)), 0))
