"""config.json and generation_config.json."""

from typing import Any

import torch

from megadeep.export.hf.folding import exported_eps
from megadeep.model.spec import ModelSpec
from megadeep.plan.exporting import hf_class


def model_settings(spec: ModelSpec, dtype: torch.dtype) -> dict[str, Any]:
    config = spec.config
    own = {"decoder": _opt, "encoder": _bert, "encoder-decoder": _bart}[config.arch](spec)
    return _special_tokens(spec) | {
        "architectures": [hf_class(config)],
        "vocab_size": spec.vocabulary.size,
        "max_position_embeddings": spec.seq_len,
        "tie_word_embeddings": config.tie_embeddings,
        "dtype": str(dtype).removeprefix("torch."),
        **own,
    }


def generation_settings(spec: ModelSpec, never_chosen: list[int]) -> dict[str, Any]:
    start = {"decoder_start_token_id": spec.vocabulary.end_id} if spec.config.encoder_layers else {}
    return (
        _special_tokens(spec) | start | {"max_length": spec.seq_len, "suppress_tokens": never_chosen or None}
    )


def _special_tokens(spec: ModelSpec) -> dict[str, int | None]:
    end, pad = spec.vocabulary.end_id, spec.vocabulary.pad_id
    return {"bos_token_id": end, "eos_token_id": end, "pad_token_id": pad}


def _opt(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    return {
        "model_type": "opt",
        "hidden_size": config.hidden,
        "word_embed_proj_dim": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "ffn_dim": config.ffn_width,
        "activation_function": config.activation,
        "do_layer_norm_before": config.rule.input_norm,
        "dropout": config.dropout,
    }


def _bert(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    return {
        "model_type": "bert",
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn_width,
        "hidden_act": config.activation,
        "layer_norm_eps": exported_eps(config),
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": 0.0,
        "dtype": "float32",  # However the weights are stored: bf16 would lose the values in the head's shift.
    }


def _bart(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    settings = {
        "model_type": "mbart" if config.rule.input_norm else "bart",
        "is_encoder_decoder": True,
        "d_model": config.hidden,
        "activation_function": config.activation,
        "dropout": config.dropout,
        "scale_embedding": False,
        "decoder_start_token_id": spec.vocabulary.end_id,
        "forced_eos_token_id": None,
    }
    for depth in config.stacks:
        sizes = {"layers": depth.layers, "attention_heads": config.heads, "ffn_dim": config.ffn_width}
        settings |= {f"{depth.stack}_{name}": size for name, size in sizes.items()}
    return settings
