"""How the engine follows the passes from layer to layer, to hide its transfers behind them."""

from collections.abc import Callable
from typing import Protocol

from megadeep.model.residual import Stream
from megadeep.rules import StackName

Action = Callable[[], None]


class LayerWatcher(Protocol):
    def starts_bucket(self, stack: StackName, layer: int) -> bool:
        """Whether `entering` ever does anything at this layer."""

    def entering(self, stack: StackName, layer: int) -> Action | None:
        """Called before a layer reads its weights. It may return what to call after its backward pass."""

    def leaving(self, stack: StackName, layer: int) -> Action | None:
        """Called after the last of a run of layers. It may return what to call before its backward pass."""


def after_backward(stream: Stream, action: Action) -> Stream:
    """`stream`, with `action` called once the backward pass has been through all that comes after it."""
    # Autograd takes the newest ready node first, so this one follows all later ones. A leaf's would not wait.
    exact = stream.exact.view_as(stream.exact) if stream.exact.is_leaf else stream.exact
    exact.register_hook(lambda _: action())
    return stream._replace(exact=exact)
