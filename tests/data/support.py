"""Small tokenizers, datasets and command lines for the data tests."""

import argparse
import json
import struct
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from megadeep.cli import prepare as prepare_command
from megadeep.config.data import DataConfig
from megadeep.data import open_data
from megadeep.data.tokenizer.formats import gpt2_in_first_format

END, PAD, MASK = 256, 257, 258
SHARED = Path(__file__).parents[3] / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="../shared/data is absent")

TYPE_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}


def prepare(*arguments):
    parser = argparse.ArgumentParser()
    prepare_command.add_arguments(parser)
    prepare_command.run(parser.parse_args([str(argument) for argument in arguments]))


def opened(train, *, seed=0, vocab_size=None, seq_len=4, arch="decoder", **keys):
    keys = {key: str(value) if isinstance(value, Path) else value for key, value in keys.items()}
    train = str(train) if isinstance(train, Path) else train
    return open_data(DataConfig(train=train, seq_len=seq_len, **keys), seed, vocab_size, arch)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def jsonl(texts, key="text"):
    return "".join(json.dumps({key: text}, ensure_ascii=False) + "\n" for text in texts)


def pairs_jsonl(pairs, keys=("source", "target")):
    return "".join(
        json.dumps(dict(zip(keys, pair, strict=True)), ensure_ascii=False) + "\n" for pair in pairs
    )


def aligned(folder, source, target, name="a"):
    files = {"source": write(folder / f"{name}.en", source), "target": write(folder / f"{name}.es", target)}
    return {side: str(path) for side, path in files.items()}


def opened_pairs(train, **keys):
    return opened(train, **{"arch": "encoder-decoder", "seq_len": 32, "valid": 0} | keys)


def pairs_in(samples, numbers):
    """The text of byte-tokenised pairs."""
    batch = samples.batch(numbers)
    return [
        tuple(bytes(ids[: ids.index(END)]).decode() for ids in pair)
        for pair in zip(batch.source.tolist(), batch.targets.tolist(), strict=True)
    ]


def one_epoch(data):
    return sorted(pairs_in(data.train, range(sum(data.train.order.sizes))))


def as_bytes(*texts):
    """What the byte tokenizer must make of these documents."""
    return [[*text.encode(), END] for text in texts]


def write_pair(prefix, sequences, dtype="int32", document_starts=None, modes=False):
    """A pair as another program would write it, with none of the package's code."""
    lengths = [len(sequence) for sequence in sequences]
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    starts = range(len(sequences) + 1) if document_starts is None else document_starts
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, TYPE_CODES[dtype], len(lengths), len(starts))
    tables = struct.pack(f"<{len(lengths)}i{len(lengths)}q{len(starts)}q", *lengths, *offsets, *starts)
    write(Path(f"{prefix}.idx"), header + tables + bytes(len(lengths) if modes else 0))
    write(Path(f"{prefix}.bin"), b"".join(np.array(sequence, dtype).tobytes() for sequence in sequences))
    return prefix


def read_pair(prefix):
    """The documents of a pair that has one sequence to a document, with none of the package's code."""
    index, content = Path(f"{prefix}.idx").read_bytes(), Path(f"{prefix}.bin").read_bytes()
    _, code, count, _ = struct.unpack_from("<QBQQ", index, 9)
    dtype = next(name for name in TYPE_CODES if TYPE_CODES[name] == code)
    lengths = struct.unpack_from(f"<{count}i", index, 34)
    offsets = struct.unpack_from(f"<{count}q", index, 34 + 4 * count)
    documents = [
        np.frombuffer(content, dtype, n, at).tolist() for n, at in zip(lengths, offsets, strict=True)
    ]
    assert sum(lengths) * np.dtype(dtype).itemsize == len(content)
    return documents


def word_tokenizer(path, vocab, added=()):
    """Splits at white space and looks each word up in `vocab`."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, "?" if "?" in vocab else "<none>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(list(added))
    return write(path, tokenizer.to_str())


def bpe_files(folder):
    """A vocab.json and merges.txt in GPT-2's format. Returns the former."""
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    alphabet = [chr(byte) for byte in visible] + [chr(256 + n) for n in range(256 - len(visible))]
    merges = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ"), ("Ġ", "Ġ"), ("i", "n"), ("#", "#")]
    tokens = [*alphabet, *("".join(pair) for pair in merges), "<|endoftext|>"]
    write(folder / "merges.txt", "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in merges))
    return write(folder / "vocab.json", json.dumps({token: number for number, token in enumerate(tokens)}))


def bpe_definition(folder, special=("<|endoftext|>",)):
    """The same as the content of a tokenizer.json, with these special tokens."""
    vocab = json.loads(bpe_files(folder).read_text())
    merges = [line.split() for line in (folder / "merges.txt").read_text().splitlines()[1:]]
    (folder / "vocab.json").unlink(), (folder / "merges.txt").unlink()
    vocab |= {
        token: len(vocab) + at for at, token in enumerate(each for each in special if each not in vocab)
    }
    return gpt2_in_first_format(vocab, merges, list(special))


def starting(token, token_id):
    """A post-processor that puts the token before a text."""
    pieces = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    pair, special = [*pieces, {"Sequence": {"id": "B", "type_id": 0}}], {"id": token, "ids": [token_id]}
    tokens = {token: special | {"tokens": [token]}}
    return {"type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": tokens}


def starting_tokenizer(folder, settings=()):
    """Like Llama's, it puts <s>, id 264, before a text. 263 ends a document, 265 a turn and 266 a call."""
    definition = bpe_definition(folder, ("<|endoftext|>", "<s>", "<turn>", "<call>"))
    write(folder / "tokenizer.json", json.dumps(definition | {"post_processor": starting("<s>", 264)}))
    if settings is not None:
        usual = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": "<s>",
            "eos_token": "<|endoftext|>",
        }
        write(folder / "tokenizer_config.json", json.dumps(usual | dict(settings)))
    return folder
