"""Files in other tools' formats: what each one is, and how to convert it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from megadeep.data.text.decoding import BAD_BYTES, looks_binary

READ_AS_TOKENS = (
    "give it uncompressed, named .bin, and with the type of its token ids, "
    "as in data.train=FILE.bin data.token_dtype=uint16 (or uint32)"
)

_TRAIN_ON_IT = "token ids need no `prepare`: name the uncompressed .bin or .npy file in data.train"
_TO_JSONL = "write its records as JSON lines, one object a line"
_TO_TOKENIZER_JSON = "; then name the folder OUT as the tokenizer"
_AUTO = "transformers.AutoTokenizer.from_pretrained"


class ForeignFormat(NamedTuple):
    what: str
    remedy: str
    start: bytes | None = None
    """A pattern for the start of the decompressed content."""
    suffix: str | None = None
    """A pattern for the end of the name, which counts only if the content is not text."""


DATASETS = (
    ForeignFormat(
        "a Git LFS pointer, not the file itself",
        "fetch it with `git lfs pull`",
        rb"version https://git-lfs\.",
    ),
    ForeignFormat(
        "part of an Arrow dataset, as Hugging Face's `save_to_disk` writes",
        'convert each split with `datasets.load_from_disk(FOLDER).to_parquet("OUT.parquet")`, '
        "or one file with `datasets.Dataset.from_file(FILE)` in the same way",
        rb'ARROW1\0\0|\xff{4}..\0\0[\x04-\x20]\0\0\0|\{\s*"_data_files":|\{\s*"splits":\s*\[[^]]*\]\s*\}\s*\Z',
        r"\.(arrow|feather)",
    ),
    ForeignFormat(
        "part of a MosaicML Streaming (MDS) dataset",
        f"open the folder with `streaming.LocalDataset` and {_TO_JSONL}",
        rb'\{\s*("version":\s*2,\s*)?"shards":\s*\[\s*\{\s*"column_',
        r"\.mds(\.\w+)?",
    ),
    ForeignFormat(
        "part of a LitData dataset",
        f"open the folder with `litdata.StreamingDataset` and {_TO_JSONL}",
        rb'\{\s*"chunks":\s*\[\s*\{\s*"chunk_bytes"',
    ),
    ForeignFormat(
        "a tar archive, such as a WebDataset shard",
        "unpack it with `tar xf` and name the files, as in 'FOLDER/**/*.txt'",
        rb".{257}ustar(\0|  \0)",
    ),
    ForeignFormat(
        "a zip archive, as .npz and PyTorch's .pt files also are",
        "unpack it with `unzip` and name the files; for a .pt file of token ids, `torch.load` it "
        "and write them with `numpy.save`",
        rb"PK\x03\x04",
    ),
    ForeignFormat("a 7z or RAR archive", "unpack it with `7z x`", rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07"),
    ForeignFormat("compressed with LZ4", "unpack it with `lz4 -d`", rb"\x04\x22\x4d\x18"),
    ForeignFormat("an HDF5 file", f"open it with `h5py` and {_TO_JSONL}", rb"\x89HDF\r\n"),
    ForeignFormat("an SQLite database", f"query it with `sqlite3` and {_TO_JSONL}", rb"SQLite format 3\0"),
    ForeignFormat("a GGUF model", "it holds weights and a tokenizer, and no text", rb"GGUF[\x01-\x09]\0"),
    ForeignFormat(
        "a safetensors file",
        "if a tensor in it holds token ids, write that with `numpy.save` and train on the .npy file",
        rb'.{4}\0{4}\{\s*"',
    ),
    ForeignFormat(
        "a TFRecord file",
        f"read it with `tf.data.TFRecordDataset` and {_TO_JSONL}",
        rb"[^\0].{2}\0{5}.{4}\n",
        r"\.tfrec(ords?)?([-.][-.\w]+)?",
    ),
    ForeignFormat(
        "an llm.c token file",
        _TRAIN_ON_IT,
        rb"(\x88\xd8|\xa1\xd9)\x34\x01",
    ),
    ForeignFormat("a NumPy array", _TRAIN_ON_IT, rb"\x93NUMPY"),
    ForeignFormat(
        "not text, but most likely token ids",
        f"these need no `prepare`: {READ_AS_TOKENS}",
        suffix=r"\.(bin|npy|ds)",
    ),
)

TOKENIZERS = (
    DATASETS[0],
    ForeignFormat(
        "a SentencePiece model",
        f"convert its model's folder with `{_AUTO}(FOLDER).save_pretrained(OUT)`{_TO_TOKENIZER_JSON}",
        rb"\n.\n.[^\n]{1,64}\x15|<(unk|pad|s)>\t0\r?\n",
    ),
    ForeignFormat(
        "a tiktoken file",
        "it lacks the pattern that splits text, so convert its `tiktoken.Encoding` with "
        f"`transformers.integrations.tiktoken.convert_tiktoken_to_fast(ENCODING, OUT)`{_TO_TOKENIZER_JSON}",
        rb"[\w+/=]+ 0\r?\n[\w+/=]+ 1\s",
    ),
    ForeignFormat(
        "Mistral's Tekken tokenizer",
        "convert it with `transformers.integrations.mistral.convert_tekken_tokenizer(FILE)"
        f".save_pretrained(OUT)`{_TO_TOKENIZER_JSON}",
        rb'\s*\{.*"token_bytes":\s*"',
    ),
    ForeignFormat(
        "a GGUF model",
        f"extract its tokenizer with `{_AUTO}(FOLDER, gguf_file=NAME)"
        f".save_pretrained(OUT)`{_TO_TOKENIZER_JSON}",
        rb"GGUF[\x01-\x09]\0",
    ),
    ForeignFormat("a list of BPE merges", "name the vocab.json beside it", rb"#version: "),
    ForeignFormat(
        "a WordPiece vocabulary",
        "it does not say whether to lower the case, so convert it with `transformers.BertTokenizer"
        f".from_pretrained(FOLDER, do_lower_case=True or False).save_pretrained(OUT)`{_TO_TOKENIZER_JSON}",
        rb"(\xef\xbb\xbf)?([^\n]*\n){0,200}\[(UNK|PAD|CLS)\]\r?\n",
    ),
)

_JSON_LINES = re.compile(r'\s*\{[ \t]*"[^"\n]*"[ \t]*:')
_TABLE_HEADER = re.compile(r'("?\w*"?[,;\t])*"?(text|source|target)"?([,;\t]"?\w+"?)*[\r\n]', re.IGNORECASE)


def foreign_format(formats: Sequence[ForeignFormat], path: str, head: tuple[bytes, str]) -> str | None:
    """Returns an error message if the file is in one of `formats`. `head` comes from `TextFile.head`."""
    content, text = head
    binary = looks_binary(text) or BAD_BYTES in text[:-1]
    for what, remedy, start, suffix in formats:
        if (start and re.match(start, content, re.DOTALL)) or (
            suffix and binary and re.search(suffix + "$", path.lower())
        ):
            return f"{path} is {what}; {remedy}"
    return None


def records_in_text(path: str, suffix: str, head: str) -> str | None:
    """Returns an error message if a file that is named like text holds JSON lines or a table."""
    as_text = "to read it as one document, give --format text (data.format in training)"
    if _JSON_LINES.match(head):
        return f"{path} holds JSON lines, but is not named .jsonl; give --format jsonl, or, {as_text}"
    header = _TABLE_HEADER.match(head)
    if suffix in (".csv", ".tsv") or (header and not header[0].strip().isalpha()):
        return (
            f"{path} is a CSV or TSV table; convert it with "
            '`pandas.read_csv(FILE, sep=SEPARATOR, dtype=str, na_filter=False).to_parquet("OUT.parquet")`, '
            f"or, {as_text}"
        )
    return None
