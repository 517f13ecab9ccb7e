"""BERT's masked-token task, as a function of a key and each token's position."""

import numpy as np
from numpy.typing import NDArray

from megadeep.data.batch import IGNORE, Row, Tokens
from megadeep.data.sampling.shuffle import splitmix
from megadeep.data.vocabulary import Vocabulary

# Of the chosen tokens. The rest stay as they are.
_MASKED_SHARE = 0.8
_REPLACED_SHARE = 0.1


class Masking:
    """Masks a sequence. The end, pad and mask tokens steer attention, so they are never chosen or drawn."""

    def __init__(self, rate: float, vocabulary: Vocabulary) -> None:
        assert vocabulary.mask_id is not None
        self._rate = rate
        self._mask_id = vocabulary.mask_id
        special = (vocabulary.tokenizer.end_id, vocabulary.pad_id, vocabulary.mask_id)
        self._special = np.array([token for token in special if token is not None])
        self._ordinary_ids = np.delete(
            np.arange(vocabulary.tokenizer.vocab_size, dtype=np.int32),
            self._special[self._special < vocabulary.tokenizer.vocab_size],
        )

    def row(self, ids: Tokens, key: int) -> Row:
        ids = ids.astype(np.int64)
        choice, treatment, replacement = _uniform(key, 3 * len(ids)).reshape(-1, 3).T
        ordinary = (ids[:, None] != self._special).all(axis=1)
        chosen = ordinary & (choice < self._rate)
        if ordinary.any():  # At least one, or a short text could have no loss at all.
            chosen[np.where(ordinary, choice, np.inf).argmin()] = True
        random_ids = self._ordinary_ids[(replacement * len(self._ordinary_ids)).astype(np.int64)]
        inputs = np.where(chosen & (treatment < _MASKED_SHARE + _REPLACED_SHARE), random_ids, ids)
        inputs[chosen & (treatment < _MASKED_SHARE)] = self._mask_id
        return Row(inputs, np.where(chosen, ids, IGNORE))


def _uniform(key: int, count: int) -> NDArray[np.float64]:
    """Numbers from 0 up to but not including 1."""
    return (splitmix(key, np.arange(count, dtype=np.uint64)) >> 11) * 2.0**-53
