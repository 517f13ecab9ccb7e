"""The floating-point operations that a batch needs, from which MFU follows."""

from collections.abc import Sequence

import torch

from megadeep.description.sublayer import scores_in
from megadeep.model.cuts import frozen_flops, frozen_stack_flops, head_flops, model_flops
from megadeep.model.documents import document_numbers, labelled_lengths, unpadded
from megadeep.model.spec import ModelSpec
from megadeep.model.stage import MicroBatch


class TrainingFlops:
    """Counts those of the forward and backward passes. Padding and scores between documents do not count."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._head = 3 * head_flops(spec) - frozen_flops([spec.head or spec.token_table])
        self._frozen = {depth: frozen_stack_flops(spec, depth) for depth in spec.config.stacks}

    def of(self, batches: Sequence[MicroBatch]) -> int:
        spec, config = self.spec, self.spec.config
        if config.arch == "decoder" and config.attend_across_documents:  # Its rows are full, and all alike.
            layers = 3 * (model_flops(spec) - head_flops(spec)) - sum(self._frozen.values())
            return (layers + self._head) * sum(targets.numel() for _, targets in batches)
        targets = torch.cat([targets for _, targets in batches])
        flops, sources = 0, targets.new_zeros(len(targets))
        for depth in config.stacks:
            tokens = torch.cat([inputs.of(depth.stack) for inputs, _ in batches])
            real = unpadded(depth.stack, tokens, labelled_lengths(targets), spec)
            lengths = real.sum(dim=1)
            documents = (
                lengths if config.attend_across_documents else document_numbers(tokens, spec)[real].bincount()
            )
            count, across = int(lengths.sum()), (int(sources.sum()), int(sources @ lengths))
            sizes = documents.tolist()
            scores = {
                window: sum(scores_in(size, window) for size in sizes) for window in {None, config.window}
            }
            for numbers, layer in spec.layers(depth):
                counts = count, scores[layer.window], *across
                flops += 3 * len(numbers) * layer.flops.total(*counts, causal=depth.stack == "decoder")
            flops, sources = flops - count * self._frozen[depth], lengths
        return flops + count * self._head
