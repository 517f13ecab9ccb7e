"""The ways to run one layer: eager, compiled, or under activation checkpointing. All give the same maths."""

import functools
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from megadeep.model.context import Context
from megadeep.model.residual import Stream
from megadeep.model.runtime import Runtime
from megadeep.ops.compat import many_recompilations

Pass = Callable[[nn.Module, Stream, Context], Stream]


def run_layer(block: nn.Module, number: int, x: Stream, context: Context, runtime: Runtime) -> Stream:
    window = cast(int | None, block.window)
    context, training = context.for_layer(number, window), torch.is_grad_enabled()
    # Evaluated and monitored steps are too rare to be worth graphs of their own.
    run = _compiled() if block.compiles and training and context.recorder is None else _eager
    if training and runtime.recomputes(number):
        x = _checkpointed(run, block, x.exact, context)
    else:
        x = run(block, x, context)
    if context.recorder is not None:
        context.recorder.output(x.exact)
    return x


def _eager(block: nn.Module, x: Stream, context: Context) -> Stream:
    return block(x, context)


@functools.cache
def _compiled() -> Pass:
    """Compiles a layer's pass. The parameters are inputs of the graph, so equal layers share it."""
    return many_recompilations(torch.compile(_eager, fullgraph=True, dynamic=False), limit=32)


def _checkpointed(run: Pass, block: nn.Module, x: Tensor, context: Context) -> Stream:
    """Dropout is a function of position, so there is no generator state to restore."""
    context = context._replace(lookahead=None)  # It would keep keys that this layer is meant to free.
    first = [context]

    def layer(x: Tensor) -> Stream:
        return run(block, Stream(x), first.pop() if first else context.repeated())

    return checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
