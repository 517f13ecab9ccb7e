"""The `model` section."""

import ast
import re
from typing import Any

from megadeep.config.experts import ExpertsConfig
from megadeep.config.model import MAX_LAYERS
from megadeep.errors import UserError
from megadeep.migrate.megatron.flags import Flags
from megadeep.migrate.translation import Translation
from megadeep.migrate.unknown import shown

_POSITIONS = {"learned_absolute": "learned", "absolute": "learned", "rope": "rope", "rotary": "rope"}
_LLAMA3_LENGTH = 8192


def translate_model(flags: Flags, program: str, result: Translation) -> None:
    keys = _family(flags, program, result) | _block(flags, result) | _attention(flags, result)
    if (flags["--num-experts"] or 0) > 1:
        keys["experts"] = _experts(flags, keys, result)
        result.settings["parallel.expert"] = flags["--expert-model-parallel-size"]
    result.settings |= {f"model.{key}": value for key, value in keys.items()}


def _family(flags: Flags, program: str, result: Translation) -> dict[str, Any]:
    layers = flags["--encoder-num-layers"] or flags.required("--num-layers")
    if "t5" in program:
        result.refuse(program, "megadeep's encoder-decoder trains on sentence pairs, and not on masked spans")
        decoder = flags["--decoder-num-layers"] or layers
        return {"arch": "encoder-decoder", "layers": decoder, "encoder_layers": layers}
    if "bert" in program:
        result.refuse(
            program, "megadeep's encoder has no token types, no pooler and no loss for sentence order"
        )
        result.settings["data.mask_rate"] = flags["--mask-prob"]
        return {"arch": "encoder", "layers": layers}
    if re.search("mamba|vlm|vision|retro|ict", program):
        result.refuse(program, "megadeep trains a GPT with these flags")
    elif program not in ("", "pretrain_gpt.py"):
        result.remark(shown(program), "its code is not read, and its flags are taken as pretrain_gpt.py's")
    return {"layers": layers}


def _block(flags: Flags, result: Translation) -> dict[str, Any]:
    hidden, has_bias = flags.required("--hidden-size"), not flags["--disable-bias-linear"]
    norm = flags.choice("--normalization", {"layernorm": "layernorm", "rmsnorm": "rmsnorm"}, "layernorm")
    if flags["--swiglu"]:
        activation, width = "swiglu", 8 * hidden // 3 // 64 * 64
    elif flags["--glu-activation"]:
        activation, width = flags.choice("--glu-activation", {"swiglu": "swiglu"}, "swiglu"), 4 * hidden
    else:
        is_tanh = flags["--openai-gelu"] or (has_bias and not flags["--no-bias-gelu-fusion"])
        activation, width = "gelu-tanh" if is_tanh else "gelu", 4 * hidden
    if not has_bias and norm == "layernorm":
        result.refuse("--disable-bias-linear with LayerNorm", "model.bias=false drops the norms' biases too")
    if not has_bias and flags["--add-qkv-bias"]:
        result.refuse("--add-qkv-bias", "either all linear layers have biases or none, and here none has")
    return {
        "residual": "pre-ln",
        "ffn_hidden": flags["--ffn-hidden-size"] or width,
        "activation": activation,
        "norm": norm,
        "bias": has_bias,
        "qk_norm": flags["--qk-layernorm"],
        "embed_norm": flags["--embed-layernorm"],
        "tie_embeddings": not flags["--untie-embeddings-and-output-weights"],
    }


def _attention(flags: Flags, result: Translation) -> dict[str, Any]:
    flags.required("--num-attention-heads")
    keys: dict[str, Any] = (
        {"kv_heads": flags["--num-query-groups"]} if flags["--group-query-attention"] else {}
    )
    if flags["--reset-attention-mask"]:
        keys["attend_across_documents"] = False
    if window := flags["--window-size"]:
        if not (found := re.fullmatch(r"\(?(\d{1,18}), *0\)?", window)):
            raise UserError(
                f"--window-size must be N,0 for a window of N earlier tokens, not {shown(window)!r}"
            )
        keys["window"] = int(found[1]) + 1
        if every := flags["--window-attn-skip-freq"]:
            keys["full_attention_every"] = every
    positions = flags.choice("--position-embedding-type", _POSITIONS, "rope")
    if positions == "rope" or flags["--use-rotary-position-embeddings"]:
        return keys | {"positions": "rope"} | _rotary(flags, result)
    if flags["--no-position-embedding"]:
        result.refuse("--no-position-embedding", "without rotary positions, the model learns a table of them")
    if flags["--reset-position-ids"]:
        result.refuse("--reset-position-ids", "in pretraining, positions do not restart at a new document")
    if (rows := flags["--max-position-embeddings"] or 0) > (length := flags.required("--seq-length")):
        result.remark(f"--max-position-embeddings {rows}", f"the table has only the {length} rows that train")
    return keys | {"positions": "learned"}


def _rotary(flags: Flags, result: Translation) -> dict[str, Any]:
    keys: dict[str, Any] = {"rope_base": flags["--rotary-base"]}
    if (share := flags["--rotary-percent"]) != 1:
        result.refuse(f"--rotary-percent {share}", "rotary positions turn all channels of a head")
    stretch = flags["--rotary-seq-len-interpolation-factor"] or 1
    if flags["--use-rope-scaling"]:
        factor = flags["--rope-scaling-factor"]
        keys["rope_scaling"] = {"type": "llama3", "factor": factor, "original_length": _LLAMA3_LENGTH}
        if stretch != 1:
            result.refuse("--rotary-seq-len-interpolation-factor", "only --use-rope-scaling is applied")
    elif stretch != 1:
        keys["rope_scaling"] = {"type": "linear", "factor": stretch}
    return keys


def _experts(flags: Flags, model: dict[str, Any], result: Translation) -> dict[str, Any]:
    width = flags["--moe-ffn-hidden-size"] or model["ffn_hidden"]
    keys: dict[str, Any] = {"count": flags["--num-experts"], "ffn_hidden": width}
    if "--topk" in flags or "--expert-interval" in flags or "--deepspeed-config" in flags:
        result.refuse("--num-experts", "DeepSpeed's mixture drops tokens; here each reaches its experts")
        return keys | {"active": flags["--topk"], "every": flags["--expert-interval"], "scale": 1.0}
    if model["bias"]:
        result.refuse("--num-experts with biases", "the router has no bias, and the experts share their last")
    scores = flags.choice(
        "--moe-router-score-function", {"softmax": "softmax", "sigmoid": "sigmoid"}, "softmax"
    )
    active = flags["--moe-router-topk"]
    keys |= {
        "active": active,
        "scores": scores,
        "normalise": active > 1 if scores == "sigmoid" else not flags["--moe-router-pre-softmax"],
        "scale": flags["--moe-router-topk-scaling-factor"],
        "z_loss": flags["--moe-z-loss-coeff"],
    }
    if shared := flags["--moe-shared-expert-intermediate-size"]:
        keys["shared"] = max(1, round(shared / width))
        if shared % width:
            reason = f"shared experts are as wide as routed ones, so they have {keys['shared'] * width} units"
            result.refuse(f"--moe-shared-expert-intermediate-size {shared}", reason)
    return (
        keys | _mixture_layers(flags["--moe-layer-freq"], model["layers"], result) | _balance(flags, result)
    )


def _balance(flags: Flags, result: Translation) -> dict[str, Any]:
    kind, weight = flags["--moe-router-load-balancing-type"], flags["--moe-aux-loss-coeff"]
    if flags["--moe-router-enable-expert-bias"]:
        reason = "megadeep's bias moves by its own rule, and takes the place of any balance loss"
        result.refuse("--moe-router-enable-expert-bias", reason)
        return {"balance": "bias"}
    if kind == "none" or (kind.endswith("aux_loss") and not weight):
        return {"balance": "none"}
    if kind != "seq_aux_loss" and (kind != "aux_loss" or flags["--micro-batch-size"] > 1):
        result.refuse(
            f"--moe-router-load-balancing-type {shown(kind)}",
            "the balance loss is taken over each sequence, as a micro-batch's would depend on the layout",
        )
    return {"balance": "sequence"} | ({"balance_weight": weight} if weight else {})


def _mixture_layers(frequency: str, layers: int, result: Translation) -> dict[str, int]:
    """The flag is a whole number n, for layers 0, n, 2n and so on, or a Python list of zeros and ones."""
    try:
        pattern = _pattern(ast.parse(frequency.strip(), mode="eval").body)
        if isinstance(pattern, int):
            wanted, every = [*range(0, min(layers, MAX_LAYERS), pattern)], pattern
        else:
            wanted = [layer for layer, is_mixture in enumerate(pattern) if is_mixture]
            every = wanted[1] - wanted[0] if len(wanted) > 1 else layers
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        wanted = []
    if not wanted or not (isinstance(pattern, int) or len(pattern) == layers):
        raise UserError(
            f"--moe-layer-freq must be a number, or a list of {layers} zeros and ones such as "
            f"[0]+[1]*{layers - 1}, not {shown(frequency)!r}"
        )
    keys = {"dense_layers": wanted[0], "every": every}
    ours = ExpertsConfig.model_validate({"count": 2, "active": 1} | keys).mixture_layers(layers)
    if [*ours[: len(wanted) + 1]] != wanted:
        listed = ", ".join(map(str, ours[:3]))
        result.refuse(f"--moe-layer-freq {shown(frequency)}", f"the mixtures are layers {listed} and so on")
    return keys


def _pattern(node: ast.expr) -> Any:
    match node:
        case ast.Constant(int() as value):
            return value
        case ast.List(items):
            return [_pattern(item) for item in items]
        case ast.BinOp(left, ast.Add(), right):
            return _pattern(left) + _pattern(right)
        case ast.BinOp(left, ast.Mult(), right):
            factors = _pattern(left), _pattern(right)
            first, second = (len(each) if isinstance(each, list) else each for each in factors)
            if first * second <= MAX_LAYERS:
                return factors[0] * factors[1]
    raise ValueError
