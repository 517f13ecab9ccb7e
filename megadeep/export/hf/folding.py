"""Says how to compute each Hugging Face tensor from one of the checkpoint's tensors.

A norm ignores the scale of its input, but for eps. So the exported stream is ours times a factor, which
absorbs α, and the difference between our eps and the one that OPT and BART have built in.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.checkpoint.reader import Checkpoint
from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.export.hf import names
from megadeep.model.spec import ModelSpec
from megadeep.parallel.shard import Shard

BUILT_IN_EPS = 1e-5
_GELU_IS_LINEAR_FROM = 6
_WITHOUT_EMBED_NORM = ("llama", "mistral", "ministral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "olmoe")


class Recipe(NamedTuple):
    shape: tuple[int, ...]
    make: Callable[[], Tensor]


def exported_eps(config: ModelConfig) -> float:
    return config.eps if config.arch == "encoder" else BUILT_IN_EPS


def folds_embed_norm(config: ModelConfig, model_type: str) -> bool:
    """Whether the embeddings are exported normalised, which unties them from the head."""
    return config.has_embed_norm and model_type in _WITHOUT_EMBED_NORM


def is_lacking_in_qwen2(tensor: TensorSpec) -> bool:
    return tensor.kind == "bias" and tensor.role not in ("q", "k", "v")


def gate_factor(config: ModelConfig, model_type: str, tensor: TensorSpec) -> float:
    """No stock class scales its gates, so the experts' `down` matrices take that factor."""
    if config.experts is None or model_type == "megadeep" or tensor.expert is None or tensor.role != "down":
        return 1.0
    return config.experts.gate_scale


def renamed(checkpoint: Checkpoint, model_type: str) -> dict[str, Recipe]:
    """Returns the tensors for a class that computes what our model does, so that only the names change."""
    spec = checkpoint.manifest.spec
    config = spec.config
    ours = {
        tensor: _scaled(checkpoint, tensor, gate_factor(config, model_type, tensor))
        for tensor in spec.tensors()
        if tensor.role != "balance" or model_type == "megadeep"  # For a stock class it is zero.
        if not (model_type == "qwen2" and is_lacking_in_qwen2(tensor))
    }
    if folds_embed_norm(config, model_type):  # With rotary positions, its result depends on the token alone.
        table, gain = ours[spec.token_table], ours.pop(spec.entry_tensors(config.stacks[0])[0])
        ours.setdefault(spec.head or TensorSpec("head.weight", table.shape, "head"), table)
        ours[spec.token_table] = table._replace(
            make=lambda: F.rms_norm(table.make(), gain.shape, gain.make(), config.eps)
        )
    found = {names.renamed(model_type, tensor, config.layers): recipe for tensor, recipe in ours.items()}
    # A dense model's routers each have one expert to choose.
    routers = range(config.layers) if model_type == "minimax" and config.experts is None else ()
    return found | {names.ROUTER.format(layer): _filled((1, config.hidden), 0) for layer in routers}


def folded(checkpoint: Checkpoint) -> dict[str, Recipe]:
    spec = checkpoint.manifest.spec
    config, scales = spec.config, Scales(spec)
    found = {}
    for tensor in spec.tensors():
        recipe = _scaled(checkpoint, tensor, scales.of(tensor))
        if tensor.role == "positions":
            recipe = _with_rows_before(recipe, names.POSITION_OFFSET[config.arch])
        elif tensor.role in ("k", "v"):
            recipe = _one_for_each_query_head(recipe, config)
        module = names.hf_module(config.arch, names.Module.of(tensor))
        found[f"{module}.{names.suffix(tensor)}"] = recipe
        if not config.bias and (tensor.layer is not None or tensor.kind == "gain"):
            found[f"{module}.bias"] = _filled(recipe.shape[:1], 0)
    if config.arch == "encoder":
        return found | _bert_extras(checkpoint, spec)
    if config.arch == "encoder-decoder" and not config.tie_embeddings:  # BART unties all of them at once.
        found |= {f"model.{d.stack}.embed_tokens.weight": found["model.shared.weight"] for d in config.stacks}
    return found


class Scales:
    """The factors by which an export multiplies our tensors, to fold α and eps into them."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.config = spec, (config := spec.config)
        self.depths = {str(depth.stack): depth for depth in config.stacks}
        self.for_eps = math.sqrt(exported_eps(config) / config.eps)

    def of(self, tensor: TensorSpec) -> float:
        role, stack = tensor.role, str(tensor.stack)
        if role == "head":
            return 1.0
        if role in ("tokens", "positions"):
            return self._embeddings
        if tensor.layer is None:
            return self._stream(stack, 0) if role == "embed_norm" else self._output(stack)
        order = [each.branch.name for each in self.spec.layer(self.depths[stack], tensor.layer).sublayers]
        sublayer = tensor.layer * len(order) + order.index(str(tensor.sublayer))
        if role in ("out", "down"):
            return self._sum(stack, sublayer)
        if self.spec.rule.input_norm:
            return 1.0
        if role == "stream_norm":
            last = sublayer == self.depths[stack].sublayers - 1
            return self._output(stack) if last else self._stream(stack, sublayer + 1)
        reads_stream = tensor.kind == "matrix" and not (tensor.sublayer == "cross" and role in ("k", "v"))
        return 1 / self._stream(stack, sublayer) if reads_stream else 1.0

    def _sum(self, stack: str, sublayer: int) -> float:
        """The factor on what a sublayer's norm reads."""
        before_bert_head = self.config.arch == "encoder" and sublayer == self.depths[stack].sublayers - 1
        return bert_head(self.spec).shrink if before_bert_head else self.for_eps

    def _stream(self, stack: str, sublayer: int) -> float:
        """The factor on what a sublayer reads."""
        return self.spec.constants_of(self.depths[stack]).alpha * self._sum(stack, sublayer)

    @property
    def _embeddings(self) -> float:
        return self._stream("decoder", 0) if self.config.arch == "decoder" else self.for_eps

    def _output(self, stack: str) -> float:
        meets_tied_head = self.config.tie_embeddings and stack == self.config.stacks[-1].stack
        return 1 / self._embeddings if meets_tied_head else 1.0


class BertHead(NamedTuple):
    shrink: float  # on the last sublayer's sum
    gain: float  # on the weight of the head's norm


def bert_head(spec: ModelSpec) -> BertHead:
    """Returns the factors that make BERT's two last norms act like our one.

    BERT's head normalises a second time, which all but cancels eps.

    At the usual eps a gain makes up for that. At a larger one the last sum shrinks until the two norms
    together are exactly ours, though that sublayer's weights are then awkward to fine-tune.
    """
    eps, alpha = spec.config.eps, spec.constants_of(spec.config.stacks[0]).alpha
    if eps <= BUILT_IN_EPS * min(1, alpha**2):
        return BertHead(1.0, math.sqrt((1 + eps) / (1 + eps / alpha**2)))
    return BertHead(math.sqrt(eps / (1 + eps)), math.sqrt(1 + eps))


def bert_last_norm(config: ModelConfig) -> names.Module:
    return names.Module("stream_norm", "encoder", config.layers - 1, "ffn")


def bert_shift(config: ModelConfig) -> int:
    return 8 * math.ceil((_GELU_IS_LINEAR_FROM + math.sqrt(config.hidden)) / 8)  # whole in bf16 too


def _bert_extras(checkpoint: Checkpoint, spec: ModelSpec) -> dict[str, Recipe]:
    """Makes up the tensors that BERT has and we lack.

    Its head is a dense layer, an activation and a norm. A large bias keeps the activation linear, and the
    norm removes that bias again.
    """
    config = spec.config
    hidden, ids = (config.hidden,), (spec.vocabulary.size,)
    ours = bert_last_norm(config)
    last_norm = names.hf_module("encoder", ours)
    tensors = spec.layer_tensors(config.stacks[0], config.layers - 1)
    gain, *bias = (tensor for tensor in tensors if names.Module.of(tensor) == ours)
    biases = ["cls.predictions.bias", *["cls.predictions.decoder.bias"] * (not config.tie_embeddings)]
    norm_bias = _scaled(checkpoint, bias[0], 1) if bias else _filled(hidden, 0)
    return dict.fromkeys(biases, _filled(ids, 0)) | {
        f"{names.BERT_TYPES}.weight": _filled((2, config.hidden), 0),
        f"{last_norm}.weight": _filled(hidden, 1),
        f"{last_norm}.bias": _filled(hidden, 0),
        f"{names.BERT_HEAD_DENSE}.weight": Recipe(2 * hidden, partial(torch.eye, config.hidden)),
        f"{names.BERT_HEAD_DENSE}.bias": _filled(hidden, bert_shift(config)),
        f"{names.BERT_HEAD_NORM}.weight": _scaled(checkpoint, gain, bert_head(spec).gain),
        f"{names.BERT_HEAD_NORM}.bias": norm_bias,
    }


def _scaled(checkpoint: Checkpoint, tensor: TensorSpec, factor: float) -> Recipe:
    checkpoint.record_of(Shard.of(tensor))
    return Recipe(tensor.shape, lambda: checkpoint.whole_tensor(tensor.name).mul_(factor))


def _filled(shape: tuple[int, ...], value: float) -> Recipe:
    return Recipe(shape, lambda: torch.full(shape, float(value)))


def _with_rows_before(recipe: Recipe, rows: int) -> Recipe:
    return Recipe((recipe.shape[0] + rows, recipe.shape[1]), lambda: F.pad(recipe.make(), (0, 0, rows, 0)))


def _one_for_each_query_head(recipe: Recipe, config: ModelConfig) -> Recipe:
    shape, copies = (config.hidden, *recipe.shape[1:]), config.heads // config.key_heads
    return Recipe(shape, lambda: recipe.make().view(config.key_heads, -1).repeat(1, copies).view(shape))
