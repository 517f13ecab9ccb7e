"""From a Hugging Face config.json to our `model` section. What that cannot express is refused by name."""

import json
from collections.abc import Callable
from typing import Any, NamedTuple

from megadeep.config.experts import MAX_ACTIVE, MAX_EXPERTS, ExpertsConfig
from megadeep.errors import UserError, blaming
from megadeep.export.hf.folding import BUILT_IN_EPS
from megadeep.export.hf.settings import ALWAYS_NORMALISING, balance_weight_of

Settings = dict[str, Any]

_ACTIVATIONS = {"gelu": "gelu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), "gelu-tanh")
# Of each type of rotary scaling: the further parameters, which must have their usual values.
_USUAL_ROPE: dict[str, Settings] = {
    "default": {},
    "linear": {},
    "yarn": {"beta_fast": 32, "beta_slow": 1, "truncate": True}
    | dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim")),
    "llama3": {"low_freq_factor": 1, "high_freq_factor": 4},
}


class Described(NamedTuple):
    model: Settings
    vocab_size: int
    positions: int  # that it was made for
    absent_biases: tuple[str, ...] = ()  # the projections that have none, though others do
    notices: tuple[str, ...] = ()  # of what trains otherwise here
    freeze: tuple[str, ...] = ()  # for `train.freeze`


class _Config:
    def __init__(self, values: Any) -> None:
        if not isinstance(values, dict):
            raise UserError(f"{json.dumps(values)[:200]} is not a JSON object")
        self.values = values

    def __getitem__(self, key: str) -> Any:
        """A number that must be there."""
        if (value := self.values.get(key)) is None:
            raise UserError(f"config.json lacks {key}")
        if type(value) not in (int, float):
            raise UserError(f"{key} in config.json is {json.dumps(value)[:200]}, not a number")
        return int(value) if float(value).is_integer() else value

    def count(self, key: str, least: int = 1, most: int | None = None) -> int:
        """A whole number that must be there."""
        if not isinstance(value := self[key], int) or not least <= value <= (most or value):
            raise self.refusal(key, f"; it takes a whole number from {least}" + f" to {most}" * bool(most))
        return value

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def require(self, **expressible: Any) -> None:
        """A key that is absent has that value."""
        for key, value in expressible.items():
            if self.get(key, value) != value:
                raise self.refusal(key)

    def choice(self, key: str, default: str, known: dict[str, Any]) -> Any:
        if str(self.get(key, default)) not in known:
            raise self.refusal(key, f"; it takes {', '.join(known)}")
        return known[self.get(key, default)]

    def refusal(self, key: str, more: str = "") -> UserError:
        return UserError(f"megadeep cannot express {key}={json.dumps(self.values.get(key))[:200]}{more}")


def described(values: Settings) -> Described:
    config = _Config(values)
    reader = config.choice("model_type", "", _READERS)
    config.require(quantization_config=None, add_cross_attention=False, pruned_heads={})
    if values["model_type"] not in ("bert", "bart", "mbart"):
        config.require(is_causal=True)
    return reader(config)


def _gpt2(config: _Config) -> Described:
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
    model = {"layers": config["n_layer"], "hidden": config["n_embd"], "heads": config["n_head"]}
    model |= {"ffn_hidden": config.get("n_inner"), "norm_eps": config.get("layer_norm_epsilon", 1e-5)}
    model |= {
        "activation": config.choice("activation_function", "gelu_new", _ACTIVATIONS),
        "residual": "pre-ln",
    }
    return _with_vocabulary(config, model, config["n_positions"], tied=True)


def _opt(config: _Config) -> Described:
    config.require(word_embed_proj_dim=config["hidden_size"], layer_norm_elementwise_affine=True)
    if norms_first := config.get("do_layer_norm_before", True):
        config.require(_remove_final_layer_norm=False)
    model = _sizes(config, "ffn_dim") | {"residual": "pre-ln" if norms_first else "post-ln"}
    model |= {
        "activation": config.choice("activation_function", "relu", _ACTIVATIONS),
        "norm_eps": BUILT_IN_EPS,
    }
    absent = () if config.get("enable_bias", True) else ("q", "k", "v", "out", "up", "down")
    return _with_vocabulary(config, model, config["max_position_embeddings"], tied=True)._replace(
        absent_biases=absent
    )


def _bert(config: _Config) -> Described:
    config.require(position_embedding_type="absolute", is_decoder=False)
    model = _sizes(config) | {
        "arch": "encoder",
        "residual": "post-ln",
        "norm_eps": config.get("layer_norm_eps", 1e-12),
    }
    model["activation"] = config.choice("hidden_act", "gelu", _ACTIVATIONS)
    return _with_vocabulary(config, model, config["max_position_embeddings"], tied=True)


def _bart(config: _Config) -> Described:
    heads, width = config["decoder_attention_heads"], config["decoder_ffn_dim"]
    config.require(scale_embedding=False, encoder_attention_heads=heads, encoder_ffn_dim=width)
    model = {
        "arch": "encoder-decoder",
        "layers": config["decoder_layers"],
        "encoder_layers": config["encoder_layers"],
    }
    model |= {"hidden": config["d_model"], "heads": heads, "ffn_hidden": width, "norm_eps": BUILT_IN_EPS}
    model["residual"] = "pre-ln" if config.get("model_type") == "mbart" else "post-ln"
    model["activation"] = config.choice("activation_function", "gelu", _ACTIVATIONS)
    return _with_vocabulary(config, model, config["max_position_embeddings"], tied=True)


def _llama(config: _Config) -> Described:
    kind, model = config.get("model_type"), _modern(config, 1e-6, 1e4)
    model |= {"residual": "pre-ln", "qk_norm": kind == "qwen3"}
    biased = {"qkv": kind == "qwen2" or (kind in ("llama", "qwen3") and config.get("attention_bias", False))}
    biased |= {
        "out": kind != "qwen2" and biased["qkv"],
        "ffn": kind == "llama" and config.get("mlp_bias", False),
    }
    roles = {"qkv": ("q", "k", "v"), "out": ("out",), "ffn": ("up", "gate", "down")}
    absent = tuple(role for part, has_one in biased.items() if not has_one for role in roles[part])
    model["bias"] = any(biased.values())
    if kind == "qwen3":
        model["head_dim"] = config.get("head_dim", 128)
    model |= _windows(config)
    found = _with_vocabulary(config, model, config["max_position_embeddings"], tied=False)
    if kind == "qwen2" and "window" in model:  # No stock class has both a window and all biases.
        notice = "train.freeze keeps the biases that Qwen2 lacks at zero, so that it can be exported as Qwen2"
        found = found._replace(freeze=tuple(f"*.{role}.bias" for role in absent), notices=(notice,))
    return found._replace(absent_biases=absent)


def _windows(config: _Config) -> Settings:
    """The window and the layers that have it, as each class of `transformers` reads its config."""
    kind = config.get("model_type")
    if kind in ("llama", "olmoe"):
        return {}
    usual = {"sliding_window": None if kind in ("mixtral", "minimax") else 4096}
    config.values = usual | config.values
    is_on = config.get("use_sliding_window") or kind not in ("qwen2", "qwen3", "qwen3_moe")
    window = config.count("sliding_window") if is_on and config.get("sliding_window") is not None else None
    # `transformers` loads a Mistral that has `layer_types` as a Ministral.
    if kind in ("mistral", "ministral", "qwen2", "qwen3") and config.get("layer_types") is not None:
        return _layer_types(config, window)
    first = 0
    if window and kind in ("qwen2", "qwen3"):
        first = 28 if config.get("max_window_layers") is None else config.count("max_window_layers", 0)
    if not window or first >= config["num_hidden_layers"]:
        return {}
    return {"window": window, "full_attention_first": first}


def _layer_types(config: _Config, window: int | None) -> Settings:
    """They can be any pattern. Ours has full attention in the first layers, and then with a period."""
    types, layers = config.get("layer_types"), config.count("num_hidden_layers")
    known = "full_attention", "sliding_attention"
    if not isinstance(types, list) or len(types) != layers or any(each not in known for each in types):
        raise config.refusal("layer_types", f"; it takes {' or '.join(known)} for each of {layers} layers")
    if "sliding_attention" not in types:
        return {}
    if window is None:
        raise UserError("layer_types in config.json has sliding_attention, but no sliding_window is in use")
    first = types.index("sliding_attention")
    found = {"window": window, "full_attention_first": first}
    if not (full := [number for number in range(first, layers) if types[number] == "full_attention"]):
        return found
    for every in range(2, full[0] + 2):
        if full == list(range(first + (-first - 1) % every, layers, every)):
            return found | {"full_attention_every": every}
    raise config.refusal(
        "layer_types", "; it has full attention in any first layers, and then in every n-th layer"
    )


def _minimax(config: _Config) -> Described:
    model, alpha = _modern(config, 1e-5, 1e6), config.get("mlp_alpha_factor", 1)
    config.values = {"layer_types": ["linear_attention"]} | config.values  # its default
    config.require(layer_types=["full_attention"] * model["layers"])
    config.require(full_attn_beta_factor=1, mlp_beta_factor=1)
    if config.get("full_attn_alpha_factor", 1) != alpha:
        raise config.refusal("full_attn_alpha_factor", " beside another mlp_alpha_factor")
    model |= {"residual": "deepnorm", "alpha": alpha, "bias": False, "embed_norm": True} | _windows(config)
    found = _with_vocabulary(config, model, config["max_position_embeddings"], tied=False)
    return found if config[_count_key(config)] == 1 else _with_experts(config, found)


def _mixture(config: _Config) -> Described:
    """Mixtral, Qwen3-MoE and OLMoE: Llama's block, with experts."""
    kind = config.get("model_type")
    model = _modern(config, 1e-6 if kind == "qwen3_moe" else 1e-5, 1e6 if kind == "mixtral" else 1e4)
    model |= {"residual": "pre-ln", "qk_norm": {"qwen3_moe": True, "olmoe": "all-heads"}.get(kind, False)}
    model["bias"] = kind != "mixtral" and config.get("attention_bias", False)
    model |= _windows(config)
    if kind == "olmoe":
        config.require(clip_qkv=None)
    found = _with_vocabulary(config, model, config["max_position_embeddings"], tied=False)
    return _with_experts(config, found._replace(absent_biases=("up", "gate", "down")))


def _with_experts(config: _Config, found: Described) -> Described:
    """The balance is by a loss, as a bias would keep the model from going back to its class."""
    kind, layers = config.get("model_type"), config.count("num_hidden_layers")
    count = config.count(_count_key(config), 2, MAX_EXPERTS)
    experts: Settings = {
        "count": count,
        "active": config.count("num_experts_per_tok", 1, min(count, MAX_ACTIVE)),
        "ffn_hidden": config.count("moe_intermediate_size" if kind == "qwen3_moe" else "intermediate_size"),
        "normalise": kind in ALWAYS_NORMALISING or bool(config.get("norm_topk_prob")),
        "scale": 1,
        "balance": "none",
    }
    if kind == "qwen3_moe":
        experts |= _mixture_layers(config, layers)
    config.values = {"router_aux_loss_coef": 0.01 if kind == "olmoe" else 0.001} | config.values
    if coefficient := config["router_aux_loss_coef"]:
        weight = balance_weight_of(coefficient, ExpertsConfig(**experts), layers)
        experts |= {"balance": "sequence", "balance_weight": weight}
    jitter = config.get("router_jitter_noise") if kind in ALWAYS_NORMALISING else None
    notices = (
        (f"megadeep trains without router_jitter_noise={jitter}; the logits are the same",) if jitter else ()
    )
    return found._replace(model=found.model | {"experts": experts}, notices=notices)


def _count_key(config: _Config) -> str:
    """`transformers` takes either name for the number of experts."""
    given = [key for key in ("num_experts", "num_local_experts") if config.get(key) is not None]
    if len({config[key] for key in given}) > 1:
        raise UserError(
            "num_experts and num_local_experts differ in config.json, though they are one setting"
        )
    return given[0] if given else "num_experts"


def _mixture_layers(config: _Config, layers: int) -> Settings:
    """Qwen3-MoE can have any pattern of dense layers. Ours has dense first layers, and then a period."""
    config.values = {"decoder_sparse_step": 1} | config.values
    step, dense = config.count("decoder_sparse_step", 1, layers), config.get("mlp_only_layers", [])
    if not isinstance(dense, list):
        raise config.refusal("mlp_only_layers")
    theirs = [number for number in range(step - 1, layers, step) if number not in dense]
    for every in (step, *range(1, layers + 1)) if theirs else ():
        if theirs == list(range(theirs[0], layers, every)) and (theirs[0] + 1) % every == 0:
            return {"every": every, "dense_layers": theirs[0] + 1 - every}
    raise config.refusal(
        "mlp_only_layers", "; its mixtures are every n-th layer, after any dense first layers"
    )


def _modern(config: _Config, eps: float, base: float) -> Settings:
    config.require(hidden_act="silu", partial_rotary_factor=1)
    model = _sizes(config) | {
        "kv_heads": config.get("num_key_value_heads"),
        "head_dim": config.get("head_dim"),
    }
    model |= {"activation": "swiglu", "norm": "rmsnorm", "norm_eps": config.get("rms_norm_eps", eps)}
    with blaming(place := "rope_scaling" if config.get("rope_scaling") else "rope_parameters"):
        rope = _Config(config.get(place, {}))
        key = "rope_type" if rope.get("rope_type") else "type"
        rope.require(partial_rotary_factor=1, **rope.choice(key, "default", _USUAL_ROPE))
    model |= {"positions": "rope", "rope_base": rope.get("rope_theta", config.get("rope_theta", base))}
    if (kind := rope.get(key, "default")) != "default":
        length = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
        length = config.get("original_max_position_embeddings", length)
        model["rope_scaling"] = {"type": kind, "factor": rope["factor"], "original_length": length}
    return model


def _sizes(config: _Config, ffn_key: str = "intermediate_size") -> Settings:
    keys = {"layers": "num_hidden_layers", "hidden": "hidden_size", "heads": "num_attention_heads"}
    return {ours: config[theirs] for ours, theirs in (keys | {"ffn_hidden": ffn_key}).items()}


def _with_vocabulary(config: _Config, model: Settings, positions: int, tied: bool) -> Described:
    return Described(
        model | {"tie_embeddings": config.get("tie_word_embeddings", tied)}, config["vocab_size"], positions
    )


_READERS: dict[str, Callable[[_Config], Described]] = {
    "gpt2": _gpt2,
    "opt": _opt,
    **dict.fromkeys(("llama", "mistral", "ministral", "qwen2", "qwen3"), _llama),
    **dict.fromkeys(("mixtral", "qwen3_moe", "olmoe"), _mixture),
    "minimax": _minimax,
    "bert": _bert,
    **dict.fromkeys(("bart", "mbart"), _bart),
}
