"""The self-check's runs of the steps around a mixture's experts, and of the experts' grouped GEMMs."""

from collections.abc import Callable
from itertools import accumulate, product

import torch
from torch import Tensor

from megadeep.ops.backends import Backend, native_backend
from megadeep.ops.experts.grouped import GroupedGemms, Groups
from megadeep.ops.experts.routing import Routing, RoutingSettings
from megadeep.ops.gemm import Gemms
from megadeep.ops.self_check.comparing import first_difference

_TOKENS = 67  # several chunks of tokens, and a multiple of no block size
_MOST_ACTIVE = 5
_ODD_WIDTH = 37  # which takes no 16-byte loads
# The groups' rows and the weights' shape. A GPU's kernel has other tiles where both are more than 128.
_GROUPED_CASES = ((3, 0, 1, 21, 0), (48, 32)), ((0, 301, 0, 227), (144, 160))
Draw = Callable[..., Tensor]


def first_routing_mismatch(device: torch.device, count: int, width: int, dtype: torch.dtype) -> str:
    """Checks the native kernels for `count` experts, and describes the first mismatch."""
    for sigmoid, normalises in product((False, True), repeat=2):
        settings = RoutingSettings(min(count, _MOST_ACTIVE), sigmoid, normalises, 1.5)
        columns = width if normalises else _ODD_WIDTH
        (integers, floats), (exact, expected) = (
            _routing_results(routing, _drawing(device), count, columns, dtype, settings)
            for routing in (native_backend(device).routing, Routing())
        )
        wrong = [f"{name} differ" for name in exact if not torch.equal(integers[name], exact[name])]
        if mismatch := wrong[0] if wrong else first_difference(floats, expected, torch.float32):
            scores = f"{'normalised ' * normalises}{'sigmoid' if sigmoid else 'softmax'} scores"
            return f"routing to {count} experts by {scores}, at width {columns} in {dtype}: {mismatch}"
    return ""


def first_grouped_mismatch(backend: Backend, dtype: torch.dtype) -> str:
    """Checks a backend's grouped GEMMs against fp32 on the CPU. Some experts have no rows."""
    for (sizes, shape), by_columns in product(_GROUPED_CASES, (False, True)):
        normal, ends = _drawing(torch.device("cpu")), torch.tensor([*accumulate(sizes)], dtype=torch.int32)
        weight = normal(len(sizes), *shape).mT if by_columns else normal(len(sizes), *shape)
        grad, x = (normal(sum(sizes), side).to(dtype) for side in weight.shape[1:])
        operands = [x, weight.to(dtype), grad]
        expected = _gemm_results(GroupedGemms(Gemms()), Groups(ends), *(each.float() for each in operands))
        operands = [each.to(backend.device) for each in operands]
        found = _gemm_results(backend.grouped_gemms(operands[1]), Groups(ends.to(backend.device)), *operands)
        if mismatch := first_difference(found, expected, dtype):
            return f"the grouped GEMM of {sizes} rows in {dtype}: {mismatch}"
    return ""


def _drawing(device: torch.device) -> Draw:
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator, device="cpu").to(device)


def _routing_results(
    routing: Routing, normal: Draw, count: int, width: int, dtype: torch.dtype, settings: RoutingSettings
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The results that must be exact, and the others. The logits are coarse, so that many tie."""
    logits, balance = (2 * normal(_TOKENS, count)).round() / 2, normal(count).round() / 2
    loads = torch.ones_like(balance, dtype=torch.int64)
    routes = routing.route(logits, balance, settings, normal(_TOKENS) > -1, loads)
    exact = {"the choices": routes.experts, "the places": routes.places, "the ends": routes.ends}
    # The places are not used as they are, because wrong ones would write out of bounds.
    routes = Routing().route(logits, balance, settings, None, None)._replace(gates=routes.gates)
    x, rows = (normal(each, width).to(dtype) for each in (_TOKENS, routes.places.numel()))
    of_rows, of_gates = routing.gather_gradients(x, rows, routes)
    totals, terms = normal(3, width), normal(3, width).bfloat16()
    routing.add_used(totals, terms, routes.ends.new_tensor([2, 2, 3]))
    return exact | {"the loads": loads, "the scattered rows": routing.scatter(x, routes.places)}, {
        "a gate": routes.gates,
        "the weighted sum": routing.gather(rows, routes.places, routes.gates, x),
        "the plain sum": routing.gather(rows, routes.places, None, None),
        "the rows' gradient": of_rows,
        "the gates' gradient": of_gates,
        "the logits' gradient": routing.logits_gradient(logits, routes, normal(*of_gates.shape), settings),
        "the sum of the weights' gradients": totals,
    }


def _gemm_results(
    gemms: GroupedGemms, groups: Groups, x: Tensor, weight: Tensor, grad: Tensor
) -> dict[str, Tensor]:
    of_weight = torch.ones_like(weight, dtype=torch.float32)
    gemms.add_gradients(grad, x, of_weight, groups)
    # Each expert is judged alone, so that a busy one's large gradient hides no error in an idle one's.
    return {
        "the output": gemms.output(x, weight, groups).cpu(),
        "the input's gradient": gemms.input_gradient(grad, weight, groups).cpu(),
        **{f"the gradient of expert {number}": each for number, each in enumerate(of_weight.cpu())},
    }
