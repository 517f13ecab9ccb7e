"""PREFIX.meta.json: what `prepare` knew about the pair that it wrote."""

import json
import os
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from megadeep.data.indexed.reader import IndexedDataset
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.data.text.decoding import read_text
from megadeep.data.tokenizer.core import TokenizerRecord
from megadeep.errors import UserError

_MAX_BYTES = 2**27


class Meta(BaseModel):
    version: Literal[1, 2] = 1
    """2 for fine-tuning examples, so that a reader of version 1 cannot mistake them for text."""
    tokenizer: TokenizerRecord
    """Without its definition, which is in PREFIX.tokenizer.json."""
    sentence_pairs: bool = False
    """Each document is two sequences: a source and its target."""
    examples: bool = False
    """Each document is a fine-tuning example, and an id that does not count in the loss is stored as ~id."""
    chats: bool = True
    """False if no example is a chat, in which case the chat template on record was not used."""
    documents: int
    tokens: int
    probed_fingerprint: str
    """Ties this file to its pair, at a cost that does not grow with the pair."""
    checksum: str
    """XXH3-128 of the whole .bin file."""

    origins: list[str] = []
    """A fingerprint of each input file, by which validation data is known to be separate."""

    def to_text(self) -> str:
        content = self.model_dump(exclude=set() if self.examples else {"examples", "chats"})
        return json.dumps(content | {"tokenizer": self.tokenizer.to_json()}, indent=2) + "\n"


def read_meta(dataset: IndexedDataset) -> Meta | None:
    """Reads and checks PREFIX.meta.json. Returns None for a pair that another program wrote."""
    path = dataset.files.meta
    if not os.path.lexists(path):
        return None
    text = read_text(path, _MAX_BYTES)
    with suppress(ValueError, RecursionError):
        content = json.loads(text)
        if not isinstance(content, dict) or (content and "probed_fingerprint" not in content):
            return None  # Other programs use this name too.
        if isinstance(version := content.get("version"), int) and version > 2:
            raise UserError(f"{path} is in version {version} of its format, which needs a newer megadeep")
    try:
        meta = Meta.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise UserError(f"{path} is damaged, or not from `megadeep prepare`: {problem}") from None
    found = (dataset.documents, dataset.sequences, len(dataset.tokens), probed_fingerprint(dataset.tokens))
    sequences = meta.documents * (2 if meta.sentence_pairs else 1)
    if (meta.documents, sequences, meta.tokens, meta.probed_fingerprint) != found:
        raise UserError(
            f"{path} does not describe {dataset.files.bin}: the pair was changed or replaced after `prepare` "
            "wrote it. Prepare it again, or delete that file to use the pair with no tokenizer on record"
        )
    return meta
