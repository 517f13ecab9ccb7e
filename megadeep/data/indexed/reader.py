"""Reading Megatron's indexed dataset.

`.bin` holds the tokens of all sequences end to end. `.idx` is little-endian and unaligned: the header below,
each sequence's length (i32) and byte offset (i64), the first sequence of each document and then the number of
sequences (i64), and optionally a mode for each sequence (i8). fairseq's index is the same without documents.
"""

import os
import struct
from collections.abc import Iterator

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.indexed.array import FileArray, first_bytes
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.indexed.scanning import blocks, probes
from megadeep.errors import UserError

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, token type, number of sequences, number of documents plus one."""
TOKEN_TYPES: dict[int, np.dtype] = {
    code: np.dtype(name)
    for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4"}.items()
}
LENGTH_TYPE = np.dtype("<i4")
POSITION_TYPE = np.dtype("<i8")

_FAIRSEQ_HEADER_BYTES = HEADER.size - POSITION_TYPE.itemsize
_FLOAT_TYPE_CODES = (6, 7)
_SEQUENCES_CHECKED_ON_OPENING = 2**20


def token_type_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


class IndexedDataset:
    """An open .bin/.idx pair. Opening is fast at any size, because a large index is only spot-checked."""

    def __init__(self, files: DatasetFiles, *, check_index: bool = True) -> None:
        """Without `check_index`, only the index's header, size and last entry are checked."""
        self.files = files
        self.dtype, sequences, starts, lengths_at = self._read_header()
        offsets_at = lengths_at + sequences * LENGTH_TYPE.itemsize
        starts_at = offsets_at + sequences * POSITION_TYPE.itemsize
        self.lengths = FileArray(files.idx, LENGTH_TYPE, sequences, lengths_at)
        self.offsets = FileArray(files.idx, POSITION_TYPE, sequences, offsets_at)
        self._document_starts = FileArray(files.idx, POSITION_TYPE, starts, starts_at)
        if check_index:
            self.check_index(thorough=max(sequences, starts) <= _SEQUENCES_CHECKED_ON_OPENING)

        size = _size(files.bin)
        expected = int(self.offsets[-1:][0]) + int(self.lengths[-1:][0]) * self.dtype.itemsize
        if size != expected:
            raise UserError(
                f"{files.bin} has {size:,} bytes, but {files.idx} describes {expected:,}: "
                "it is cut, or the two files are not a pair"
            )
        self.tokens = FileArray(files.bin, self.dtype)

    @property
    def sequences(self) -> int:
        return len(self.lengths)

    @property
    def documents(self) -> int:
        return max(0, len(self._document_starts) - 1) + self.sequences - self._first_unlisted_sequence

    @property
    def _first_unlisted_sequence(self) -> int:
        """Some merged files list too few documents. Each sequence after the list counts as one."""
        return int(self._document_starts[-1:][0]) if len(self._document_starts) else 0

    def document_lengths(self) -> Iterator[Tokens]:
        """The tokens in each document, a block of documents at a time."""
        for start, stop in blocks(len(self._document_starts) - 1):
            sequences = self._document_starts[start : stop + 1]
            positions = np.full(len(sequences), len(self.tokens))
            for first, end in blocks(min(int(sequences[-1]) + 1, self.sequences), int(sequences[0])):
                among = (first <= sequences) & (sequences < end)
                positions[among] = self.offsets[first:end][sequences[among] - first] // self.dtype.itemsize
            yield np.diff(positions)
        for start, stop in blocks(self.sequences, self._first_unlisted_sequence):
            yield self.lengths[start:stop]

    def check_index(self, *, thorough: bool) -> None:
        ranges = blocks if thorough else probes
        if self.offsets[:1].any():
            raise self._damaged("the first sequence does not start at byte 0")
        for start, stop in ranges(self.sequences):
            sizes = self.lengths[start:stop].astype(np.int64) * self.dtype.itemsize
            offsets = self.offsets[start : stop + 1]
            gaps = np.diff(offsets)
            wrong = (sizes < 0) | (offsets[: len(sizes)] % self.dtype.itemsize != 0)
            wrong[: len(gaps)] |= gaps != sizes[: len(gaps)]
            if wrong.any():
                raise self._damaged(f"the length and offset of sequence {start + wrong.argmax():,} disagree")
        if self._document_starts[:1].any():
            raise self._damaged("the first document does not start at sequence 0")
        for start, stop in ranges(len(self._document_starts)):
            starts = self._document_starts[start : stop + 1]
            if (starts[1:] < starts[:-1]).any() or starts[0] < 0 or starts[-1] > self.sequences:
                raise self._damaged("its documents are out of order or beyond its sequences")

    def _read_header(self) -> tuple[np.dtype, int, int, int]:
        """The token type, the numbers of sequences and of document starts, and the header's size."""
        path = self.files.idx
        size, index = _size(path), first_bytes(path, HEADER.size)
        if index.startswith(b"TNTIDX"):
            dtype = TOKEN_TYPES.get(int.from_bytes(index[16:24], "little"), "int32")
            raise UserError(
                f"{path} is in the old 'lazy' or 'cached' format of Megatron and fairseq. Its .bin holds "
                f"the ids and nothing else, so move the index away and train on the .bin with "
                f"data.token_dtype={dtype}. fairseq stored each id plus one: for its files, preprocess "
                "again with --dataset-impl mmap"
            )
        if index.startswith(b"HUFFIDX"):
            raise UserError(
                f"{path} is in fairseq's Huffman format; preprocess again with --dataset-impl mmap"
            )
        if not MAGIC.startswith(index[: len(MAGIC)]):
            raise UserError(f"{path} is not a Megatron index: it does not start with MMIDIDX")
        if len(index) < HEADER.size:
            raise UserError(f"{path} is cut: it ends inside its header")
        _, version, type_code, sequences, starts = HEADER.unpack_from(index)
        if version != VERSION:
            raise UserError(f"{path} has format version {version}; only version {VERSION} is read")
        if type_code in _FLOAT_TYPE_CODES:
            raise UserError(f"{path} describes floating-point values, not token ids")
        if type_code not in TOKEN_TYPES:
            raise self._damaged(f"{type_code} is not a token type")
        if sequences == 0:
            raise UserError(f"{path} lists no sequences")
        tables = sequences * (LENGTH_TYPE.itemsize + POSITION_TYPE.itemsize)
        if size == _FAIRSEQ_HEADER_BYTES + tables:
            return TOKEN_TYPES[type_code], sequences, 0, _FAIRSEQ_HEADER_BYTES
        expected = HEADER.size + tables + starts * POSITION_TYPE.itemsize
        with_modes = expected + sequences
        if size not in (expected, with_modes):
            raise UserError(
                f"{path} is cut or damaged: it has {size:,} bytes, but its header describes {expected:,}"
            )
        return TOKEN_TYPES[type_code], sequences, starts, HEADER.size

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"{self.files.idx} is damaged: {problem}")


def _size(path: str) -> int:
    if not os.path.isfile(path):
        raise UserError(f"{path} is missing: a dataset needs both its .bin and its .idx file")
    if not (size := os.path.getsize(path)):
        raise UserError(f"{path} is empty")
    return size
