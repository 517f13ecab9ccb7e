"""megatron-core's own reader and builder say whether the format is right."""

import numpy as np
import pytest

from megadeep.data.indexed.summary import summarise
from tests.data.support import jsonl, opened, prepare, word_tokenizer, write

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module")
def megatron():
    return pytest.importorskip("megatron.core.datasets.indexed_dataset")


@pytest.mark.parametrize(
    ("largest_id", "dtype"), [(65_535, np.uint16), (65_536, np.int32), (100_000, np.int32)]
)
def test_megatron_reads_what_prepare_writes_and_builds_the_same_bytes(megatron, tmp_path, largest_id, dtype):
    words = word_tokenizer(tmp_path / "words.json", {"a": 0, "</s>": 1, "z": largest_id})
    prepare(
        write(tmp_path / "a.jsonl", jsonl(["a z a", "z"])), "--out", tmp_path / "ours", "--tokenizer", words
    )
    documents = [[0, largest_id, 0, 1], [largest_id, 1]]

    dataset = megatron.IndexedDataset(str(tmp_path / "ours"))
    assert [dataset[number].tolist() for number in range(len(dataset))] == documents

    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "theirs.bin"), dtype)
    for document in documents:
        builder.add_document(document, [len(document)])
    builder.finalize(str(tmp_path / "theirs.idx"))
    for suffix in ("bin", "idx"):
        assert (tmp_path / f"ours.{suffix}").read_bytes() == (tmp_path / f"theirs.{suffix}").read_bytes()


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("multimodal", [False, True])
def test_what_megatron_builds_trains_token_for_token(megatron, tmp_path, dtype, multimodal):
    largest_id = min(np.iinfo(dtype).max, 100_000)
    builder = megatron.IndexedDatasetBuilder(str(tmp_path / "a.bin"), dtype, multimodal)
    builder.add_document([1, 2, 3, 4, 5], [2, 3], modes=[0, 1])
    builder.add_document([largest_id, 6], [2], modes=[0])
    builder.finalize(str(tmp_path / "a.idx"))

    inputs, targets, _ = opened(tmp_path / "a", seq_len=6, valid=0).train.batch([0])
    assert [inputs[0, 0], *targets[0]] == [1, 2, 3, 4, 5, largest_id, 6]
    summary = summarise(str(tmp_path / "a"), verify=True)
    assert (summary.documents, summary.sequences) == (2, 3)
