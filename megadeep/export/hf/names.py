"""What Hugging Face's classes call the parts of a model."""

from typing import NamedTuple, Self

from megadeep.description.tensors import TensorSpec
from megadeep.rules import Arch

LAYER_NORMS = ("stream_norm", "input_norm")  # A stock class has only one of them for each sublayer.


class Module(NamedTuple):
    """The place of a weight and its bias in our model."""

    role: str
    stack: str | None = None
    layer: int | None = None
    sublayer: str | None = None

    @classmethod
    def of(cls, tensor: TensorSpec) -> Self:
        return cls(tensor.role, tensor.stack, tensor.layer, tensor.sublayer)

    @property
    def key(self) -> str:
        """Its key in the tables of names."""
        if self.role in LAYER_NORMS:
            return f"{self.sublayer}_norm"
        return ".".join(filter(None, (self.sublayer or self.stack, self.role)))


def suffix(tensor: TensorSpec) -> str:
    return "bias" if tensor.kind == "bias" else "weight"


_ATTENTION = {"q": "q_proj", "k": "k_proj", "v": "v_proj", "out": "out_proj"}
_OPT_AND_BART_LAYER = {
    **{f"attn.{ours}": f"self_attn.{theirs}" for ours, theirs in _ATTENTION.items()},
    **{f"cross.{ours}": f"encoder_attn.{theirs}" for ours, theirs in _ATTENTION.items()},
    "attn_norm": "self_attn_layer_norm",
    "cross_norm": "encoder_attn_layer_norm",
    "ffn.up": "fc1",
    "ffn.down": "fc2",
    "ffn_norm": "final_layer_norm",
}
_BERT_LAYER = {
    "attn.q": "attention.self.query",
    "attn.k": "attention.self.key",
    "attn.v": "attention.self.value",
    "attn.out": "attention.output.dense",
    "attn_norm": "attention.output.LayerNorm",
    "ffn.up": "intermediate.dense",
    "ffn.down": "output.dense",
    "ffn_norm": "output.LayerNorm",
}
_OUTSIDE_LAYERS = {
    "decoder": {
        "tokens": "model.decoder.embed_tokens",
        "decoder.positions": "model.decoder.embed_positions",
        "decoder.final_norm": "model.decoder.final_layer_norm",
        "head": "lm_head",
    },
    "encoder": {
        "tokens": "bert.embeddings.word_embeddings",
        "encoder.positions": "bert.embeddings.position_embeddings",
        "encoder.embed_norm": "bert.embeddings.LayerNorm",
        "head": "cls.predictions.decoder",
    },
    "encoder-decoder": {"tokens": "model.shared", "head": "lm_head"}
    | {
        f"{stack}.{ours}": f"model.{stack}.{theirs}"
        for stack in ("encoder", "decoder")
        for ours, theirs in (
            ("positions", "embed_positions"),
            ("embed_norm", "layernorm_embedding"),
            ("final_norm", "layer_norm"),
        )
    },
}
BERT_TYPES = "bert.embeddings.token_type_embeddings"
BERT_HEAD_DENSE, BERT_HEAD_NORM = "cls.predictions.transform.dense", "cls.predictions.transform.LayerNorm"
POSITION_OFFSET = {"decoder": 2, "encoder": 0, "encoder-decoder": 2}


def hf_module(arch: Arch, ours: Module) -> str:
    """Returns OPT's, BERT's or BART's name for one of our modules."""
    if ours.layer is None:
        return _OUTSIDE_LAYERS[arch][ours.key]
    if arch == "encoder":
        return f"bert.encoder.layer.{ours.layer}.{_BERT_LAYER[ours.key]}"
    return f"model.{ours.stack}.layers.{ours.layer}.{_OPT_AND_BART_LAYER[ours.key]}"


_LLAMA_LAYER = {
    **{f"attn.{role}": f"self_attn.{role[0]}_proj" for role in _ATTENTION},
    **{f"attn.{role}_norm": f"self_attn.{role}_norm" for role in "qk"},
    **{f"ffn.{role}": f"mlp.{role}_proj" for role in ("up", "gate", "down")},
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_MINIMAX_LAYER = _LLAMA_LAYER | {"attn_norm": "post_attention_layernorm"}
_MIXTRAL_MIXTURE = {"ffn.router": "block_sparse_moe.gate"} | {
    f"ffn.{role}": f"block_sparse_moe.experts.{{}}.w{n}" for n, role in enumerate(("gate", "down", "up"), 1)
}
_QWEN_MIXTURE = {"ffn.router": "mlp.gate"} | {
    f"ffn.{role}": f"mlp.experts.{{}}.{role}_proj" for role in ("gate", "down", "up")
}
MIXTURES = dict.fromkeys(("mixtral", "minimax"), _MIXTRAL_MIXTURE)
MIXTURES |= dict.fromkeys(("qwen3_moe", "olmoe"), _QWEN_MIXTURE)
_OUTSIDE_LLAMAS_LAYERS = {
    "tokens": "model.embed_tokens",
    "decoder.embed_norm": "model.layers.0.input_layernorm",
    "decoder.final_norm": "model.norm",
    "head": "lm_head",
}
ROUTER = "model.layers.{}.block_sparse_moe.gate.weight"


def renamed(model_type: str, tensor: TensorSpec, layers: int) -> str:
    """A tensor's name in the Llama family, in a stock mixture, or in our own modelling file."""
    if model_type == "megadeep":
        return tensor.name
    key, kind = Module.of(tensor).key, suffix(tensor)
    if tensor.layer is None:
        return f"{_OUTSIDE_LLAMAS_LAYERS[key]}.{kind}"
    if model_type == "minimax" and key == "ffn_norm":  # It has each norm before the next sublayer.
        following = tensor.layer + 1
        return (
            f"model.layers.{following}.input_layernorm.{kind}" if following < layers else f"model.norm.{kind}"
        )
    # A dense model is a MiniMax with one expert.
    is_routed = tensor.expert is not None or tensor.role == "router" or model_type == "minimax"
    if is_routed and key in MIXTURES[model_type]:
        return f"model.layers.{tensor.layer}.{MIXTURES[model_type][key].format(tensor.expert or 0)}.{kind}"
    table = _MINIMAX_LAYER if model_type == "minimax" else _LLAMA_LAYER
    return f"model.layers.{tensor.layer}.{table[key]}.{kind}"


def fused(tensor: TensorSpec) -> str:
    """The name of the tensor that holds a router, or an expert's matrix, in `transformers` 5's memory.

    All experts of a layer lie in one tensor there, and each expert's `gate` comes before its `up`.
    """
    own = {"router": "gate.weight", "down": "experts.down_proj"}.get(tensor.role, "experts.gate_up_proj")
    return f"model.layers.{tensor.layer}.mlp.{own}"
