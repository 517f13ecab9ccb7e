"""Each of our tensors, from those of an imported model. For a folded export, it undoes the folding."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megadeep.config.model import ModelConfig
from megadeep.convert.importing.source import Source
from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.export.hf import names
from megadeep.export.hf.folding import Scales, bert_head, bert_last_norm, bert_shift, gate_factor
from megadeep.model.spec import ModelSpec
from megadeep.rules import Arch

Fetch = Callable[[TensorSpec], Tensor]

FOLDED = ("opt", "bert", "bart", "mbart")
# Masks and tables that older versions of `transformers` saved with the weights.
_BUFFERS = re.compile(r".*(\.attn\.(masked_)?bias|\.inv_freq|\.position_ids)")
_HEADS = {"bert": "cls.predictions.decoder.weight"}
_GPT2_LAYER = {"attn_norm": "ln_1", "ffn_norm": "ln_2", "attn.out": "attn.c_proj"}
_GPT2_LAYER |= {"ffn.up": "mlp.c_fc", "ffn.down": "mlp.c_proj"} | {f"attn.{x}": "attn.c_attn" for x in "qkv"}
_GPT2_REST = {"tokens": "wte", "decoder.positions": "wpe", "decoder.final_norm": "ln_f"}


def table_name(model_type: str, arch: Arch) -> str:
    """What the source calls the token embedding."""
    if model_type in FOLDED:
        return f"{names.hf_module(arch, names.Module('tokens'))}.weight"
    own = names.renamed(model_type, TensorSpec("embed.tokens.weight", (), "tokens"), layers=0)
    return "transformer.wte.weight" if model_type == "gpt2" else own


def fetcher(source: Source, model_type: str, spec: ModelSpec) -> Fetch:
    if model_type == "gpt2":
        return partial(_from_gpt2, source)
    if model_type in FOLDED:
        return partial(_unfolded, source, spec, Scales(spec))
    return partial(_renamed, source, model_type, spec.config)


def unused_tensors(source: Source, model_type: str, spec: ModelSpec) -> list[str]:
    """What the source holds beyond our tensors and `transformers` ignores too, such as a value head.

    BERT's and BART's classes have tensors that we lack, and those must change nothing.
    """
    unread = [name for name in sorted(source.unread) if not _BUFFERS.fullmatch(name)]
    if spec.config.arch == "decoder":  # The router of a single expert has nothing to choose.
        return [name for name in unread if not (model_type == "minimax" and name.endswith(".gate.weight"))]
    table = "embed_tokens.weight", "lm_head.weight", "model.shared.weight", *_HEADS.values()
    if model_type == "bert":
        _check_bert_head(source, spec)
    for name in filter(source.unread.__contains__, unread):
        values = source.tensor(name)
        if name.endswith(table):
            own = fetcher(source, model_type, spec)(spec.token_table)
            scale = Scales(spec).of(spec.token_table) if model_type in FOLDED else 1
            if values.shape == own.shape and torch.equal(values / scale, own):
                continue
            raise UserError(
                f"megadeep has no place for the tensor {name} of {source.name}, "
                "as it differs from the token embedding"
            )
        if not values.any():
            continue
        raise UserError(f"megadeep has no place for the tensor {name} of {source.name}")
    return []


def restorable(source: Source, model: dict[str, Any], wanted: dict[str, Any]) -> dict[str, Any]:
    """Returns the original `bias` and `kv_heads` of a folded export, where the weights still allow them.

    Further training elsewhere may have made the zero biases nonzero, or the repeated heads differ.
    """
    layers = [name for name in source.shapes if re.search(r"\.layers?\.", name)]
    of_norms = [name for name in source.shapes if re.search("norm", name, re.IGNORECASE)]
    restored = {}
    if not wanted["bias"] and not any(
        source.tensor(n).any() for n in {*layers, *of_norms} if n.endswith(".bias")
    ):
        restored["bias"] = False
    if (heads := wanted["kv_heads"]) and model["heads"] == wanted["heads"]:
        keys = (source.tensor(name) for name in layers if re.search(r"\.([kv]_proj|key|value)\.", name))
        grouped = (each.view(heads, model["heads"] // heads, -1) for each in keys)
        if all((each == each[:, :1]).all() for each in grouped):
            restored["kv_heads"] = heads
    return restored


def _renamed(source: Source, model_type: str, config: ModelConfig, tensor: TensorSpec) -> Tensor:
    if tensor.role == "balance" and model_type != "megadeep":
        return torch.zeros(tensor.shape)
    name, fused = names.renamed(model_type, tensor, config.layers), names.fused(tensor)
    if source.find(name) or tensor.role not in ("router", "gate", "up", "down") or not source.find(fused):
        values = source.tensor(name)
    else:
        values = source.tensor(fused, None if tensor.role == "router" else tensor.expert or 0)
        if tensor.role in ("gate", "up"):
            values = values.tensor_split(2)[tensor.role == "up"]
    factor = gate_factor(config, model_type, tensor)
    return values if factor == 1 else values / factor


def _from_gpt2(source: Source, tensor: TensorSpec) -> Tensor:
    key, kind = names.Module.of(tensor).key, names.suffix(tensor)
    if tensor.role == "head":
        return source.tensor("lm_head.weight")
    if tensor.layer is None:
        return source.tensor(f"transformer.{_GPT2_REST[key]}.{kind}")
    values = source.tensor(f"transformer.h.{tensor.layer}.{_GPT2_LAYER[key]}.{kind}").t()  # It has [in, out].
    return values.chunk(3)["qkv".index(tensor.role)] if tensor.role in ("q", "k", "v") else values


def _unfolded(source: Source, spec: ModelSpec, scales: Scales, tensor: TensorSpec) -> Tensor:
    config, module, kind = spec.config, names.Module.of(tensor), names.suffix(tensor)
    if config.arch == "encoder" and module == bert_last_norm(config):
        gain = bert_head(spec).gain if kind == "weight" else 1
        return source.tensor(f"{names.BERT_HEAD_NORM}.{kind}") / gain
    values = source.tensor(f"{names.hf_module(config.arch, module)}.{kind}")
    if tensor.role == "positions":
        values = values[names.POSITION_OFFSET[config.arch] :]
    elif tensor.role in ("k", "v") and config.key_heads < config.heads:
        grouped = values.view(config.key_heads, config.heads // config.key_heads, -1)
        values = grouped[:, 0].reshape(tensor.shape)
    return values / scales.of(tensor)


def _check_bert_head(source: Source, spec: ModelSpec) -> None:
    """Ours has no dense layer, so only the head that an export makes up can be taken off again."""
    config = spec.config
    last_norm = names.hf_module("encoder", bert_last_norm(config))
    made_up = {f"{last_norm}.weight": 1, f"{names.BERT_HEAD_DENSE}.bias": bert_shift(config)}
    for name, value in (made_up | {f"{names.BERT_HEAD_DENSE}.weight": torch.eye(config.hidden)}).items():
        if not (source.tensor(name) == value).all():
            raise UserError(f"megadeep cannot express BERT's own head, as {name} of {source.name} has it")
