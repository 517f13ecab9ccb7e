"""Builds an export's config.json and generation_config.json."""

from typing import Any

import torch

from megadeep.config.experts import ExpertsConfig
from megadeep.config.model import ModelConfig
from megadeep.export.hf.folding import exported_eps, folds_embed_norm
from megadeep.export.hf.names import MIXTURES
from megadeep.model.spec import ModelSpec
from megadeep.ops.rotary import LLAMA3_TURNS, rotary_terms
from megadeep.plan.exporting import StockClass
from megadeep.rules import RULES

CODE = "modeling_megadeep"
ACTIVATIONS = {"gelu": "gelu", "gelu-tanh": "gelu_new", "relu": "relu"}
ALWAYS_NORMALISING = ("mixtral", "minimax")  # The other mixtures have `norm_topk_prob`.
_TASKS = {"decoder": "CausalLM", "encoder": "MaskedLM", "encoder-decoder": "Seq2SeqLM"}


def model_settings(spec: ModelSpec, stock: StockClass | None, dtype: torch.dtype) -> dict[str, Any]:
    """Returns config.json for a `stock` class, or for our own modelling file if `stock` is None."""
    config = spec.config
    if stock is None:
        own = _custom(spec)
    elif config.positions == "rope":
        own = _modern(spec, stock.model_type)
    else:
        own = {"decoder": _opt, "encoder": _bert, "encoder-decoder": _bart}[config.arch](spec)
    return _special_tokens(spec) | {
        "architectures": [stock.name if stock else f"MegadeepFor{_TASKS[config.arch]}"],
        "model_type": stock.model_type if stock else "megadeep",
        "vocab_size": spec.vocabulary.size,
        "max_position_embeddings": spec.context,
        "tie_word_embeddings": config.tie_embeddings,
        "dtype": str(dtype).removeprefix("torch."),
        **own,
    }


def generation_settings(spec: ModelSpec, never_chosen: list[int], stop_ids: list[int]) -> dict[str, Any]:
    settings: dict[str, Any] = {"max_length": spec.context, "suppress_tokens": never_chosen or None}
    if spec.config.encoder_layers:
        settings["decoder_start_token_id"] = spec.vocabulary.end_id
    if stop_ids not in ([], [spec.vocabulary.end_id]):
        settings["eos_token_id"] = stop_ids
    return _special_tokens(spec) | settings


def _sizes(config: ModelConfig) -> dict[str, int]:
    return {
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "head_dim": config.head_width,
        "intermediate_size": config.ffn_width,
    }


def _modern(spec: ModelSpec, model_type: str) -> dict[str, Any]:
    config, scaling = spec.config, spec.config.rope_scaling
    settings: dict[str, Any] = {
        "hidden_act": "silu",
        "rms_norm_eps": config.eps,
        "rope_theta": config.rope_base,
    }
    if scaling:
        rope = settings["rope_scaling"] = {"rope_type": scaling.type, "factor": scaling.factor}
        if scaling.type != "linear":
            rope["original_max_position_embeddings"] = scaling.original_length
        if scaling.type == "llama3":
            rope["low_freq_factor"], rope["high_freq_factor"] = map(float, LLAMA3_TURNS)
    if folds_embed_norm(config, model_type):
        settings["tie_word_embeddings"] = False
    if model_type == "llama":
        settings |= dict.fromkeys(("attention_bias", "mlp_bias"), config.bias)
    if model_type == "minimax":
        alpha = spec.constants_of(config.stacks[0]).alpha
        settings |= dict.fromkeys(("full_attn_alpha_factor", "mlp_alpha_factor"), alpha)
        settings["layer_types"] = ["full_attention"] * config.layers
    settings |= _stock_window(config, model_type)
    return _sizes(config) | settings | (_stock_experts(config, model_type) if model_type in MIXTURES else {})


def _stock_window(config: ModelConfig, model_type: str) -> dict[str, Any]:
    if not config.windowed_layers:
        return {}
    settings: dict[str, Any] = {"sliding_window": config.window}
    if model_type in ("qwen2", "qwen3", "qwen3_moe"):
        settings |= {"use_sliding_window": True, "max_window_layers": config.full_attention_first}
    if model_type in ("qwen2", "qwen3", "ministral"):
        settings["layer_types"] = _layer_types(config)
    return settings


def _layer_types(config: ModelConfig) -> list[str]:
    windows = (config.window_of("decoder", layer) for layer in range(config.layers))
    return ["sliding_attention" if window else "full_attention" for window in windows]


def _custom_window(config: ModelConfig) -> dict[str, Any]:
    """`layer_types` only tells the cache of `transformers` which layers may forget their earlier tokens.

    That cache fails at a window of 1, and in an encoder-decoder it would also forget the source.
    """
    if not (layers := config.windowed_layers):
        return {"windowed_layers": []}
    forgets = config.window != 1 and not config.encoder_layers
    types = _layer_types(config) if forgets else ["full_attention"] * config.layers
    return {"windowed_layers": layers, "sliding_window": config.window, "layer_types": types}


def _stock_experts(config: ModelConfig, model_type: str) -> dict[str, Any]:
    experts, width = config.experts, config.expert_width if config.experts else config.ffn_width
    count_key = "num_local_experts" if model_type in ALWAYS_NORMALISING else "num_experts"
    settings: dict[str, Any] = {
        count_key: experts.count if experts else 1,
        "num_experts_per_tok": experts.active if experts else 1,
        "moe_intermediate_size" if model_type == "qwen3_moe" else "intermediate_size": width,
    }
    if config.hidden % 8 or width % 8:  # The grouped GEMM takes only aligned rows.
        settings["experts_implementation"] = "eager"
    if experts is None:
        return settings
    if model_type not in ALWAYS_NORMALISING:
        settings["norm_topk_prob"] = experts.normalises
    if model_type == "qwen3_moe":
        settings["decoder_sparse_step"] = experts.every
        settings["mlp_only_layers"] = list(range(experts.dense_layers))
    if experts.balance != "bias":
        weight = experts.balance_weight * (experts.balance == "sequence")
        coefficient = weight / balance_weight_of(1, experts, config.layers)
        settings["router_aux_loss_coef"] = float(f"{coefficient:.12g}")  # as it was before an import
    return settings


def balance_weight_of(coefficient: float, experts: ExpertsConfig, layers: int) -> float:
    """Our `balance_weight` for a `router_aux_loss_coef`.

    With even loads, their loss is `active` for the whole model, and ours is 1 for each mixture layer.
    """
    return coefficient * experts.active / len(experts.mixture_layers(layers))


def _custom_experts(config: ModelConfig) -> dict[str, Any] | None:
    if (experts := config.experts) is None:
        return None
    return experts.model_dump(include={"count", "active", "shared", "scores", "dense_layers", "every"}) | {
        "width": config.expert_width,
        "normalise": experts.normalises,
        "scale": experts.gate_scale,
    }


def _custom(spec: ModelSpec) -> dict[str, Any]:
    config, task = spec.config, _TASKS[spec.config.arch]
    frequencies, scale = rotary_terms(config.head_width, config.rope_base, config.rope_scaling)
    return _sizes(config) | {
        "auto_map": {
            "AutoConfig": f"{CODE}.MegadeepConfig",
            f"AutoModelFor{task}": f"{CODE}.MegadeepFor{task}",
        },
        "stacks": {depth.stack: depth.layers for depth in config.stacks},
        "is_encoder_decoder": bool(config.encoder_layers),
        "decoder_start_token_id": spec.vocabulary.end_id if config.encoder_layers else None,
        "alpha": {depth.stack: spec.constants_of(depth).alpha for depth in config.stacks},
        **{name: getattr(spec.rule, name) for name in ("stream_norm", "input_norm", "gentle_first_layer")},
        **config.model_dump(include={"activation", "norm", "bias", "qk_norm", "streams"}),
        "experts": _custom_experts(config),
        **_custom_window(config),
        "norm_eps": config.eps,
        "embed_norm": config.has_embed_norm,
        "frequencies": frequencies.tolist() if config.positions == "rope" else None,
        "rotary_scale": scale,
    }


def _special_tokens(spec: ModelSpec) -> dict[str, int | None]:
    end, pad = spec.vocabulary.end_id, spec.vocabulary.pad_id
    return {"bos_token_id": end, "eos_token_id": end, "pad_token_id": pad}


def _opt(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    return {
        "hidden_size": config.hidden,
        "word_embed_proj_dim": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "ffn_dim": config.ffn_width,
        "activation_function": ACTIVATIONS[config.activation],
        "do_layer_norm_before": RULES[config.residual].input_norm,
        "dropout": config.dropout,
    }


def _bert(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    return {
        "hidden_size": config.hidden,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "intermediate_size": config.ffn_width,
        "hidden_act": ACTIVATIONS[config.activation],
        "layer_norm_eps": exported_eps(config),
        "hidden_dropout_prob": config.dropout,
        "attention_probs_dropout_prob": 0.0,
        "dtype": "float32",  # However the weights are stored: bf16 would lose the values in the head's shift.
    }


def _bart(spec: ModelSpec) -> dict[str, Any]:
    config = spec.config
    settings = {
        "is_encoder_decoder": True,
        "d_model": config.hidden,
        "activation_function": ACTIVATIONS[config.activation],
        "dropout": config.dropout,
        "scale_embedding": False,
        "decoder_start_token_id": spec.vocabulary.end_id,
        "forced_eos_token_id": None,
    }
    for depth in config.stacks:
        sizes = {"layers": depth.layers, "attention_heads": config.heads, "ffn_dim": config.ffn_width}
        settings |= {f"{depth.stack}_{name}": size for name, size in sizes.items()}
    return settings
