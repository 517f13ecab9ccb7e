"""What one rank builds: its stage's layers, split over its tensor group."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from megadeep.model.context import Context, Memory
from megadeep.model.cuts import StagePlan
from megadeep.model.spec import ModelSpec, Runtime
from megadeep.model.stack import StackPart
from megadeep.parallel.shard import Treatment
from megadeep.parallel.vocabulary import VocabularyTable
from megadeep.rules import StackName


class Inputs(NamedTuple):
    """A micro-batch, as every stage sees it."""

    tokens: Tensor  # [batch, length]: the input of the only stack, or of the decoder
    source: Tensor | None = None  # the encoder's input in an encoder-decoder
    sample_keys: Tensor | None = None  # [batch]: dropout's keys; None switches it off


MicroBatch = tuple[Inputs, Tensor]  # with its targets, negative where a token is not counted


class Stage(nn.Module):
    def __init__(self, spec: ModelSpec, plan: StagePlan, runtime: Runtime) -> None:
        super().__init__()
        self.spec, self.plan, self.runtime = spec, plan, runtime
        self.signal_sums: dict[StackName, Tensor] | None = None  # set during a monitored step
        config = spec.config

        def table(name: str, treatment: Treatment) -> VocabularyTable:
            shape = (spec.vocabulary.size, config.hidden)
            return VocabularyTable(name, shape, config.embedding_std, treatment, runtime.group)

        self.tokens = self.untied_head = None
        if plan.holds_tokens(config.tie_embeddings):
            # It stays fp32: it starts the stream, and a frequent token's gradient is a long sum.
            self.tokens = table(
                "embed.tokens.weight", Treatment(split=True, decay=True, shared_by_stages=True)
            )
        self.stacks = nn.ModuleDict(
            {depth.stack: StackPart(depth, layers, spec, runtime) for depth, layers in plan.layers.items()}
        )
        if plan.last and not config.tie_embeddings:
            self.untied_head = table("head.weight", Treatment(split=True, decay=True, low_precision=True))

    @property
    def head(self) -> VocabularyTable:
        table = self.untied_head or self.tokens
        assert self.plan.last and table is not None
        return table

    def block(self, stack: StackName, layer: int) -> nn.Module:
        return self.get_submodule(f"stacks.{stack}.layers.{layer}")

    def forward(self, inputs: Inputs, received: Tensor | None = None) -> Tensor:
        """What goes on to the next stage; on the last one, this rank's share of the logits."""
        if inputs.source is None:
            (depth,) = self.plan.layers
            x = self._run(depth.stack, inputs.tokens, inputs, received)
        else:
            x = self._run_pair(inputs.source, inputs, received)
        return self.head.logits(self.runtime.for_products(x)) if self.plan.last else x

    def _run_pair(self, source: Tensor, inputs: Inputs, received: Tensor | None) -> Tensor:
        """Between decoder stages, the encoder's output travels behind the stream in one tensor."""
        encoded = self._run("encoder", source, inputs, received) if "encoder" in self.stacks else received
        assert encoded is not None
        if "decoder" not in self.stacks:
            return encoded
        x = None
        if self.stacks["decoder"].entry is None:
            x, encoded = encoded.tensor_split([inputs.tokens.shape[1]], dim=1)
        x = self._run(
            "decoder", inputs.tokens, inputs, x, Memory.of(encoded, source, self.spec, self.runtime)
        )
        return x if self.plan.last else torch.cat([x, encoded], dim=1)

    def _run(
        self, stack: StackName, tokens: Tensor, inputs: Inputs, x: Tensor | None, memory: Memory | None = None
    ) -> Tensor:
        if x is None:
            assert self.tokens is not None
            x = self.tokens.embed(tokens)
        sums = None if self.signal_sums is None else self.signal_sums[stack]
        context = Context(stack, tokens, inputs.sample_keys, memory, self.spec, self.runtime, sums)
        return self.stacks[stack](x, context)
