"""Writing Megatron's indexed dataset in constant memory: a document is one sequence, a sentence pair two."""

import os
from collections.abc import Iterator
from typing import BinaryIO

import numpy as np
import xxhash

from megadeep.data.batch import Tokens
from megadeep.data.indexed.reader import HEADER, LENGTH_TYPE, MAGIC, POSITION_TYPE, TOKEN_TYPES, VERSION
from megadeep.errors import UserError

MAX_DOCUMENT_TOKENS = np.iinfo(LENGTH_TYPE).max

_DOCUMENTS_PER_BLOCK = 2**16
_WRITE_BACK_BYTES = 2**21


class IndexedWriter:
    def __init__(
        self, bin_file: BinaryIO, scratch_file: BinaryIO, dtype: np.dtype, sequences_per_document: int = 1
    ) -> None:
        """`scratch_file` holds the sequences' lengths until the index is written."""
        self._bin = bin_file
        self._lengths = scratch_file
        self._dtype = dtype
        self._digest = xxhash.xxh3_128()
        self._unfinished_tokens = 0
        self._sequences_per_document = sequences_per_document
        self._sequences = 0
        self._written_back = 0
        self.tokens = 0

    @property
    def documents(self) -> int:
        return self._sequences // self._sequences_per_document

    @property
    def checksum(self) -> str:
        return self._digest.hexdigest()

    def add(self, tokens: Tokens, ends: Tokens) -> None:
        """Appends tokens. `ends` has the position after each sequence, and is empty if none ends here."""
        if self._unfinished_tokens + len(tokens) > MAX_DOCUMENT_TOKENS:
            raise UserError(
                f"a text file is one document, and a document has at most {MAX_DOCUMENT_TOKENS:,} tokens; "
                "split the largest file"
            )
        content = np.ascontiguousarray(tokens, self._dtype).data
        self._bin.write(content)
        self._digest.update(content)
        self._start_write_back()
        if not len(ends):
            self._unfinished_tokens += len(tokens)
            return
        self._lengths.write(np.diff(ends, prepend=-self._unfinished_tokens).astype(LENGTH_TYPE).data)
        self._sequences += len(ends)
        self.tokens += self._unfinished_tokens + len(tokens)
        self._unfinished_tokens = 0

    def _start_write_back(self) -> None:
        """Starts flushing what is written, so that the disk works while more text is tokenised."""
        if (end := self._bin.tell()) - self._written_back >= _WRITE_BACK_BYTES:
            os.posix_fadvise(self._bin.fileno(), self._written_back, 0, os.POSIX_FADV_DONTNEED)
            self._written_back = end

    def write_index(self, idx_file: BinaryIO) -> None:
        type_code = next(code for code, dtype in TOKEN_TYPES.items() if dtype == self._dtype)
        idx_file.write(HEADER.pack(MAGIC, VERSION, type_code, self._sequences, self.documents + 1))
        for lengths in self._length_blocks():
            idx_file.write(lengths.data)
        offset = 0
        for lengths in self._length_blocks():
            sizes = lengths.astype(POSITION_TYPE) * self._dtype.itemsize
            idx_file.write((offset + np.cumsum(sizes) - sizes).data)
            offset += int(sizes.sum())
        for start in range(0, self.documents + 1, _DOCUMENTS_PER_BLOCK):
            stop = min(start + _DOCUMENTS_PER_BLOCK, self.documents + 1)
            idx_file.write((np.arange(start, stop, dtype=POSITION_TYPE) * self._sequences_per_document).data)

    def _length_blocks(self) -> Iterator[Tokens]:
        self._lengths.seek(0)
        while block := self._lengths.read(_DOCUMENTS_PER_BLOCK * LENGTH_TYPE.itemsize):
            yield np.frombuffer(block, LENGTH_TYPE)
