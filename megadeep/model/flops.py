"""The floating-point operations that a batch needs, from which MFU follows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from megadeep.model.cuts import head_flops, layer_flops, model_flops
from megadeep.model.documents import document_numbers
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import MicroBatch


def training_flops(spec: ModelSpec, batches: Sequence[MicroBatch]) -> int:
    """Of the forward and backward passes, without padding, and with no score between separate documents."""
    config = spec.config
    if config.arch == "decoder" and config.attend_across_documents:  # Its rows are full, and all alike.
        return 3 * model_flops(spec) * sum(targets.numel() for _, targets in batches)
    targets = torch.cat([targets for _, targets in batches])
    per_score, without_scores = 4 * config.attention_width, replace(spec, seq_len=0)
    flops, sources = 0, targets.new_zeros(len(targets))
    for depth in config.stacks:
        tokens = torch.cat([inputs.of(depth.stack) for inputs, _ in batches])
        real = _unpadded(tokens, spec) if depth.stack == "encoder" else _up_to_the_last_target(targets)
        lengths = real.sum(dim=1)
        documents = (
            lengths if config.attend_across_documents else document_numbers(tokens, spec)[real].bincount()
        )
        count, scores = int(lengths.sum()), per_score * int(documents.square().sum())
        layer = count * layer_flops(without_scores, depth) + scores // (2 if depth.stack == "decoder" else 1)
        if depth.has_cross_attention:  # Its keys and values are made from the source's tokens.
            keys_and_values = 4 * config.hidden * config.key_heads * config.head_width
            layer += keys_and_values * (int(sources.sum()) - count) + per_score * int(sources @ lengths)
        flops, sources = flops + depth.layers * layer, lengths
    return 3 * (flops + count * head_flops(spec))


def _unpadded(tokens: Tensor, spec: ModelSpec) -> Tensor:
    pad_id = spec.vocabulary.pad_id
    return torch.ones_like(tokens, dtype=torch.bool) if pad_id is None else tokens != pad_id


def _up_to_the_last_target(targets: Tensor) -> Tensor:
    """A decoder's padding may be any id. It is what follows the last token with a loss."""
    return (targets >= 0).flip(1).cumsum(dim=1).flip(1) > 0
