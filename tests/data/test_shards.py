"""Many shards, other tools' token files, and files that change under a run."""

import io
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

from megadeep.data.indexed.summary import summarise
from megadeep.errors import UserError
from tests.data.support import aligned, opened, opened_pairs, prepare, write, write_pair

IDS = np.arange(300, 381)


def epoch(data):
    return sorted(data.train.batch(range(sum(data.train.order.sizes))).inputs.ravel().tolist())


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def llmc(magic, version, dtype):
    return struct.pack("<3i", magic, version, len(IDS)).ljust(1024, b"\0") + IDS.astype(dtype).tobytes()


@pytest.mark.parametrize("name", ["", "*", "*.bin", "*.idx", "part-?", "**/*.bin"])
def test_a_folder_or_glob_of_shards_reads_like_their_list(tmp_path, name):
    listed = [str(write_pair(tmp_path / f"part-{n}", [IDS + 100 * n])) for n in range(3)]
    write(tmp_path / "README.md", "Not to be trained on.")
    data = opened(tmp_path / name)
    assert data.identity == opened(listed).identity
    assert "237 tokens in 3 shards, 100.0% of the samples" in data.describe(1)[0]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("b.jsonl", "both token files and text"),
        ("b.bin", r"b\.idx is missing"),
        ("val.npy", "like validation"),
    ],
)
def test_a_folder_that_holds_more_than_training_shards_is_refused(tmp_path, other, message):
    write_pair(tmp_path / "a", [IDS])
    write(tmp_path / other, "{}")
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_many_shards_keep_few_files_open_and_all_validate(tmp_path):
    for n in range(400):
        write_pair(tmp_path / str(n), [[n] * 12])
    before = len(os.listdir("/dev/fd"))
    data = opened(tmp_path, valid=0.2)
    assert epoch(data) == sorted([*range(400)] * 8)
    assert set(data.valid.batch(range(len(data.valid))).inputs[:, 0]) == set(range(400))
    assert len(os.listdir("/dev/fd")) - before <= 128


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("train.bin", IDS.astype("<u2").tobytes(), "uint16"),
        ("part-0.npy", IDS.astype("<u4").tobytes(), "uint32"),
        ("000.ds", IDS.astype("<u2").tobytes(), "uint16"),
        ("real.npy", npy(IDS.astype(">i4").reshape(9, 9)), None),
        ("gpt2.bin", llmc(20240520, 1, "<u2"), None),
        ("llama.bin", llmc(20240801, 7, "<u4"), None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_token_file_is_read_if_it_or_the_user_names_its_type(tmp_path, name, content, dtype):
    path = write(tmp_path / name, content)
    write(tmp_path / "000.ds.index", bytes(8))
    for train in (path, tmp_path):
        assert epoch(opened(train, valid=0, token_dtype=dtype)) == IDS[:80].tolist()
        if dtype:
            with pytest.raises(UserError, match=r"set data\.token_dtype"):
                opened(train)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.bin", IDS.astype("<u4").tobytes(), r"set data\.token_dtype=uint32"),
        ("a.bin", bytes(99), "cut, or holds another type"),
        ("a.bin", b"", "is empty"),
        ("a.bin", llmc(20240520, 1, "<u2")[:-2], "it is cut"),
        ("a.npy", npy(IDS * 0.5), "array of float64"),
        ("a.npy", npy(IDS)[:20], "no readable .npy header"),
        ("a.bin", b"LITPKDS" + bytes(99), "LitGPT"),
        ("chunk-0-0.bin", bytes(98), "LitData"),
        ("shard.00000.mds", bytes(98), "MosaicML"),
        ("a.ds.index", bytes(8), "datatrove"),
        ("a.idx", b"TNTIDX\0\0" + struct.pack("<2Q", 1, 8), r"'lazy'.*data\.token_dtype=uint16"),
        ("a.idx", b"HUFFIDX\0\0" + bytes(40), "Huffman"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_read_is_named_for_what_it_is(tmp_path, name, content, message):
    write(tmp_path / "index.json", "{}")
    with pytest.raises(UserError, match=message) as caught:
        opened(write(tmp_path / name, content), token_dtype="uint16")
    assert "damaged" not in str(caught.value)


def test_fairseqs_index_has_no_documents(tmp_path):
    write(tmp_path / "a.bin", IDS.astype("<u4").tobytes())
    write(tmp_path / "a.idx", b"MMIDIDX\0\0" + struct.pack("<QBQ2i2q", 1, 9, 2, 1, 80, 0, 4))
    assert epoch(opened(tmp_path / "a", valid=0)) == IDS[:80].tolist()
    assert summarise(str(tmp_path / "a"), verify=True).documents == 2


def cut(path):
    os.truncate(path, 4)


def replace(path):
    os.replace(write(path.with_name("new"), path.read_bytes()[::-1]), path)


@pytest.mark.parametrize("harm", [cut, replace, Path.unlink])
@pytest.mark.parametrize("name", ["p.bin", "p.idx"])
def test_a_file_that_changes_under_a_run_is_named_but_one_that_is_copied_over_is_read(tmp_path, name, harm):
    files = aligned(tmp_path, "a\nbb\n", "x\ny\n")
    prepare("--source", files["source"], "--target", files["target"], "--out", tmp_path / "p")
    data = opened_pairs(tmp_path / "p")
    before = data.train.batch([0, 1]).source
    os.replace(shutil.copy(tmp_path / name, tmp_path / "copy"), tmp_path / name)
    assert (data.train.batch([0, 1]).source == before).all()
    harm(tmp_path / name)
    with pytest.raises(UserError, match=rf"{name} (was cut, changed or replaced|cannot be read)"):
        data.train.batch([0, 1])
