"""Everything that fixes a model's tensors."""

from dataclasses import dataclass, field, replace

from megadeep.config.model import ModelConfig
from megadeep.rules import Constants, Depth, StackName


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

    def constants_of(self, depth: Depth) -> Constants:
        """A stack's α and β: those pinned by a stored run, or else those that follow from the config."""
        return self.config.constants(depth) if self.constants is None else self.constants[depth.stack]
