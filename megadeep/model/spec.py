"""Everything that fixes a model's tensors."""

from dataclasses import dataclass

from megadeep.config.model import ModelConfig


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
