"""A whole file in another tool's format is named for what it is, and never trained on as junk."""

import base64
import bz2
import gzip
import io
import json
import struct
import tarfile
import zipfile

import numpy as np
import pyarrow
import pytest
import safetensors.numpy

from megadeep.data.indexed.summary import summarise
from megadeep.data.text.direct import read_direct
from megadeep.data.text.reading import ReadOptions
from megadeep.data.tokenizer.core import ByteTokenizer
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.errors import UserError
from tests.data.support import as_bytes, jsonl, prepare, read_pair, write, write_pair

IDS = np.random.default_rng(0).integers(1, 50_257, 2000) // np.tile([1, 1, 1, 1, 200], 400)
LINES = jsonl(["one", "two"])
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def saved(save):
    save(buffer := io.BytesIO())
    return buffer.getvalue()


def arrow(buffer, new_writer=pyarrow.ipc.new_stream):
    table = pyarrow.table({"text": ["one", "two"] * 100})
    with new_writer(buffer, table.schema) as writer:
        writer.write_table(table)


def tar(buffer):
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("0001.txt"))


def zipped(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.jsonl", LINES * 100)


DATASETS = {
    "data-00000-of-00001.arrow": (saved(arrow), "Arrow"),
    "stream": (saved(arrow), "Arrow"),
    "table": (saved(lambda buffer: arrow(buffer, pyarrow.ipc.new_file)), "Arrow"),
    "shard.00000.mds": (struct.pack("<200I", *range(200)), "MDS"),
    "shard-000000.tar": (saved(tar), "WebDataset"),
    "corpus.tgz": (gzip.compress(saved(tar)) + bytes(500), "tar xf"),
    "corpus.zip": (saved(zipped), "unzip"),
    "c4-train.tfrecord-00000-of-01024": ((struct.pack("<QI", 256, 7) + b"\n" * 260) * 3, "TFRecord"),
    "tokens.safetensors": (safetensors.numpy.save({"ids": IDS}), "safetensors"),
    "model.gguf": (b"GGUF" + struct.pack("<IQQ", 3, 0, 0) * 20, "GGUF"),
    "fineweb_train_000001.bin": (struct.pack("<256i", 20240520, 1, *[0] * 254), "llm.c"),
    "train.bin": (IDS.astype("<u2").tobytes(), "data.token_dtype"),
    "part-0.npy": (IDS.astype("<u4").tobytes(), "data.token_dtype"),
    "array.npy": (saved(lambda buffer: np.save(buffer, IDS)), "NumPy"),
    "a.parquet": (LFS_POINTER, "git lfs pull"),
}


def refusal(path, *options):
    with pytest.raises(UserError) as caught:
        prepare(path, "--out", path.parent / "out", "--skip-bad", *options)
    with pytest.raises(UserError) as in_training:
        read_direct(str(path), ByteTokenizer(), ReadOptions())
    assert str(in_training.value) == str(caught.value)
    assert "damaged" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("name", DATASETS)
def test_another_tools_dataset_is_named_alone_and_beside_a_readme(tmp_path, name):
    content, hint = DATASETS[name]
    path = write(tmp_path / "in" / name, content)
    write(tmp_path / "in" / "README", "About")
    message = refusal(path)
    assert message.startswith(f"{path} is ") and hint in message.removeprefix(str(path))
    assert refusal(path.parent) == message


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("state.json", {"_data_files": [{"filename": "data.arrow"}]}, "save_to_disk"),
        ("dataset_dict.json", {"splits": ["train", "test"]}, "save_to_disk"),
        ("index.json", {"shards": [{"column_encodings": ["str"]}], "version": 2}, "MDS"),
        ("index.json", {"chunks": [{"chunk_bytes": 8}], "config": {}}, "LitData"),
    ],
)
def test_another_tools_folder_is_known_by_its_index(tmp_path, name, content, hint):
    write(tmp_path / "in" / "dataset_info.json", json.dumps({"features": {}}, indent=2))
    write(tmp_path / "in" / name, json.dumps(content, indent=2))
    assert hint in refusal(tmp_path / "in")


def test_an_archive_that_strays_among_text_is_left_out(tmp_path, capsys):
    write(tmp_path / "in" / "a.txt", "text " * 200)
    write(tmp_path / "in" / "old.zip", saved(zipped))
    prepare(tmp_path / "in", "--out", tmp_path / "out")
    assert "files left out as not text: 1" in capsys.readouterr().out


@pytest.mark.parametrize("dtype", ["<u2", "<u4", ">u2"])
def test_token_ids_under_any_name_are_not_text(tmp_path, dtype):
    with pytest.raises(UserError, match=r"not a text file.*data\.token_dtype"):
        prepare(write(tmp_path / "tokens", IDS.astype(dtype).tobytes()), "--out", tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "content", "hint"),
    [
        ("wiki_00", LINES, "--format jsonl"),
        ("train.jsonl.00", "\n" + LINES, "--format jsonl"),
        ("a.txt", jsonl(["long " * 100_000]), "--format jsonl"),
        ("a.csv", "1,one\n2,two\n", "CSV"),
        ("a.TSV", "one\tuno\n", "CSV"),
        ("export", '"id";"text"\n1;one\n', "CSV"),
        ("pairs.txt", "source\ttarget\none\tuno\n", "CSV"),
    ],
    ids=lambda value: value[:16],
)
@pytest.mark.parametrize("save", [str.encode, lambda text: bz2.compress(text.encode("utf-16"))])
def test_records_become_one_document_only_on_request(tmp_path, name, content, hint, save):
    path = write(tmp_path / "in" / name, save(content))
    assert hint in refusal(path)
    assert refusal(path.parent) == refusal(path)
    prepare(path, "--out", tmp_path / "out", "--format", "text")
    assert read_pair(tmp_path / "out") == as_bytes(content)


@pytest.mark.parametrize("start", ["text\n", "Well, text, too\n", "{curly}", "GGUF is", "PAR1", "PK"])
def test_prose_that_begins_like_a_format_is_prose(tmp_path, start):
    prepare(write(tmp_path / "a.bin", start + " and so on"), "--out", tmp_path / "out")
    assert read_pair(tmp_path / "out") == as_bytes(start + " and so on")


RANKS = [base64.b64encode(bytes([byte])).decode() for byte in range(33, 99)]
TOKENIZERS = {
    "tokenizer.model": (b"\n\x0e\n\x05<unk>\x15\0\0\0\0\x18\x02\n\x0c\n\x03<s>\x15", "SentencePiece"),
    "cl100k_base.tiktoken": (
        "".join(f"{token} {rank}\n" for rank, token in enumerate(RANKS)),
        "tiktoken file",
    ),
    "tekken.json": (json.dumps({"config": {}, "vocab": [{"rank": 0, "token_bytes": "AA=="}]}), "Tekken"),
    "vocab.txt": ("[PAD]\n[unused0]\n[UNK]\nthe\n", "WordPiece"),
    "model.gguf": (DATASETS["model.gguf"][0], "GGUF model"),
    "tokenizer.json": (LFS_POINTER, "Git LFS"),
}


@pytest.mark.parametrize("name", TOKENIZERS)
def test_another_tools_tokenizer_is_named_as_a_file_and_in_a_folder(tmp_path, name):
    content, what = TOKENIZERS[name]
    for path in (write(tmp_path / name, content), tmp_path):
        with pytest.raises(UserError, match=f"{name} is [^;]*{what}.*; .*`"):
            load_tokenizer(str(path))


def test_another_tools_meta_json_is_passed_over_but_a_cut_one_of_ours_is_not(tmp_path):
    prefix = write_pair(tmp_path / "theirs", [[1, 2, 3]])
    write(tmp_path / "theirs.meta.json", json.dumps({"version": 3, "tokenizer": "gpt2", "tokens": 3}))
    assert summarise(str(prefix), verify=True).documents == 1
    prepare(write(tmp_path / "a.txt", "text"), "--out", tmp_path / "ours")
    meta = (tmp_path / "ours.meta.json").read_text()
    for content, message in [(meta[:50], "damaged"), (meta.replace('"version": 1', '"version": 3'), "newer")]:
        write(tmp_path / "ours.meta.json", content)
        with pytest.raises(UserError, match=message):
            summarise(str(tmp_path / "ours"), verify=False)
