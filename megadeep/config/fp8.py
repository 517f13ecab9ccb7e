"""What `train.precision=fp8` needs of a model's shapes."""

from megadeep.config.model import ModelConfig


def fp8_obstacle(model: ModelConfig, tensor: int = 1) -> str | None:
    """Why the model cannot run in FP8 on so many tensor ranks, if it cannot.

    Both sides of a rank's part of each weight must be multiples of 16.
    """
    widths = []  # each with its name, and what it must be a multiple of
    if "attn" not in model.own_branches or model.encoder_layers:
        widths.append(("model.heads × the heads' width", model.attention_width, 16))
        widths.append(("model.kv_heads × the heads' width", model.key_width, 8))  # packed with the values
    if has_dense_feed_forward(model):
        widths.append(("model.ffn_hidden", model.ffn_width, 16))
    if not widths:
        return "it would change nothing, as this model has no built-in attention or dense feed-forward"
    if model.hidden % 16:
        return f"model.hidden={model.hidden} must be a multiple of 16"
    for name, width, multiple in widths:
        if width % (multiple * tensor):
            by_ranks = f" × parallel.tensor={tensor}" * (tensor > 1)
            larger = width + -width % (multiple * tensor)
            return f"{name} is {width}, and must be a multiple of {multiple}{by_ranks}, such as {larger}"
    return None


def has_dense_feed_forward(model: ModelConfig) -> bool:
    """Whether some layer has the built-in one."""
    if model.experts is None:
        return "ffn" not in model.own_branches
    return any(len(model.experts.mixture_layers(depth.layers)) < depth.layers for depth in model.stacks)
