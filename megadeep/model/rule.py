"""`megadeep.Rule`, the interface of a residual rule."""

from collections.abc import Callable

from torch import Tensor, nn

from megadeep.config.model import ModelConfig
from megadeep.rules import VALUE_PATH, Depth, StreamNorm


class Rule(nn.Module):
    """A residual rule says how a sublayer reads the residual stream, and how its output is added back.

    Name a subclass in `model.residual`. Each sublayer gets an instance, made as `Class(config, index)`, where
    `config` is the `model` section and `index` numbers the sublayers of a stack from 0, over all pipeline
    stages. A sublayer is one attention or one feed-forward, and a stack is the encoder or the decoder.

    The instance must treat each token by itself. From the first forward pass on, `self.alpha` and `self.beta`
    hold the stack's α and β, unless the rule has attributes of its own by those names.

    Attributes:
        stream_norm: Where the rule normalises the stream: "sum" after the branch is added, "skip" on the skip
            connection alone, or None. The learning-rate multipliers follow from it. Unless it is "sum", the
            stack ends with a final norm.
        input_norm: Whether the branch reads the stream through a norm of its own, as in Pre-LN.
        scaled_by_beta: The weights whose initial values are multiplied by β, by role, such as "v" or "down".
    """

    stream_norm: StreamNorm | None = "sum"
    input_norm: bool = False
    scaled_by_beta: tuple[str, ...] = VALUE_PATH
    alpha: float
    beta: float

    def __init__(self, config: ModelConfig | None = None, index: int | None = None) -> None:
        """Override it to make parameters or to read `config.options`, and call `super().__init__()`."""
        super().__init__()

    def forward(self, x: Tensor, branch: Callable[[Tensor], Tensor]) -> Tensor:
        """Returns the residual stream after this sublayer, such as `x + branch(x)`.

        The result is fp32 and has the shape of `x`, which is [tokens, hidden] by default. `branch` runs the
        sublayer on [tokens, hidden], with its bias and its dropout, and returns fp32.
        """
        raise NotImplementedError(f"{type(self).__name__} must define forward(self, x, branch)")

    @staticmethod
    def constants(depth: Depth) -> tuple[float, float]:
        """Returns α and β for a stack of `depth.layers` layers and `depth.sublayers` sublayers.

        `depth.stack` is "encoder" or "decoder". If set, `model.alpha` and `model.beta` replace the result.
        """
        return 1.0, 1.0

    @staticmethod
    def lr_multipliers(depth: Depth) -> dict[str, float]:
        """Returns learning-rate multipliers that replace derived ones, by group, such as "attn.out".

        The rule's own vectors are in the group "stream_norms". It is used only under
        `optimizer.depth_scaling=derived`.
        """
        return {}

    def expand(self, embeddings: Tensor) -> Tensor:
        """Makes the residual stream from the embeddings, which are [..., hidden].

        Override it, and `collapse`, for a wider stream. A token's stream may have any shape whose size is a
        multiple of `model.hidden`. It is called on the instance of a stack's first sublayer.
        """
        return embeddings

    def collapse(self, stream: Tensor) -> Tensor:
        """Turns the stream back into [..., hidden]. It is called on the instance of the last sublayer."""
        return stream
