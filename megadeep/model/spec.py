"""The description of a whole model: its layers, and every tensor with its whole name. It needs no torch."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any

from megadeep.config.model import ModelConfig
from megadeep.description.layers import describe_layers, runs_within
from megadeep.description.sublayer import LayerSpec, Site
from megadeep.description.tensors import TensorSpec, norm_tensors
from megadeep.description.traced import Traces
from megadeep.rules import RULES, Constants, Depth, RuleSpec, StackName


@dataclass(frozen=True)
class VocabularySpec:
    size: int
    end_id: int | None = None  # ends a document
    pad_id: int | None = None  # an encoder does not attend to it

    def without_text(self, tokenizer_size: int) -> list[int]:
        """The ids that generation must never choose."""
        padding = [] if self.pad_id is None else [self.pad_id]
        return sorted({*padding, *range(tokenizer_size, self.size)})


@dataclass(frozen=True)
class ModelSpec:
    config: ModelConfig
    vocabulary: VocabularySpec
    seq_len: int
    constants: dict[StackName, Constants] | None = field(default=None, hash=False)  # None: the config's
    longest_context: int = 0  # that its weights have been trained on, here or elsewhere
    traces: Traces = field(default_factory=Traces, hash=False)  # of the user's classes; see model/own/
    freeze: tuple[str, ...] = ()  # globs over the whole names of tensors that do not train
    packs_examples: bool = False  # Rows may hold fine-tuning examples; see documents.py.
    joins_text: bool = False  # Beside those, attention in a row of text crosses documents.

    @property
    def context(self) -> int:
        """The most tokens that the model can read. A learned table has a row for each."""
        return max(self.seq_len, self.longest_context)

    def for_examples(self) -> "ModelSpec":
        """The same model, as it runs on packed examples."""
        config = self.config.model_copy(update={"attend_across_documents": False})
        return replace(
            self, config=config, packs_examples=True, joins_text=self.config.attend_across_documents
        )

    @cached_property
    def rule(self) -> RuleSpec:
        return self.traces.rule.spec if self.traces.rule else RULES[self.config.residual]

    @property
    def stream_shape(self) -> tuple[int, ...]:
        """The shape of a token's residual stream between two layers."""
        if self.traces.rule:
            return self.traces.rule.stream_shape
        return (
            (self.config.hidden,) if self.config.streams == 1 else (self.config.streams, self.config.hidden)
        )

    @cached_property
    def decoder_windows(self) -> tuple[int | None, ...]:
        """The windows that the decoder's layers have. None stands for full attention."""
        depth = self.config.stacks[-1]
        firsts = sorted({0, *self.config.window_changes(depth)} - {depth.layers})
        return tuple(dict.fromkeys(self.config.window_of(depth.stack, layer) for layer in firsts))

    @property
    def added_losses(self) -> tuple[str, ...]:
        """The names of the terms that the layers add to the loss."""
        return tuple(
            sorted({*self.traces.losses, *(self.config.experts.losses if self.config.experts else ())})
        )

    def constants_of(self, depth: Depth) -> Constants:
        """A stack's α and β: those pinned by a stored run, or else those that follow from the config."""
        if self.constants is not None:
            return self.constants[depth.stack]
        own = self.rule.constants(depth)
        return Constants(self.config.alpha or own.alpha, self.config.beta or own.beta)

    def site(self, depth: Depth) -> Site:
        return Site(self.config, depth, self.rule, *self.constants_of(depth))

    def layers(self, depth: Depth, numbers: range | None = None) -> Iterator[tuple[range, LayerSpec]]:
        """A stack's layers, or those with the given numbers, as runs of equal ones."""
        return runs_within(self._runs[depth], range(depth.layers) if numbers is None else numbers)

    def layer(self, depth: Depth, number: int) -> LayerSpec:
        return next(self.layers(depth, range(number, number + 1)))[1]

    @property
    def token_table(self) -> TensorSpec:
        """The token embedding.

        It stays fp32, because it starts the residual stream, and a frequent token's gradient is a long sum.
        """
        return self._table("embed.tokens.weight", "tokens", self.vocabulary.size)._replace(split="rows")

    @property
    def head(self) -> TensorSpec | None:
        """The output head's weight, or None if it is tied to the token embedding."""
        table = self._table("head.weight", "head", self.vocabulary.size)
        return None if self.config.tie_embeddings else table._replace(split="rows", low_precision=True)

    def entry_tensors(self, depth: Depth) -> list[TensorSpec]:
        """The table of positions and the norm that come before a stack's first layer, where it has them."""
        config = self.config
        table = [self._table("positions.weight", "positions", self.context)] * (config.positions == "learned")
        norm = norm_tensors("embed_norm", "embed_norm", config, config.stream_width)
        return self.placed([*table, *norm * config.has_embed_norm], depth)

    def exit_tensors(self, depth: Depth) -> list[TensorSpec]:
        """The norm that follows a stack's last layer, where the rule needs one."""
        norm = norm_tensors("final_norm", "final_norm", self.config, self.config.output_width(depth))
        return self.placed(norm * self.rule.final_norm, depth)

    def layer_tensors(self, depth: Depth, number: int) -> list[TensorSpec]:
        parts = self.layer(depth, number).parts
        return [tensor for part in parts for tensor in self.placed(part.tensors, depth, number, part.name)]

    def tensors(self) -> Iterator[TensorSpec]:
        """Yields all of the model's tensors, in the order in which a forward pass reads them."""
        yield self.token_table
        for depth in self.config.stacks:
            yield from self.entry_tensors(depth)
            for number in range(depth.layers):
                yield from self.layer_tensors(depth, number)
            yield from self.exit_tensors(depth)
        if self.head is not None:
            yield self.head

    def placed(
        self,
        tensors: Iterable[TensorSpec],
        depth: Depth,
        layer: int | None = None,
        sublayer: str | None = None,
    ) -> list[TensorSpec]:
        """The tensors with their whole names and their place in the model."""
        prefix, found = depth.stack if layer is None else f"{depth.stack}.layers.{layer}", []
        for tensor in tensors:
            name = f"{prefix}.{tensor.name}"
            trains = tensor.trains and not self.is_frozen(name)
            place: dict[str, Any] = {"stack": depth.stack, "layer": layer, "sublayer": sublayer}
            found.append(tensor._replace(name=name, trains=trains, local_name=tensor.name, **place))
        return found

    def is_frozen(self, name: str) -> bool:
        """Whether `train.freeze` matches a whole name."""
        return any(fnmatchcase(name, pattern) for pattern in self.freeze)

    @cached_property
    def _runs(self) -> dict[Depth, list[tuple[range, LayerSpec]]]:
        return {depth: describe_layers(self.site(depth), self.traces) for depth in self.config.stacks}

    def _table(self, name: str, role: str, rows: int) -> TensorSpec:
        shape, std = (rows, self.config.stream_width), self.config.embedding_std
        trains = role == "positions" or not self.is_frozen(name)  # That one has no whole name yet.
        return TensorSpec(name, shape, role, "matrix", std=std, decays=True, trains=trains)
