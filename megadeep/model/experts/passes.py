"""A mixture's tuned passes. They add weight gradients straight into `main_grad`, and hide the all-to-alls
behind the shared experts and behind those gradients. `Mixture.formula` defines what they compute.

Every tensor rank routes all tokens alike, and computes a share of each expert's hidden units. So its output,
and its gradients of the gates, the router and the input, are terms of a sum over the tensor ranks.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from megadeep.model.experts.banks import ExpertBank, Stacked
from megadeep.model.runtime import Runtime
from megadeep.ops.activations import Activation
from megadeep.ops.compat import fast_apply
from megadeep.ops.deferral import for_gradient_of
from megadeep.ops.experts.grouped import Groups
from megadeep.ops.experts.routing import Routes, RoutingSettings
from megadeep.ops.gemm import Gemms
from megadeep.ops.recomputing import origin_of


class MixtureOperands(NamedTuple):
    """The parameters come in a tuple, so that autograd makes no node for them."""

    router: Any
    balance: Tensor
    routed: ExpertBank
    shared: ExpertBank | None  # as one wide expert
    settings: RoutingSettings
    activation: Activation
    runtime: Runtime


class _Mix(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, operands: MixtureOperands, counted: Tensor | None, loads: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the branch for the held tokens, and the logits and the chosen experts of all."""
        router, balance, routed, shared, settings, activation, runtime = operands
        backend, group, (up, down) = runtime.backend, runtime.group, routed.stacked
        routing, tokens = backend.routing, group.gather(x, backend)
        logits = backend.gemms(router).output(tokens.float(), router, None)
        routes = routing.route(logits, balance, settings, counted, loads)
        dispatch = runtime.expert_group.dispatch(routes.ends, backend)
        arriving, groups = dispatch.to_experts(routing.scatter(tokens, routes.places)), dispatch.groups
        shared_raised = shared_output = None
        if shared is not None:
            bias = None if shared.up_bias is None else shared.up_bias[0]
            shared_raised = backend.gemms(shared.up).output(tokens, shared.up, bias)
        rows = arriving()
        raised = up.gemms.output(rows, up.weight, groups)
        if routed.up_bias is not None:
            raised.add_(backend.pytorch_gemms.output(groups.one_hot(rows), routed.up_bias.t(), None))
        arriving = dispatch.to_tokens(down.gemms.output(activation.kernel(raised), down.weight, groups))
        if shared is not None and shared_raised is not None:
            hidden = activation.kernel(shared_raised)
            shared_output = backend.gemms(shared.down).output(hidden, shared.down, None)
        outputs = arriving()
        mixed = routing.gather(outputs, routes.places, routes.gates, shared_output)
        # Rows that have not left this rank are cheaper to copy again than to keep.
        kept = rows if runtime.expert_group.size > 1 and up.of_weight is not None else None
        ctx.recompute, source = origin_of(x)
        ctx.save_for_backward(source, logits, kept, raised, outputs, shared_raised, *routes)
        ctx.operands, ctx.dispatch = operands, dispatch
        ctx.set_materialize_grads(False)
        return group.reduce(mixed, backend), logits, routes.experts

    @staticmethod
    def backward(ctx: Any, grad: Tensor, of_losses: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        source, logits, rows, raised, outputs, shared_raised, *fields = ctx.saved_tensors
        router, _, routed, shared, settings, activation, runtime = ctx.operands
        backend, group, (up, down) = runtime.backend, runtime.group, routed.stacked
        routing, routes, dispatch, groups = (
            backend.routing,
            Routes(*fields),
            ctx.dispatch,
            ctx.dispatch.groups,
        )
        x = ctx.recompute(source)
        grad, tokens = group.gather(grad, backend).contiguous(), group.gather(x, backend)
        of_outputs, of_gates = routing.gather_gradients(grad, outputs, routes)
        arriving = dispatch.to_experts(of_outputs)
        of_logits = routing.logits_gradient(logits, routes, of_gates, settings)
        if of_losses is not None:
            of_logits += of_losses
        of_tokens = _router_backward(of_logits.to(x.dtype), tokens, router, runtime)
        if shared is not None:
            of_tokens += _shared_backward(grad, tokens, shared_raised, shared, activation, runtime)
        of_outputs = arriving()
        hidden, of_raised = activation.redo(
            raised, down.gemms.input_gradient(of_outputs, down.weight, groups), None
        )
        arriving = dispatch.to_tokens(up.gemms.input_gradient(of_raised, up.weight, groups))
        _add_gradients(down, of_outputs, hidden, groups)
        if up.of_weight is not None:
            _add_gradients(
                up, of_raised, routing.scatter(tokens, routes.places) if rows is None else rows, groups
            )
        if routed.up_bias is not None and (of_bias := routed.up_bias.main_grad) is not None:
            backend.pytorch_gemms.add_gradients(groups.one_hot(of_raised), of_raised, of_bias, None)
        return (
            group.reduce(routing.gather(arriving(), routes.places, None, of_tokens), backend),
            None,
            None,
            None,
        )


def _router_backward(of_logits: Tensor, tokens: Tensor, router: Any, runtime: Runtime) -> Tensor:
    """Only the choice needs fp32, so these GEMMs take the same dtype as all others."""
    group, weight = runtime.group, runtime.for_gemms(router)
    gemms = runtime.backend.gemms(weight)
    # The optimizer sums the copies' gradients under sequence parallelism, and otherwise averages them.
    summed = of_logits if group.sequence or group.size == 1 else of_logits * group.size
    _add_dense_gradient(router, gemms, summed, tokens)
    return gemms.input_gradient(of_logits, weight, tokens.dtype)


def _shared_backward(
    grad: Tensor, tokens: Tensor, raised: Tensor, shared: Any, activation: Activation, runtime: Runtime
) -> Tensor:
    up, down = runtime.backend.gemms(shared.up), runtime.backend.gemms(shared.down)
    of_bias = None if shared.up_bias is None else shared.up_bias.main_grad
    of_hidden = down.input_gradient(grad, shared.down, grad.dtype)
    hidden, of_raised = activation.redo(raised, of_hidden, None if of_bias is None else of_bias[0])
    _add_dense_gradient(shared.down, down, grad, hidden)
    _add_dense_gradient(shared.up, up, of_raised, tokens)
    return up.input_gradient(of_raised, shared.up, grad.dtype)


def _add_dense_gradient(weight: Any, gemms: Gemms, grad: Tensor, x: Tensor) -> None:
    if weight.main_grad is not None:
        for_gradient_of(weight, gemms.add_gradients, grad, x, weight.main_grad, None)


def _add_gradients(stacked: Stacked, grad: Tensor, x: Tensor, groups: Groups) -> None:
    if stacked.of_weight is not None:
        for_gradient_of(stacked.parameter, stacked.gemms.add_gradients, grad, x, stacked.of_weight, groups)


mix = fast_apply(_Mix)
