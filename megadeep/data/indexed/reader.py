"""Megatron's indexed dataset, read by memory map.

`.bin` holds the tokens of all sequences end to end. `.idx` is little-endian and unaligned: the header below,
each sequence's length (i32) and byte offset (i64), the first sequence of each document and then the number of
sequences (i64), and optionally a mode for each sequence (i8).
"""

import mmap
import os
import struct
from collections.abc import Iterator

import numpy as np

from megadeep.data.batch import Tokens
from megadeep.data.indexed.files import DatasetFiles
from megadeep.data.indexed.scanning import blocks, probes
from megadeep.errors import UserError

MAGIC = b"MMIDIDX\0\0"
VERSION = 1
HEADER = struct.Struct("<9sQBQQ")
"""Magic, version, token type, number of sequences, number of documents plus one."""
TOKEN_TYPES: dict[int, np.dtype] = {
    code: np.dtype(name) for code, name in {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}.items()
}
LENGTH_TYPE = np.dtype("<i4")
POSITION_TYPE = np.dtype("<i8")

_FLOAT_TYPE_CODES = (6, 7)
_SEQUENCES_CHECKED_ON_OPENING = 2**20


def token_type_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<i4")


class IndexedDataset:
    """Opening takes the same short time at any size: a large index is checked at its ends and by probes."""

    def __init__(self, files: DatasetFiles) -> None:
        self.files = files
        index = _map(files.idx)
        self.dtype, sequences, starts = self._read_header(index)
        offsets_at = HEADER.size + sequences * LENGTH_TYPE.itemsize
        starts_at = offsets_at + sequences * POSITION_TYPE.itemsize
        self._check_index_size(len(index), starts_at + starts * POSITION_TYPE.itemsize, sequences)
        self.lengths = np.frombuffer(index, LENGTH_TYPE, sequences, HEADER.size)
        self.offsets = np.frombuffer(index, POSITION_TYPE, sequences, offsets_at)
        self._document_starts = np.frombuffer(index, POSITION_TYPE, starts, starts_at)
        self.check_index(thorough=max(sequences, starts) <= _SEQUENCES_CHECKED_ON_OPENING)

        self._content = _map(files.bin)
        expected = int(self.offsets[-1]) + int(self.lengths[-1]) * self.dtype.itemsize
        if len(self._content) != expected:
            raise UserError(
                f"{files.bin} has {len(self._content):,} bytes, but {files.idx} describes {expected:,}: "
                "it is cut, or the two files are not a pair"
            )
        self.tokens: Tokens = np.frombuffer(self._content, self.dtype)

    @property
    def sequences(self) -> int:
        return len(self.lengths)

    @property
    def documents(self) -> int:
        return max(0, len(self._document_starts) - 1) + self.sequences - self._first_unlisted_sequence

    @property
    def _first_unlisted_sequence(self) -> int:
        """Some merged files list too few documents. Each sequence after the list counts as one."""
        return int(self._document_starts[-1]) if len(self._document_starts) else 0

    def expect_read(self, start: int, stop: int) -> None:
        """Has just these tokens fetched from disk. A bare page fault would fetch far more around them."""
        first_byte = start * self.dtype.itemsize // mmap.PAGESIZE * mmap.PAGESIZE
        self._content.madvise(mmap.MADV_WILLNEED, first_byte, stop * self.dtype.itemsize - first_byte)

    def document_lengths(self) -> Iterator[Tokens]:
        """The tokens in each document, a block of documents at a time."""
        for start, stop in blocks(len(self._document_starts) - 1):
            sequences = self._document_starts[start : stop + 1]
            positions = self.offsets[np.minimum(sequences, self.sequences - 1)] // self.dtype.itemsize
            yield np.diff(np.where(sequences == self.sequences, len(self.tokens), positions))
        unlisted = self.lengths[self._first_unlisted_sequence :]
        for start, stop in blocks(len(unlisted)):
            yield unlisted[start:stop]

    def check_index(self, *, thorough: bool) -> None:
        ranges = blocks if thorough else probes
        if self.offsets[0] != 0:
            raise self._damaged("the first sequence does not start at byte 0")
        for start, stop in ranges(self.sequences):
            sizes = self.lengths[start:stop].astype(np.int64) * self.dtype.itemsize
            gaps = np.diff(self.offsets[start : stop + 1])
            wrong = (sizes < 0) | (self.offsets[start:stop] % self.dtype.itemsize != 0)
            wrong[: len(gaps)] |= gaps != sizes[: len(gaps)]
            if wrong.any():
                raise self._damaged(f"the length and offset of sequence {start + wrong.argmax():,} disagree")
        if len(self._document_starts) and self._document_starts[0] != 0:
            raise self._damaged("the first document does not start at sequence 0")
        for start, stop in ranges(len(self._document_starts)):
            starts = self._document_starts[start : stop + 1]
            if (starts[1:] < starts[:-1]).any() or starts[0] < 0 or starts[-1] > self.sequences:
                raise self._damaged("its documents are out of order or beyond its sequences")

    def _read_header(self, index: mmap.mmap) -> tuple[np.dtype, int, int]:
        path = self.files.idx
        if index[:6] == b"TNTIDX":
            raise UserError(f"{path} is in Megatron's old 'lazy' format; only its 'mmap' format is read")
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
        return TOKEN_TYPES[type_code], sequences, starts

    def _check_index_size(self, size: int, expected: int, sequences: int) -> None:
        with_modes = expected + sequences
        if size not in (expected, with_modes):
            raise UserError(
                f"{self.files.idx} is cut or damaged: it has {size:,} bytes, "
                f"but its header describes {expected:,}"
            )

    def _damaged(self, problem: str) -> UserError:
        return UserError(f"{self.files.idx} is damaged: {problem}")


def _map(path: str) -> mmap.mmap:
    if not os.path.isfile(path):
        raise UserError(f"{path} is missing: a dataset needs both its .bin and its .idx file")
    if os.path.getsize(path) == 0:
        raise UserError(f"{path} is empty")
    try:
        with open(path, "rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}") from None
