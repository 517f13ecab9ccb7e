"""A user's dataset object as a corpus."""

from typing import Any, Protocol

import numpy as np

from megadeep.data.batch import NO_TOKENS, Tokens
from megadeep.data.content import Content
from megadeep.data.corpus import Corpus
from megadeep.data.indexed.scanning import probed_fingerprint
from megadeep.errors import UserError

NAME = "the dataset object"


class Dataset(Protocol):
    """Each item is `data.seq_len` + 1 token ids: a list, a numpy array or a tensor."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class JoinedItems:
    """The items end to end, as one array of tokens. A slice fetches only the items that it touches."""

    dtype = np.dtype(np.int64)

    def __init__(self, dataset: Dataset, seq_len: int) -> None:
        self._dataset, self._width, self._count = dataset, seq_len + 1, len(dataset)

    def __len__(self) -> int:
        return self._count * self._width

    def __getitem__(self, tokens: slice) -> Tokens:
        start, stop, _ = tokens.indices(len(self))
        first, skip = divmod(start, self._width)
        items = [self._item(number) for number in range(first, -(-stop // self._width))]
        return np.concatenate([NO_TOKENS, *items])[skip : skip + stop - start]

    def _item(self, number: int) -> Tokens:
        item = self._dataset[number]
        try:
            ids = np.asarray(item.tolist() if hasattr(item, "tolist") else list(item))
        except (TypeError, ValueError):
            ids = np.asarray(None)
        if ids.dtype.kind in "iu" and ids.shape == (self._width,):
            return ids.astype(np.int64)
        found = f" of {ids.dtype} with shape {list(ids.shape)}" if ids.dtype.kind in "iufb" else ""
        raise UserError(
            f"item {number:,} of {NAME} is a {type(item).__name__}{found}; "
            f"each item must be data.seq_len + 1 = {self._width:,} integer token ids"
        )


def open_dataset(dataset: Dataset, seq_len: int) -> Corpus:
    if isinstance(dataset, str) or not all(hasattr(dataset, name) for name in ("__len__", "__getitem__")):
        raise UserError(
            f"{NAME} is a {type(dataset).__name__}; it needs len() and items by number, "
            "so that it can be shuffled and resumed. A path goes in data.train"
        )
    if not len(dataset):
        raise UserError(f"{NAME} is empty")
    tokens = JoinedItems(dataset, seq_len)
    return Corpus(NAME, tokens, Content.of(tokens, probed_fingerprint(tokens)), item_length=seq_len + 1)
