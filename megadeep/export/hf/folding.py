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
from megadeep.export.hf import names
from megadeep.model.spec import ModelSpec
from megadeep.rules import RULES

BUILT_IN_EPS = 1e-5
_GELU_IS_LINEAR_FROM = 6


class Recipe(NamedTuple):
    shape: tuple[int, ...]
    make: Callable[[], Tensor]


def exported_eps(config: ModelConfig) -> float:
    return config.eps if config.arch == "encoder" else BUILT_IN_EPS


def folds_embed_norm(config: ModelConfig, model_type: str) -> bool:
    """Whether the embeddings are exported normalised, which unties them from the head."""
    return config.has_embed_norm and model_type in ("llama", "qwen3")


def renamed(checkpoint: Checkpoint, model_type: str) -> dict[str, Recipe]:
    """Returns the tensors for a class that computes what our model does, so that only the names change."""
    config = checkpoint.manifest.spec.config
    ours = {name: _scaled(checkpoint, name, 1) for name in checkpoint.manifest.tensors}
    if folds_embed_norm(config, model_type):  # With rotary positions, its result depends on the token alone.
        table, gain = ours["embed.tokens.weight"], ours.pop("decoder.embed_norm.weight")
        ours.setdefault("head.weight", table)
        ours["embed.tokens.weight"] = table._replace(
            make=lambda: F.rms_norm(table.make(), gain.shape, gain.make(), config.eps)
        )
    found = {names.renamed(model_type, name, config.layers): recipe for name, recipe in ours.items()}
    routers = range(config.layers) if model_type == "minimax" else ()  # Each has one expert to choose.
    return found | {names.ROUTER.format(layer): _filled((1, config.hidden), 0) for layer in routers}


def folded(checkpoint: Checkpoint) -> dict[str, Recipe]:
    spec = checkpoint.manifest.spec
    config, scales = spec.config, Scales(spec)
    found = {}
    for name in checkpoint.manifest.tensors:
        module, _, kind = name.rpartition(".")
        recipe = _scaled(checkpoint, name, scales.of(module, kind))
        if module.endswith(".positions"):
            recipe = _with_rows_before(recipe, names.POSITION_OFFSET[config.arch])
        elif module.endswith((".k", ".v")):
            recipe = _one_for_each_query_head(recipe, config)
        found[f"{names.hf_module(config.arch, module)}.{kind}"] = recipe
        if not config.bias and (".layers." in module or module.endswith("_norm")):
            found[f"{names.hf_module(config.arch, module)}.bias"] = _filled(recipe.shape[:1], 0)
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

    def of(self, module: str, kind: str) -> float:
        config, (stack, *path) = self.config, module.split(".")
        if module == "head":
            return 1.0
        if module == "embed.tokens" or path == ["positions"]:
            return self._embeddings
        if path == ["embed_norm"]:
            return self._stream(stack, 0)
        if path == ["final_norm"]:
            return self._output(stack)
        role, part = path[2].removesuffix("_norm"), path[-1]
        roles = ["attn", "cross", "ffn"] if self.depths[stack].has_cross_attention else ["attn", "ffn"]
        sublayer = int(path[1]) * len(roles) + roles.index(role)
        if part in ("out", "down"):
            return self._sum(stack, sublayer)
        if RULES[config.residual].input_norm:
            return 1.0
        if part.endswith("_norm"):
            last = sublayer == self.depths[stack].sublayers - 1
            return self._output(stack) if last else self._stream(stack, sublayer + 1)
        reads_stream = kind == "weight" and (role, part) not in (("cross", "k"), ("cross", "v"))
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


def bert_shift(config: ModelConfig) -> int:
    return 8 * math.ceil((_GELU_IS_LINEAR_FROM + math.sqrt(config.hidden)) / 8)  # whole in bf16 too


def _bert_extras(checkpoint: Checkpoint, spec: ModelSpec) -> dict[str, Recipe]:
    """Makes up the tensors that BERT has and we lack.

    Its head is a dense layer, an activation and a norm. A large bias keeps the activation linear, and the
    norm removes that bias again.
    """
    config = spec.config
    hidden, ids = (config.hidden,), (spec.vocabulary.size,)
    ours = f"encoder.layers.{config.layers - 1}.ffn_norm"
    last_norm = names.hf_module("encoder", ours)
    biases = ["cls.predictions.bias", *["cls.predictions.decoder.bias"] * (not config.tie_embeddings)]
    norm_bias = _scaled(checkpoint, f"{ours}.bias", 1) if config.bias else _filled(hidden, 0)
    return dict.fromkeys(biases, _filled(ids, 0)) | {
        f"{names.BERT_TYPES}.weight": _filled((2, config.hidden), 0),
        f"{last_norm}.weight": _filled(hidden, 1),
        f"{last_norm}.bias": _filled(hidden, 0),
        f"{names.BERT_HEAD_DENSE}.weight": Recipe(2 * hidden, partial(torch.eye, config.hidden)),
        f"{names.BERT_HEAD_DENSE}.bias": _filled(hidden, bert_shift(config)),
        f"{names.BERT_HEAD_NORM}.weight": _scaled(checkpoint, f"{ours}.weight", bert_head(spec).gain),
        f"{names.BERT_HEAD_NORM}.bias": norm_bias,
    }


def _scaled(checkpoint: Checkpoint, name: str, factor: float) -> Recipe:
    return Recipe(checkpoint.manifest.tensors[name].shape, lambda: checkpoint.whole_tensor(name).mul_(factor))


def _filled(shape: tuple[int, ...], value: float) -> Recipe:
    return Recipe(shape, lambda: torch.full(shape, float(value)))


def _with_rows_before(recipe: Recipe, rows: int) -> Recipe:
    return Recipe((recipe.shape[0] + rows, recipe.shape[1]), lambda: F.pad(recipe.make(), (0, 0, rows, 0)))


def _one_for_each_query_head(recipe: Recipe, config: ModelConfig) -> Recipe:
    shape, copies = (config.hidden, *recipe.shape[1:]), config.heads // config.key_heads
    return Recipe(shape, lambda: recipe.make().view(config.key_heads, -1).repeat(1, copies).view(shape))
