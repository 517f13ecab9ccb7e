"""`megadeep.Loss`, the interface of a training loss."""

from torch import Tensor, nn

from megadeep.config.model import ModelConfig


class Loss(nn.Module):
    """A loss says what each token costs in training, given its cross-entropy.

    Name a subclass in `train.loss_class`. It is made as `Class(config)`, where `config` is the `model`
    section, with your own arguments in `config.options` and the vocabulary's size in `config.vocab_size`. It
    may hold constant buffers, which go to the device, but no parameters. It must treat each token by itself,
    and draw no random numbers.

    A step's loss is the mean of its values over all tokens of the batch that have a label. Validation stays
    the plain cross-entropy.
    """

    def __init__(self, config: ModelConfig | None = None) -> None:
        """Override it to read `config.options` or to register buffers, and call `super().__init__()`."""
        super().__init__()

    def forward(self, cross_entropy: Tensor, log_z: Tensor, labels: Tensor) -> Tensor:
        """Returns each token's loss. The result and the arguments all have the shape [tokens].

        `cross_entropy` includes `train.label_smoothing`. `log_z` is the log-sum-exp of the token's logits.
        Both are fp32, and gradients flow through both. `labels` holds the ids that the model should predict.
        A token without a label, such as padding, arrives with the id 0, and its result is left out.
        `train.z_loss` is added to the result afterwards.
        """
        raise NotImplementedError(
            f"{type(self).__name__} must define forward(self, cross_entropy, log_z, labels)"
        )
