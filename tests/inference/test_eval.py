import json
import math
import shutil

import pytest
import torch
import torch.nn.functional as F

import megadeep
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.inference.evaluation import evaluate
from megadeep.inference.request import Request
from tests.commands import MEGADEEP, call, run
from tests.data.support import bpe_files, jsonl, write
from tests.ranks import launches, start
from tests.runs import layout, lines
from tests.trained import trained


def evaluated(capsys, *words):
    status, out, err = call(capsys, "eval", *words, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def valid_loss(folder):
    return lines(folder / "metrics.jsonl")[-1]["valid_loss"]


def evaluate_as_rank(request, launch, out):
    torch.set_num_threads(1)
    if result := evaluate(request, launch):
        out.write_text(json.dumps(result))


@pytest.mark.parametrize(
    ("arch", "ranks", "words", "degrees"),
    [
        ("decoder", 1, ["train.micro_batch=5"], [1, 1, 1]),
        ("decoder", 4, ["parallel.tensor=2", "parallel.pipeline=1"], [2, 1, 2]),
        ("decoder", 3, ["parallel.context=3"], [1, 1, 1, 3]),
        ("encoder", 4, ["parallel.context=2"], [1, 2, 1, 2]),
        ("encoder", 4, ["parallel.data=2", "train.micro_batch=5"], [1, 2, 2]),
        ("encoder-decoder", 3, [], [1, 3, 1]),
        ("encoder-decoder", 4, ["parallel.tensor=2"], [2, 2, 1]),
    ],
)
@pytest.mark.slow
def test_it_equals_the_runs_last_valid_loss_on_any_layout(
    tmp_path, tmp_path_factory, arch, ranks, words, degrees
):
    folder, out = trained(tmp_path_factory, arch), tmp_path / "result"
    request = Request(str(folder), None, words)
    for process in [start(evaluate_as_rank, request, launch, out) for launch in launches(ranks)]:
        process.join(100)
        assert process.exitcode == 0
    result = json.loads(out.read_text())
    assert result["loss"] == pytest.approx(valid_loss(folder), rel=1e-6)
    assert (list(result["layout"].values()), result["sequences"]) == (degrees, 17)


@pytest.mark.slow
def test_it_starts_its_own_ranks_and_prints_one_value_in_the_runs_precision(tmp_path_factory):
    folder = trained(tmp_path_factory, "encoder-decoder", layout() | {"train.precision": "bf16"})
    status, out, err = run(*MEGADEEP, "eval", folder, "--json", "parallel.pipeline=2")
    assert status == 0, err
    assert json.loads(out)["loss"] == pytest.approx(valid_loss(folder), rel=1e-6)


def test_each_token_of_a_text_counts_once(capsys, tmp_path, tmp_path_factory):
    folder, text = trained(tmp_path_factory, "decoder"), "Ünïcode, and a length that fills no row. " * 3
    found = evaluated(capsys, folder, "--data", write(tmp_path / "a [b].txt", text))
    ids, model = torch.tensor([*text.encode(), 256]), megadeep.load(folder)
    rows = zip(ids[:-1].split(24), ids[1:].split(24), strict=True)
    total = sum(F.cross_entropy(model(x[None])[0], y, reduction="sum").item() for x, y in rows)
    assert (found["tokens"], found["bytes"]) == (len(ids) - 1, len(ids) - 2)
    assert found["loss"] == pytest.approx(total / found["tokens"], rel=1e-5)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert found["bits_per_byte"] == pytest.approx(total / math.log(2) / found["bytes"], rel=1e-5)


@pytest.mark.slow
def test_pairs_that_are_too_long_are_counted_aloud(capsys, tmp_path, tmp_path_factory):
    source, target = write(tmp_path / "s.txt", "ab\ncd\n" + "e" * 99), write(tmp_path / "t.txt", "xyz\nw\nv")
    aligned = json.dumps({"source": str(source), "target": str(target)})
    found = evaluated(capsys, trained(tmp_path_factory, "encoder-decoder"), "--data", aligned)
    assert (found["tokens"], found["bytes"], "1 of 3 pairs left out" in found["notes"][0]) == (6, 4, True)


@pytest.mark.slow
def test_the_checkpoint_brings_its_tokenizer(capsys, tmp_path, tmp_path_factory):
    (tmp_path / "gone").mkdir()
    vocab, text = bpe_files(tmp_path / "gone"), "in the 你好 naïve in the end"
    tokens = len(load_tokenizer(str(vocab)).encode([text])[0])
    folder = trained(tmp_path_factory, "decoder", layout() | {"data.tokenizer": vocab})
    shutil.rmtree(tmp_path / "gone")
    assert evaluated(capsys, folder)["loss"] == pytest.approx(valid_loss(folder), rel=1e-6)
    found = evaluated(capsys, folder, "--data", write(tmp_path / "a.jsonl", jsonl(["a", text])))
    assert (found["tokens"], found["bytes"]) == (tokens + 2, len(text.encode()))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--data", "absent.txt"], "absent.txt"),
        (["--data", "builtin:python-docs-pairs"], "holds sentence pairs"),
        (["model.layers=2"], "eval cannot set model.layers"),
        (["data.seq_len=25"], "beyond the 24 positions"),
        (["data.valid=0"], "has no validation data"),
        (["parallel.pipeline=4"], "more stages"),
    ],
)
def test_a_mistake_is_one_message(capsys, tmp_path_factory, words, message):
    status, out, err = call(capsys, "eval", trained(tmp_path_factory, "decoder"), *words)
    assert (status, out, err.count("\n"), message in err) == (2, "", 1, True)
