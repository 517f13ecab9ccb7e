"""What one of our exports says of the run that it came from."""

from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from megadeep.checkpoint.manifest import Imported
from megadeep.config.model import ModelConfig
from megadeep.convert.importing.source import Source
from megadeep.data.tokenizer.core import TokenizerRecord
from megadeep.errors import UserError
from megadeep.export.hf.settings import model_settings
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.plan.exporting import stock_class
from megadeep.rules import Constants, StackName

# These may change elsewhere without making it another model.
_FREE_TO_CHANGE = (
    "dtype",
    "dropout",
    "_dropout_prob",
    "router_aux_loss_coef",
    "_token_id",
    "architectures",
    "auto_map",
    "vocab_size",
    "max_position_embeddings",
)


class Description(BaseModel):
    model: ModelConfig
    constants: dict[StackName, Constants]
    seq_len: int
    vocabulary: VocabularySpec
    tokenizer: TokenizerRecord
    longest_context: int = 0
    imported: Imported | None = None

    @property
    def spec(self) -> ModelSpec:
        return ModelSpec(self.model, self.vocabulary, self.seq_len, self.constants, self.longest_context)

    def edited(self, theirs: dict[str, Any]) -> list[str]:
        """The keys of config.json that are no longer as the export wrote them."""
        kind = theirs.get("model_type")
        stock = None if kind == "megadeep" else stock_class(self.model, False, qkv_biases=kind == "qwen2")
        written = model_settings(self.spec, stock, torch.float32)
        if kind == "mistral":  # An imported one is exported under its own name.
            written["model_type"] = "mistral"
        return [
            key
            for key, value in written.items()
            if theirs.get(key, value) != value and not key.endswith(_FREE_TO_CHANGE)
        ]


def read_description(source: Source) -> Description | None:
    if not (stored := source.json("megadeep.json") or source.json("config.json").get("megadeep")):
        return None
    try:
        return Description.model_validate(stored)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, ["megadeep", *first["loc"]]))
        raise UserError(f"its description of the model is not valid at {place}: {first['msg']}") from None
