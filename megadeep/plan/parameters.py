"""Exact parameter counts, without building a model."""

from collections import Counter
from typing import NamedTuple

from megadeep.model.cuts import StagePlan
from megadeep.model.spec import ModelSpec
from megadeep.rules import Depth


class Parameters(NamedTuple):
    """On the fullest rank of a tensor group."""

    in_gemms: int  # these take the GEMMs' dtype
    in_fp32: int

    @property
    def total(self) -> int:
        return self.in_gemms + self.in_fp32


def parameter_count(spec: ModelSpec) -> int:
    whole = StagePlan({depth: range(depth.layers) for depth in spec.config.stacks}, last=True)
    return held_parameters(spec, [whole], tensor=1).total


def held_parameters(spec: ModelSpec, plans: list[StagePlan], tensor: int) -> Parameters:
    config, rule = spec.config, spec.rule
    norm = config.hidden * (1 + config.norm_bias)
    table = -(-spec.vocabulary.size // tensor) * config.hidden
    in_gemms = table * (plans[-1].last and not config.tie_embeddings)
    in_fp32 = table * any(plan.holds_tokens(config.tie_embeddings) for plan in plans)
    for depth, layers in (part for plan in plans for part in plan.layers.items()):
        in_gemms += len(layers) * layer_matrices(spec, depth, tensor)
        per_sublayer = config.hidden * config.bias + norm * (rule.input_norm + (rule.stream_norm is not None))
        in_fp32 += len(layers) * depth.sublayers // depth.layers * per_sublayer
        head_norms = 2 * config.qk_norm * (1 + depth.has_cross_attention)
        in_fp32 += len(layers) * head_norms * config.head_width * (1 + config.norm_bias)
        if layers.start == 0:
            in_fp32 += spec.context * config.hidden * (config.positions == "learned")
            in_fp32 += norm * (config.has_embed_norm - rule.gentle_first_layer)
        in_fp32 += norm * (layers.stop == depth.layers and rule.final_norm)
    return Parameters(in_gemms, in_fp32)


def layer_matrices(spec: ModelSpec, depth: Depth, tensor: int) -> int:
    """With the biases of the projections that read the stream."""
    config, hidden = spec.config, spec.config.hidden
    qkv, inner = (
        config.attention_width + 2 * config.key_heads * config.head_width,
        -(-config.ffn_width // tensor),
    )
    attention = (qkv * (hidden + config.bias) + hidden * config.attention_width) // tensor
    feed_forward = inner * ((hidden + config.bias) * (2 if config.activation == "swiglu" else 1) + hidden)
    return attention * (2 if depth.has_cross_attention else 1) + feed_forward


def muon_parameters(spec: ModelSpec, plans: list[StagePlan]) -> int:
    """Of a whole tensor group."""
    return sum(count * short * long for (short, long), count in muon_matrices(spec, plans).items())


def muon_matrices(spec: ModelSpec, plans: list[StagePlan]) -> Counter[tuple[int, int]]:
    """The stages' whole logical matrices, counted by their shorter and their longer side."""
    config, found = spec.config, Counter[tuple[int, int]]()
    attention = [config.attention_width, config.key_heads * config.head_width] * 2
    feed_forward = [config.ffn_width] * (3 if config.activation == "swiglu" else 2)
    for depth, layers in (part for plan in plans for part in plan.layers.items()):
        for side in attention * (1 + depth.has_cross_attention) + feed_forward:
            found[min(side, config.hidden), max(side, config.hidden)] += len(layers)
    return found
