"""What one rank builds: its stage's layers, split over its tensor group."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from megadeep.errors import UserError
from megadeep.model.cache import Cache
from megadeep.model.context import Context, EncoderOutput
from megadeep.model.cuts import StagePlan
from megadeep.model.documents import document_slots, token_ids, unpadded
from megadeep.model.own.losses import AddedLosses
from megadeep.model.own.modules import OwnModule
from megadeep.model.runtime import Runtime
from megadeep.model.signals import Recorder
from megadeep.model.spec import ModelSpec
from megadeep.model.stack import StackPart, shaped_rows
from megadeep.model.watcher import LayerWatcher
from megadeep.ops.deferral import Deferral
from megadeep.parallel.shard import Shard, Slot, slots_of
from megadeep.parallel.vocabulary import VocabularyTable
from megadeep.rules import StackName


class Inputs(NamedTuple):
    """A micro-batch, as every stage sees it."""

    tokens: Tensor  # [batch, length]: the input of the only stack, or of the decoder
    source: Tensor | None = None  # the encoder's input in an encoder-decoder
    sample_keys: Tensor | None = None  # [batch]: dropout's keys; None switches it off
    lengths: Tensor | None = None  # [batch]: in training, the `tokens` up to the last one that has a target

    def of(self, stack: StackName) -> Tensor:
        """The tokens that a stack reads."""
        return self.source if stack == "encoder" and self.source is not None else self.tokens

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(self.tokens.to(device), *(None if x is None else x.to(device) for x in self[1:]))


MicroBatch = tuple[Inputs, Tensor]  # with its targets, negative where a token is not counted


class Stage(nn.Module):
    """A rank's layers, with the embedding and the head where they fall to it. It allocates no weights."""

    def __init__(self, spec: ModelSpec, plans: list[StagePlan], runtime: Runtime) -> None:
        """`plans` has one for each of the rank's chunks, in the order in which a micro-batch visits them."""
        super().__init__()
        self.spec, self.plans, self.runtime = spec, plans, runtime
        self.signal_sums: dict[StackName, Tensor] | None = None  # set during a monitored step
        self.document_slots: int | None = None  # set during a step: the size of attention's offsets
        self.replay: Callable[..., Tensor] | None = None  # set in a step where CUDA graphs play `run_part`
        self.deferral = Deferral()  # of the weights' gradients
        self.added_losses: AddedLosses | None = None  # set for training, if a layer may add any
        self.tokens = self.untied_head = None
        if any(plan.holds_tokens(spec.config.tie_embeddings) for plan in plans):
            self.tokens = VocabularyTable(spec.token_table, runtime.group, runtime.backend)
        self.parts = nn.ModuleDict(
            {
                _part_name(depth.stack, chunk): StackPart(depth, layers, spec, runtime)
                for chunk, plan in enumerate(plans)
                for depth, layers in plan.layers.items()
            }
        )
        if plans[-1].last and spec.head is not None:
            self.untied_head = VocabularyTable(spec.head, runtime.group, runtime.backend)

    @property
    def head(self) -> VocabularyTable:
        table = self.untied_head or self.tokens
        assert self.plans[-1].last and table is not None
        return table

    def held_targets(self, targets: Tensor) -> Tensor:
        """A micro-batch's targets, for the rows that this rank's head scores."""
        return self.runtime.context_group.held(targets.flatten(), -1)

    def connect_context(self, shape: tuple[int, int]) -> None:
        """Makes each transfer between context ranks once, on zeros, for micro-batches of this shape."""
        runtime, config = self.runtime, self.spec.config
        group, heads, device = runtime.context_group, runtime.heads(config), runtime.backend.device
        if group.size == 1:
            return
        special = self.spec.vocabulary.end_id, self.spec.vocabulary.pad_id
        tokens = torch.full(shape, min({0, 1, 2}.difference(special)), device=device)
        width = (heads.queries + 2 * heads.keys) * heads.width
        qkv = torch.zeros(group.rows(tokens.numel()), width, dtype=runtime.dtype, device=device)
        context = Context.of(config.stacks[0].stack, tokens, None, None, self.spec, runtime)
        for route in context.routes.values():
            with torch.enable_grad():
                out = route.attend(qkv.requires_grad_(), heads, runtime.backend)
                out.backward(torch.zeros_like(out))
        if config.experts:
            group.sum(torch.zeros(shape[0], config.experts.count, device=device))

    def initialise(self, seed: int, weights: Sequence[tuple[Shard, Tensor]]) -> None:
        """Writes the initial values of any spans of this stage's tensors into their flat memory."""
        for shard, out in weights:
            shard.write_initial_values(seed, out, self.runtime.backend.device)
        by_name = {shard.name: (shard.span, out) for shard, out in weights}
        for layer in (module for module in self.modules() if isinstance(module, OwnModule)):
            for name, values in layer.initial_values(seed).items():
                if name in by_name:
                    span, out = by_name[name]
                    out.copy_(values[span.start : span.stop])

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Eval mode for users' layers, after which each module has the mode that it had. Ours have none."""
        modes = {module: module.training for module in self.modules()} if self.spec.config.own_classes else {}
        for module in modes:
            module.training = False
        try:
            yield
        finally:
            for module, training in modes.items():
                module.training = training

    def refuse_changed_requires_grad(self, culprit: str) -> None:
        """The buffers are laid out for the tensors that train, so nothing may freeze or thaw one later."""
        changed = [slot for slot, parameter, trains in self._bound if parameter.requires_grad != trains]
        for slot in changed:
            getattr(slot.module, slot.attribute).requires_grad = slot.trains
        if changed:
            raise UserError(
                f"{culprit} has set requires_grad={not changed[0].trains} on {changed[0].shards[0].name}, "
                "which cannot change while the model trains. Name the frozen tensors in train.freeze; a "
                "phase or a resume may change that"
            )

    @cached_property
    def _bound(self) -> list[tuple[Slot, Tensor, bool]]:
        return [(slot, getattr(slot.module, slot.attribute), slot.trains) for slot in slots_of(self)]

    def watch(self, watcher: LayerWatcher | None) -> None:
        for part in self.parts.values():
            assert isinstance(part, StackPart)
            part.watcher = watcher

    @contextmanager
    def expecting(self, batches: Sequence[MicroBatch]) -> Iterator[None]:
        """Counts a step's documents while they are on the host, so that no pass waits for the device."""
        if batches and not self.spec.config.attend_across_documents:
            self.document_slots = document_slots((inputs.tokens for inputs, _ in batches), self.spec)
        try:
            yield
        finally:
            self.document_slots = None

    def part(self, stack: StackName, chunk: int) -> StackPart:
        return cast(StackPart, self.parts[_part_name(stack, chunk)])

    def blocks(self) -> dict[tuple[StackName, int], nn.Module]:
        """Returns this rank's layers, by stack and global layer number."""
        return {
            (depth.stack, layer): self.get_submodule(f"parts.{_part_name(depth.stack, chunk)}.layers.{layer}")
            for chunk, plan in enumerate(self.plans)
            for depth, layers in plan.layers.items()
            for layer in layers
        }

    def allow_deferral(self, wholly: bool = False) -> None:
        """Sends the layers' weight gradients through `deferral`, once the parameters are bound.

        A recomputed layer would hold what recomputation is there to free, and so would the head its logits.
        """
        for (_, number), block in self.blocks().items():
            if self.defers(number, block, wholly):
                for parameter in block.parameters():
                    parameter.deferral = self.deferral  # type: ignore[attr-defined]

    def defers(self, number: int, block: nn.Module, wholly: bool) -> bool:
        """Whether a layer can put off gradients of its matrices or, with `wholly`, all of them."""
        if block.compiles or self.runtime.recomputes(number):
            return False
        if not wholly:
            return True
        own = (slot for part in block.modules() if isinstance(part, OwnModule) for slot in part.slots)
        by_autograd = any(slot.shards[0].tensor.can_be_pooled for slot in own)
        return self.runtime.backend.fuses_accumulation() and not by_autograd

    def forward(
        self, inputs: Inputs, received: Tensor | None = None, chunk: int = 0, cache: Cache | None = None
    ) -> Tensor:
        """What goes on to the next stage or, from the last one, to `head`: a row for each token."""
        plan = self.plans[chunk]
        if inputs.source is None:
            (depth,) = plan.layers
            x = self._run(depth.stack, chunk, received, None, inputs, cache)
        else:
            x = self._run_pair(inputs, received, chunk, cache)
        return self.runtime.for_gemms(shaped_rows(x, (self.spec.config.stream_width,))) if plan.last else x

    def _run_pair(self, inputs: Inputs, received: Tensor | None, chunk: int, cache: Cache | None) -> Tensor:
        """Between decoder stages, the encoder's output travels behind the stream in one tensor."""
        plan = self.plans[chunk]
        starts = {depth.stack: layers.start for depth, layers in plan.layers.items()}
        encoded, x = received, None
        if "encoder" in starts:
            encode = partial(self._run, "encoder", chunk, received, None, inputs)
            encoded = encode() if cache is None else cache.once(self, encode)
        assert encoded is not None
        if "decoder" not in starts:
            return encoded
        if starts["decoder"]:
            x, encoded = encoded.tensor_split([-len(self.runtime.group.held(inputs.tokens.flatten()))])
        x = self._run("decoder", chunk, x, encoded, inputs, cache)
        return x if plan.last else torch.cat([x, encoded])

    def _run(
        self,
        stack: StackName,
        chunk: int,
        x: Tensor | None,
        encoded: Tensor | None,
        inputs: Inputs,
        cache: Cache | None = None,
    ) -> Tensor:
        if x is None:
            assert self.tokens is not None
            ids = token_ids(inputs.of(stack), self.spec)
            ids = ids[:, 0 if cache is None else cache.length :].flatten()
            x = self.tokens.embed(self.runtime.context_group.held(ids))
            x = shaped_rows(x, (self.spec.config.hidden,))
        if self.replay is not None:
            return self.replay(stack, chunk, x, encoded, inputs)
        return self.run_part(stack, chunk, x, encoded, inputs, cache)

    def run_part(
        self,
        stack: StackName,
        chunk: int,
        x: Tensor,
        encoded: Tensor | None,
        inputs: Inputs,
        cache: Cache | None = None,
    ) -> Tensor:
        """The stream, [held tokens, hidden], through a chunk's layers of one stack."""
        tokens, memory = inputs.of(stack), None
        if encoded is not None:
            memory = EncoderOutput.of(encoded, inputs.of("encoder"), self.spec, self.runtime)
        keys, slots = inputs.sample_keys, self.document_slots
        context = Context.of(stack, tokens, keys, memory, self.spec, self.runtime, cache, slots)
        if self.added_losses is not None and torch.is_grad_enabled():
            context = context._replace(added_losses=self.added_losses)
        if self.spec.config.experts and inputs.lengths is not None and torch.is_grad_enabled():
            context = context._replace(unpadded=unpadded(stack, tokens, inputs.lengths, self.spec))
        if self.signal_sums is not None:
            pad_id = self.spec.vocabulary.pad_id
            ids = token_ids(tokens, self.spec).flatten()
            real = self.runtime.held(ids != (-1 if pad_id is None else pad_id))
            context = context._replace(recorder=Recorder(self.signal_sums[stack], real))
        return self.part(stack, chunk)(x.contiguous(), context)


def _part_name(stack: StackName, chunk: int) -> str:
    return f"{stack}_{chunk}" if chunk else stack
