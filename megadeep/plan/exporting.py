"""Which stock Hugging Face class a model can become."""

from megadeep.config.model import ModelConfig

_CLASSES = {
    ("decoder", False): "OPTForCausalLM",
    ("decoder", True): "OPTForCausalLM",
    ("encoder", False): "BertForMaskedLM",
    ("encoder-decoder", False): "BartForConditionalGeneration",
    ("encoder-decoder", True): "MBartForConditionalGeneration",
}


def hf_obstacles(config: ModelConfig) -> list[str]:
    """The settings that no stock class expresses."""
    refused = {
        "positions": config.positions == "rope",
        "activation": config.activation == "swiglu",
        "norm": config.norm == "rmsnorm",
        "qk_norm": config.qk_norm,
        "embed_norm": config.has_embed_norm == (config.arch == "decoder"),
        "residual": config.residual in ("deepnorm-skip", "keel") or _key(config) not in _CLASSES,
    }
    return [
        f"model.{key}={str(getattr(config, key)).lower()}"
        for key, is_refused in refused.items()
        if is_refused
    ] + config.own_classes


def hf_class(config: ModelConfig) -> str | None:
    return None if hf_obstacles(config) else _CLASSES[_key(config)]


def _key(config: ModelConfig) -> tuple[str, bool]:
    return config.arch, config.residual == "pre-ln"
