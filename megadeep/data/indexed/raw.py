"""Token ids in a file with no index: headerless, NumPy's .npy, or llm.c's .bin."""

import io
import os
import struct

import numpy as np
from numpy.lib import format as npy

from megadeep.data.indexed.array import FileArray, first_bytes
from megadeep.errors import UserError

SUFFIXES = (".bin", ".npy", ".ds", ".mds", ".mds.zstd")

_HEADER_BYTES = 2**12
_LLMC_TYPES = {struct.pack("<2i", 20240520, 1): "<u2", struct.pack("<2i", 20240801, 7): "<u4"}
_LLMC_HEADER_BYTES = 1024


def open_token_file(path: str, dtype: str | None) -> FileArray:
    """`dtype` is data.token_dtype, for a file that does not say its own type."""
    header = first_bytes(path, _HEADER_BYTES)
    _refuse_containers(path, header)
    if header.startswith(npy.MAGIC_PREFIX):
        tokens = _npy(path, header)
    elif header[:8] in _LLMC_TYPES:
        count = int.from_bytes(header[8:12], "little")
        tokens = FileArray(path, np.dtype(_LLMC_TYPES[header[:8]]), count, _LLMC_HEADER_BYTES)
    else:
        tokens = _headerless(path, dtype)
    size, expected = os.path.getsize(path), tokens.offset + len(tokens) * tokens.dtype.itemsize
    if size != expected:
        raise UserError(
            f"{path} has {size:,} bytes, but {len(tokens):,} ids of {tokens.dtype.name} take {expected:,}: "
            "it is cut, or holds another type"
        )
    if not len(tokens):
        raise UserError(f"{path} is empty")
    return tokens


def _headerless(path: str, dtype: str | None) -> FileArray:
    if dtype is None:
        no_index = f"{path[:-4]}.idx is missing, so " if path.endswith(".bin") else ""
        raise UserError(
            f"{no_index}{path} does not say the type of its ids. If it holds token ids and nothing else, as "
            "nanoGPT, OLMo and datatrove write them, set data.token_dtype=uint16, or uint32 for a "
            "vocabulary of over 65,536"
        )
    tokens = FileArray(path, np.dtype(dtype).newbyteorder("<"))
    first = tokens[:4096]
    if dtype == "uint16" and len(first) >= 64 and first[1::2].max() < 4 and first[::2].max() >= 64:
        raise UserError(f"in {path} as uint16, every second id is below 4; set data.token_dtype=uint32")
    return tokens


def _npy(path: str, header: bytes) -> FileArray:
    stream = io.BytesIO(header)
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read(stream)
    except ValueError as error:
        raise UserError(f"{path} has no readable .npy header: {error}") from None
    if dtype.kind not in "iu" or by_columns:
        raise UserError(
            f"{path} is a NumPy array of {dtype}{' in column order' if by_columns else ''}; "
            "save the token ids as one flat array of integers"
        )
    return FileArray(path, dtype, int(np.prod(shape)), stream.tell())


def _refuse_containers(path: str, header: bytes) -> None:
    """Refuses LitGPT, LitData and MosaicML files, which mix the ids with offsets or padding."""
    folder, name = os.path.split(path)
    if header.startswith(b"LITPKDS"):
        kind = "a chunk of LitGPT's PackedDataset"
    elif name.startswith("chunk-") and os.path.exists(os.path.join(folder, "index.json")):
        kind = "a chunk of a LitData dataset"
    elif name.endswith((".mds", ".mds.zstd")):
        kind = "a shard of a MosaicML Streaming dataset"
    else:
        return
    raise UserError(
        f"{path} is {kind}, which megadeep does not read. Load it with its own library and write the ids "
        "with numpy.save, or give it to megadeep.Trainer as a dataset object"
    )
