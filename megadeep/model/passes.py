"""The ways to run one layer: as written, compiled, or again in the backward pass. All give the same maths."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megadeep.model.context import Context
from megadeep.model.residual import Stream
from megadeep.model.runtime import Runtime

Pass = Callable[[nn.Module, Stream, Context], Stream]


def run_layer(block: nn.Module, number: int, x: Stream, context: Context, runtime: Runtime) -> Stream:
    context, training = context.for_layer(number), torch.is_grad_enabled()
    # Evaluated and monitored steps are too rare to be worth graphs of their own.
    run = _compiled if runtime.compile and training and context.recorder is None else _as_written
    if training and runtime.recompute_every and number % runtime.recompute_every == 0:
        x = _recomputed(run, block, x.exact, context)
    else:
        x = run(block, x, context)
    if context.recorder is not None:
        context.recorder.output(x.exact)
    return x


def _as_written(block: nn.Module, x: Stream, context: Context) -> Stream:
    return block(x, context)


def _compiled(block: nn.Module, x: Stream, context: Context) -> Stream:
    try:
        return _one_graph_for_all_layers()(block, x, context)
    except torch._dynamo.exc.Unsupported:  # It cannot trace a bf16 weight whose fp32 gradient is attached.
        gradients = {parameter: parameter.grad for parameter in block.parameters()}
    try:
        block.zero_grad(set_to_none=True)
        return _one_graph_for_all_layers()(block, x, context)
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


@functools.cache
def _one_graph_for_all_layers() -> Pass:
    """A layer's parameters are inputs of the graph, so layers of the same shape share it."""
    return torch.compile(_as_written, fullgraph=True, dynamic=False, recompile_limit=32)  # type: ignore[call-overload]


def _recomputed(run: Pass, block: nn.Module, x: Tensor, context: Context) -> Stream:
    """Dropout is a function of position, so there is no generator state to restore."""
    first = [context]

    def layer(x: Tensor) -> Stream:
        return run(block, Stream(x), first.pop() if first else context._replace(recorder=None))

    return checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
