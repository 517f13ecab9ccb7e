"""Which stock Hugging Face class a model can become. Run it for the manual's table."""

import json
from typing import Any, Literal, NamedTuple

from megadeep.config.model import ModelConfig


class StockClass(NamedTuple):
    name: str
    model_type: str
    arch: str
    takes: dict[str, tuple[Any, ...]]  # the values of each `model` key that it restricts

    holds: tuple[str, ...] = ("dense",)  # the kinds of feed-forward
    windows: Literal["no layer", "all layers", "any layers"] = "no layer"

    def obstacles(
        self, config: ModelConfig, is_steered: bool | None = None, qkv_biases: bool = False
    ) -> list[str]:
        values = config.model_dump() | {"embed_norm": config.has_embed_norm}
        values["bias"] = "qkv" if qkv_biases else config.bias
        values["head_dim"] = None if config.attention_width == config.hidden else config.head_dim
        found = []
        if experts := config.experts:
            values |= {f"experts.{key}": value for key, value in experts.model_dump().items()}
            values["experts.normalise"] = experts.normalises
            if "mixture" not in self.holds:
                found = ["model.experts"]
            elif experts.balance == "bias" if is_steered is None else is_steered:
                found = ["model.experts.balance=bias"]
        restricted = ((key, own) for key, own in self.takes.items() if key in values)
        return (
            [f"model.{key}={_spelt(values[key])}" for key, own in restricted if values[key] not in own]
            + found
            + self._window_obstacles(config)
        )

    def _window_obstacles(self, config: ModelConfig) -> list[str]:
        if not config.windowed_layers:
            return []
        # With a window of 1, the cache of `transformers` keeps every token and then attends to them all.
        if self.windows == "no layer" or config.window == 1:
            return [f"model.window={config.window}"]
        every, first = config.full_attention_every, config.full_attention_first
        found = [f"model.full_attention_every={every}"] * bool(every and every <= config.layers)
        found += [f"model.full_attention_first={first}"] * bool(first)
        return found if self.windows == "all layers" else []


_POST, _PRE = ("deepnorm", "post-ln"), ("pre-ln",)
_CLASSIC = {
    "positions": ("learned",),
    "activation": ("gelu", "gelu-tanh", "relu"),
    "norm": ("layernorm",),
    "head_dim": (None,),
}
_MODERN = {"positions": ("rope",), "activation": ("swiglu",), "norm": ("rmsnorm",)}
_ROUTED = _MODERN | {"bias": (False,), "experts.scores": ("softmax",), "experts.shared": (0,)}
_ALL_ROUTED = _ROUTED | {"experts.dense_layers": (0,), "experts.every": (1,)}
_NORMALISED = _ALL_ROUTED | {"experts.normalise": (True,)}
_MIXTURE = ("mixture",)


def _takes(
    residual: tuple[str, ...], block: dict[str, Any], **switches: object
) -> dict[str, tuple[Any, ...]]:
    fixed = {"streams": 1, "qk_norm": False} | switches
    return {"residual": residual} | block | {key: (value,) for key, value in fixed.items()}


STOCK_CLASSES = [
    StockClass("OPTForCausalLM", "opt", "decoder", _takes(_POST + _PRE, _CLASSIC, embed_norm=False)),
    StockClass("LlamaForCausalLM", "llama", "decoder", _takes(_PRE, _MODERN)),
    StockClass(
        "MistralForCausalLM", "mistral", "decoder", _takes(_PRE, _MODERN, bias=False), windows="all layers"
    ),
    StockClass(
        "MinistralForCausalLM",
        "ministral",
        "decoder",
        _takes(_PRE, _MODERN, bias=False),
        windows="any layers",
    ),
    StockClass(
        "Qwen2ForCausalLM", "qwen2", "decoder", _takes(_PRE, _MODERN, bias="qkv"), windows="any layers"
    ),
    StockClass(
        "Qwen3ForCausalLM",
        "qwen3",
        "decoder",
        _takes(_PRE, _MODERN, qk_norm=True, bias=False),
        windows="any layers",
    ),
    StockClass(
        "MiniMaxForCausalLM",
        "minimax",
        "decoder",
        _takes(_POST, _NORMALISED, embed_norm=True),
        ("dense", "mixture"),
        "all layers",
    ),
    StockClass("MixtralForCausalLM", "mixtral", "decoder", _takes(_PRE, _NORMALISED), _MIXTURE, "all layers"),
    StockClass(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        "decoder",
        _takes(_PRE, _ROUTED, qk_norm=True),
        _MIXTURE,
        "all layers",
    ),
    StockClass(
        "OlmoeForCausalLM",
        "olmoe",
        "decoder",
        _takes(_PRE, _ALL_ROUTED, qk_norm="all-heads", head_dim=None),
        _MIXTURE,
    ),
    StockClass("BertForMaskedLM", "bert", "encoder", _takes(_POST, _CLASSIC, embed_norm=True)),
    StockClass(
        "BartForConditionalGeneration", "bart", "encoder-decoder", _takes(_POST, _CLASSIC, embed_norm=True)
    ),
    StockClass(
        "MBartForConditionalGeneration", "mbart", "encoder-decoder", _takes(_PRE, _CLASSIC, embed_norm=True)
    ),
]


def stock_class(
    config: ModelConfig, is_steered: bool | None = None, qkv_biases: bool = False
) -> StockClass | None:
    """The class that holds a model, if there is one. The last two arguments come from its weights.

    `is_steered` says whether a router's balance bias is non-zero. Without it, the config decides.
    `qkv_biases` says that it is a Qwen2 whose biases are still zero but for those of q, k and v.
    """
    fits = not hf_obstacles(config, is_steered, qkv_biases)
    return nearest_class(config, is_steered, qkv_biases) if fits else None


def nearest_class(
    config: ModelConfig, is_steered: bool | None = None, qkv_biases: bool = False
) -> StockClass:
    family = [each for each in STOCK_CLASSES if each.arch == config.arch]
    alike = [each for each in family if ("mixture" if config.experts else "dense") in each.holds]
    return min(alike or family, key=lambda each: len(each.obstacles(config, is_steered, qkv_biases)))


def hf_obstacles(config: ModelConfig, is_steered: bool | None = None, qkv_biases: bool = False) -> list[str]:
    """The settings that keep a model from the stock class that it is nearest to."""
    nearest = nearest_class(config, is_steered, qkv_biases)
    return list(dict.fromkeys(nearest.obstacles(config, is_steered, qkv_biases) + config.own_classes))


def table() -> str:
    keys = ["residual", "positions", "activation", "norm", "qk_norm", "embed_norm", "bias", "head_dim"]
    header = ["class", "`arch`", "feed-forward", *(f"`{key}`" for key in keys), "`window`"]
    rows = [header, ["---"] * len(header)]
    for each in STOCK_CLASSES:
        cells = (", ".join(map(_spelt, each.takes.get(key, ["any"]))) for key in keys)
        rows.append([f"`{each.name}`", each.arch, ", ".join(each.holds), *cells, each.windows])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    print(table(), end="")
