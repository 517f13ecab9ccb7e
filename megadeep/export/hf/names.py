"""What Hugging Face's classes call the parts of a model."""

from megadeep.rules import Arch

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
        "embed.tokens": "model.decoder.embed_tokens",
        "decoder.positions": "model.decoder.embed_positions",
        "decoder.final_norm": "model.decoder.final_layer_norm",
        "head": "lm_head",
    },
    "encoder": {
        "embed.tokens": "bert.embeddings.word_embeddings",
        "encoder.positions": "bert.embeddings.position_embeddings",
        "encoder.embed_norm": "bert.embeddings.LayerNorm",
        "head": "cls.predictions.decoder",
    },
    "encoder-decoder": {"embed.tokens": "model.shared", "head": "lm_head"}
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


def hf_module(arch: Arch, ours: str) -> str:
    """Returns OPT's, BERT's or BART's name for `ours`, a tensor's name without `.weight` or `.bias`."""
    if ours in _OUTSIDE_LAYERS[arch]:
        return _OUTSIDE_LAYERS[arch][ours]
    stack, _, number, part = ours.split(".", 3)
    if arch == "encoder":
        return f"bert.encoder.layer.{number}.{_BERT_LAYER[part]}"
    return f"model.{stack}.layers.{number}.{_OPT_AND_BART_LAYER[part]}"


_LLAMA_LAYER = {
    **{f"attn.{role}": f"self_attn.{role[0]}_proj" for role in _ATTENTION},
    **{f"attn.{role}_norm": f"self_attn.{role}_norm" for role in "qk"},
    **{f"ffn.{role}": f"mlp.{role}_proj" for role in ("up", "gate", "down")},
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
_MINIMAX_LAYER = _LLAMA_LAYER | {
    **{f"ffn.{role}": f"block_sparse_moe.experts.0.w{n}" for n, role in enumerate(("gate", "down", "up"), 1)},
    "attn_norm": "post_attention_layernorm",
}
_OUTSIDE_LLAMAS_LAYERS = {
    "embed.tokens": "model.embed_tokens",
    "decoder.embed_norm": "model.layers.0.input_layernorm",
    "decoder.final_norm": "model.norm",
    "head": "lm_head",
}
ROUTER = "model.layers.{}.block_sparse_moe.gate.weight"


def renamed(model_type: str, ours: str, layers: int) -> str:
    """A tensor's name in the Llama family, in MiniMax, or in our own modelling file."""
    module, _, kind = ours.rpartition(".")
    if model_type == "megadeep":
        return ours
    if module in _OUTSIDE_LLAMAS_LAYERS:
        return f"{_OUTSIDE_LLAMAS_LAYERS[module]}.{kind}"
    _, _, number, part = module.split(".", 3)
    if model_type == "minimax" and part == "ffn_norm":  # It has each norm before the next sublayer.
        following = int(number) + 1
        return (
            f"model.layers.{following}.input_layernorm.{kind}" if following < layers else f"model.norm.{kind}"
        )
    return (
        f"model.layers.{number}.{(_MINIMAX_LAYER if model_type == 'minimax' else _LLAMA_LAYER)[part]}.{kind}"
    )
