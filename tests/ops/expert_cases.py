"""Routing, the moves of rows and the grouped GEMMs on seeded shapes, against plain Python and float64."""

import math
from itertools import accumulate, pairwise

import torch

from megadeep.ops.experts.grouped import Groups
from megadeep.ops.experts.routing import Routes, RoutingSettings
from tests.ops.cases import BF16, F32
from tests.ops.elementwise_cases import Case, exact

# Tokens, experts and active ones. 1,100 tokens are more chunks than a warp has lanes.
SIZES = [(67, 16, 2), (33, 65, 8), (1, 2, 2), (0, 5, 3), (5, 1024, 32), (1100, 3, 1), (40, 257, 5)]


def sorted_choices(ranks, active):
    """Each token's experts, each choice's place and each expert's end."""
    keys = [[math.inf if math.isnan(rank) else -rank for rank in row] for row in ranks.tolist()]
    experts = [sorted(range(len(row)), key=row.__getitem__)[:active] for row in keys]
    flat = [expert for row in experts for expert in row]
    order = sorted(range(len(flat)), key=flat.__getitem__)
    places = sorted(range(len(flat)), key=order.__getitem__)
    return flat, places, list(accumulate(map(flat.count, range(ranks.shape[1]))))


def _expect(case, name, found, want, dtype=None):
    """Also for a result without rows."""
    assert found.shape == want.shape
    if want.numel():
        case.expect(name, found, want, dtype)


def check_route(backend, seed):
    """Odd seeds have logits that tie, are zeros of both signs, or are not finite."""
    case, (tokens, count, active) = Case(backend, 2 * seed), SIZES[seed % len(SIZES)]
    settings = RoutingSettings(active, bool(seed & 2), bool(seed & 4), case.pick([1.0, 2.5]))
    logits, balance = case.normal(tokens, count, scale=case.pick([2, 2, 90])), case.normal(count)
    if seed % 2:
        logits.round_(), balance.mul_(0.2).round_()
        logits[::5, ::2], logits[::7, 1::3], logits[::3, 1::2] = torch.nan, torch.inf, -torch.inf
    counted, loads = case.normal(tokens) > -1, case.placed(torch.full((count,), 2**40))
    routes = backend.routing.route(logits, balance, settings, counted, loads)
    experts, places, ends = sorted_choices(logits + balance, active)
    assert routes.experts.flatten().tolist() == experts, f"the choices are off, seed {seed}"
    assert (routes.places.flatten().tolist(), routes.ends.tolist()) == (places, ends), "the places are off"
    chosen = routes.experts.cpu().long()
    added = chosen[counted.cpu()].flatten().bincount(minlength=count)
    assert torch.equal(loads.cpu(), 2**40 + added), "the loads are off"
    again = backend.routing.route(logits, balance, settings, None, None)
    torch.testing.assert_close(again, routes, rtol=0, atol=0, equal_nan=True)

    finite, of_gates = logits.isfinite().all(dim=1).cpu(), case.normal(tokens, active)
    leaf = exact(logits)[finite].requires_grad_()
    scores = leaf.sigmoid() if settings.sigmoid else leaf.exp() / leaf.exp().sum(dim=1, keepdim=True)
    scores = scores.gather(1, chosen[finite])
    gates = settings.scale * (scores / scores.sum(dim=1, keepdim=True) if settings.normalises else scores)
    gates.backward(exact(of_gates)[finite])
    _expect(case, "a gate", routes.gates.cpu()[finite], gates.detach())
    of_logits = backend.routing.logits_gradient(logits, routes, of_gates, settings)
    _expect(case, "the logits' gradient", of_logits.cpu()[finite], leaf.grad)


def check_moves(backend, seed):
    case, routing = Case(backend, seed), backend.routing
    tokens, active, width = [(9, 3, 264), (19, 8, 40), (11, 1, 37), (0, 2, 8), (2, 2, 4104)][seed % 5]
    order = torch.randperm(tokens * active, generator=case.generator).view(tokens, active)
    places, gates = case.placed(order.int()), case.normal(tokens, active, dtype=F32)
    x, rows = case.normal(tokens, width), case.normal(tokens * active, width)
    assert torch.equal(routing.scatter(x, places).cpu()[order], x.cpu()[:, None].expand(-1, active, -1))
    leaves = exact(rows).requires_grad_(), exact(gates).requires_grad_()
    mixed = torch.einsum("tcw,tc->tw", leaves[0][order], leaves[1])
    _expect(case, "the weighted sum", routing.gather(rows, places, gates, x), mixed.detach() + exact(x))
    _expect(case, "the plain sum", routing.gather(rows, places, None, None), exact(rows)[order].sum(dim=1))
    mixed.backward(exact(x))
    of_rows, of_gates = routing.gather_gradients(x, rows, Routes(places, gates, places, places))
    _expect(case, "the rows' gradient", of_rows, leaves[0].grad)
    _expect(case, "the gates' gradient", of_gates, leaves[1].grad, F32)

    totals, terms = case.normal(4, 2, width, dtype=F32), case.normal(4, 2, width, dtype=BF16)
    want = totals + terms * totals.new_tensor([0, 1, 0, 1])[:, None, None]
    terms[::2] = torch.nan
    routing.add_used(totals, terms, places.new_tensor([0, 3, 3, 4]))
    assert torch.equal(totals, want), "the sum of the weights' gradients is off"


def check_grouped_gemms(backend, seed):
    case = Case(backend, 3 * seed)  # Parameters and new rows are always aligned.
    sizes = [(0, 7, 1, 0, 150, 0), (0, 0), (1,), (3, 0, 2, 9, 8, 1, 1, 5)][seed // 2 % 4]
    shape = case.pick([(16, 48), (80, 32), (24, 8), (5, 16)])
    weight, of_weight = (case.normal(len(sizes), *shape, dtype=dtype) for dtype in (case.dtype, F32))
    if seed // 8 % 2:
        weight, of_weight = weight.mT, of_weight.mT
    grad, x = (case.normal(sum(sizes), side) for side in weight.shape[1:])
    bounds, before = [0, *accumulate(sizes)], exact(of_weight)
    gemms, groups = backend.grouped_gemms(weight), Groups(case.placed(torch.tensor(bounds[1:]).int()))
    leaves = exact(x).requires_grad_(), exact(weight).requires_grad_()
    out = torch.cat([leaves[0][a:b] @ leaves[1][n].t() for n, (a, b) in enumerate(pairwise(bounds))])
    out.backward(exact(grad))
    _expect(case, "the output", gemms.output(x, weight, groups), out.detach())
    _expect(case, "the input's gradient", gemms.input_gradient(grad, weight, groups), leaves[0].grad)
    gemms.add_gradients(grad, x, of_weight, groups)
    for number in range(len(sizes)):
        case.expect("a weight's gradient", of_weight[number], before[number] + leaves[1].grad[number], F32)


# Each with enough seeds to meet all its sizes under all its settings.
KERNEL_CHECKS = {"route": (check_route, 56), "moves": (check_moves, 30)}
EXPERT_CHECKS = KERNEL_CHECKS | {"grouped GEMMs": (check_grouped_gemms, 64)}


def check_all_seeds(name, backend):
    check, seeds = EXPERT_CHECKS[name]
    for seed in range(seeds):
        check(backend, seed)
