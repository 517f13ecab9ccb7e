"""Which stock Hugging Face class a model can become. Run it for the manual's table."""

import json
from typing import Any, NamedTuple

from megadeep.config.model import ModelConfig


class StockClass(NamedTuple):
    name: str
    model_type: str
    arch: str
    takes: dict[str, tuple[Any, ...]]  # the values of each `model` key that it restricts

    def obstacles(self, config: ModelConfig) -> list[str]:
        values = config.model_dump() | {"embed_norm": config.has_embed_norm}
        values["head_dim"] = None if config.attention_width == config.hidden else config.head_dim
        return [
            f"model.{key}={_spelt(values[key])}" for key, own in self.takes.items() if values[key] not in own
        ]


_POST, _PRE = ("deepnorm", "post-ln"), ("pre-ln",)
_CLASSIC = {
    "positions": ("learned",),
    "activation": ("gelu", "gelu-tanh", "relu"),
    "norm": ("layernorm",),
    "head_dim": (None,),
}
_MODERN = {"positions": ("rope",), "activation": ("swiglu",), "norm": ("rmsnorm",)}


def _takes(residual: tuple[str, ...], block: dict[str, Any], **switches: bool) -> dict[str, tuple[Any, ...]]:
    fixed = {"streams": 1, "qk_norm": False} | switches
    return {"residual": residual} | block | {key: (value,) for key, value in fixed.items()}


STOCK_CLASSES = [
    StockClass("OPTForCausalLM", "opt", "decoder", _takes(_POST + _PRE, _CLASSIC, embed_norm=False)),
    StockClass("LlamaForCausalLM", "llama", "decoder", _takes(_PRE, _MODERN)),
    StockClass(
        "Qwen3ForCausalLM",
        "qwen3",
        "decoder",
        _takes(_PRE, _MODERN, qk_norm=True, bias=False),
    ),
    StockClass(
        "MiniMaxForCausalLM", "minimax", "decoder", _takes(_POST, _MODERN, embed_norm=True, bias=False)
    ),
    StockClass("BertForMaskedLM", "bert", "encoder", _takes(_POST, _CLASSIC, embed_norm=True)),
    StockClass(
        "BartForConditionalGeneration", "bart", "encoder-decoder", _takes(_POST, _CLASSIC, embed_norm=True)
    ),
    StockClass(
        "MBartForConditionalGeneration", "mbart", "encoder-decoder", _takes(_PRE, _CLASSIC, embed_norm=True)
    ),
]


def stock_class(config: ModelConfig) -> StockClass | None:
    return None if hf_obstacles(config) else nearest_class(config)


def nearest_class(config: ModelConfig) -> StockClass:
    family = [each for each in STOCK_CLASSES if each.arch == config.arch]
    return min(family, key=lambda each: len(each.obstacles(config)))


def hf_obstacles(config: ModelConfig) -> list[str]:
    """The settings that keep a model from the stock class that it is nearest to."""
    return list(dict.fromkeys(nearest_class(config).obstacles(config) + config.own_classes))


def table() -> str:
    keys = ["residual", "positions", "activation", "norm", "qk_norm", "embed_norm", "bias", "head_dim"]
    rows = [["class", "`arch`", *(f"`{key}`" for key in keys)], ["---"] * (2 + len(keys))]
    for each in STOCK_CLASSES:
        cells = (", ".join(map(_spelt, each.takes.get(key, ["any"]))) for key in keys)
        rows.append([f"`{each.name}`", each.arch, *cells])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _spelt(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


if __name__ == "__main__":
    print(table(), end="")
