"""`builtin:hops`: the k-hop task of Sanford, Hsu and Telgarsky (arXiv 2402.09268), made up as it is read.

A sequence's first token gives k, and symbols follow. One hop from a position goes to the position just after
the last earlier place of the same symbol. Each position's label is the symbol that k hops reach, or `NONE`.

The corpus is one fixed, numbered list of sequences, too long for any run to finish. So a run's seed shuffles
it, and its end is held out, as with any other data.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from megadeep import rng
from megadeep.config.data import HOPS
from megadeep.data.batch import NO_TOKENS, Row, Tokens
from megadeep.data.content import Content
from megadeep.data.corpus import Corpus
from megadeep.data.sampling.shuffle import splitmix
from megadeep.data.tokenizer.core import TokenizerRecord
from megadeep.data.vocabulary import Vocabulary
from megadeep.errors import UserError
from megadeep.rules import Arch

SYMBOLS = 8
MOST_HOPS = 8
NONE = SYMBOLS
"""The ids below it are the symbols, and the id `NONE + k` asks for k hops."""
_SPELLINGS = "abcdefgh-12345678"
RECORD = TokenizerRecord(HOPS, HOPS, len(_SPELLINGS), end_id=None)
"""What checkpoints store in place of a tokenizer."""

# So many sequences in a row share their k. Evenly spaced validation samples then hold each k equally often.
_BLOCK = 1000
_FOR_TRAINING = 10**12
_FOR_VALIDATION = MOST_HOPS * _BLOCK


def sequence(number: int, seq_len: int) -> Tokens:
    """Returns the ids of the sequence with this number, [seq_len]."""
    draws = splitmix(rng.key("hops", seq_len, number), np.arange(seq_len, dtype=np.uint64))
    # Each symbol is 1 to 7 places on from the one before, so none comes twice in a row.
    strides = 1 + draws % (SYMBOLS - 1)
    strides[0] = draws[0] % SYMBOLS
    ids = (strides.cumsum() % SYMBOLS).astype(np.int64)
    ids[0] = NONE + 1 + number // _BLOCK % MOST_HOPS
    return ids


def labels_of(ids: Tokens) -> Tokens:
    """Returns the label of each position of a sequence."""
    order = ids.argsort(kind="stable")
    repeats = ids[order[1:]] == ids[order[:-1]]
    # A hop that finds no earlier place goes to position 0, and further hops stay there.
    hop = np.zeros_like(order)
    hop[order[1:][repeats]] = order[:-1][repeats] + 1
    reached = hop
    for _ in range(ids[0] - NONE - 1):
        reached = hop[reached]
    return np.where(reached > 0, ids[reached], NONE)


def spelt(ids: Iterable[int]) -> str:
    """Writes symbols as letters, k as a digit and `NONE` as a dash."""
    return "".join(_SPELLINGS[each] for each in ids)


def hops_vocabulary(size: int | None, arch: Arch) -> Vocabulary:
    """Returns the task's vocabulary, and refuses an unsuitable model. `size` is model.vocab_size."""
    if arch != "decoder":
        raise UserError(f"data.train={HOPS} is a task for model.arch=decoder, not for an {arch}")
    if size is not None and size < RECORD.vocab_size:
        raise UserError(f"model.vocab_size={size} is below the {RECORD.vocab_size} ids of {HOPS}")
    return Vocabulary(size or RECORD.vocab_size, RECORD, "model.vocab_size" if size else "the task", {}, [])


@dataclass(frozen=True)
class _JoinedSequences:
    """All sequences end to end, as one array of tokens. A slice makes only those that it touches."""

    seq_len: int
    dtype = np.dtype(np.int64)

    def __len__(self) -> int:
        return Hops.slots * self.seq_len

    def __getitem__(self, tokens: slice) -> Tokens:
        start, stop, _ = tokens.indices(len(self))
        first, skip = divmod(start, self.seq_len)
        touched = (sequence(number, self.seq_len) for number in range(first, -(-stop // self.seq_len)))
        return np.concatenate([NO_TOKENS, *touched])[skip : skip + stop - start]


class Hops:
    """The task, with one sequence in each slot."""

    slots = _FOR_TRAINING + _FOR_VALIDATION
    length = 1
    overlap = 0

    def __init__(self, seq_len: int) -> None:
        self._seq_len, tokens = seq_len, _JoinedSequences(seq_len)
        self.corpus = Corpus(HOPS, tokens, Content.of(tokens, f"hops-{seq_len}"), RECORD, is_generated=True)

    def cut(self, valid_share: float) -> int:
        """The same sequences are held out under any share, so that all runs are scored alike."""
        return _FOR_TRAINING

    def slots_before(self, token: int) -> int:
        return token // self._seq_len

    def tokens(self, start: int, stop: int) -> tuple[int, int]:
        return start * self._seq_len, stop * self._seq_len

    def row(self, start: int, stop: int, key: int) -> Row:
        ids = sequence(start, self._seq_len)
        return Row(ids, labels_of(ids))
