"""Training on `builtin:hops`: the shares wrong, against the checkpoint's model, and the other commands."""

import json

import pytest
import torch

import megadeep
from megadeep.train.inputs import checked_data
from tests.commands import call
from tests.data.test_hops import NONE, naive_labels
from tests.gpu.support import GPU, command_on_gpus
from tests.runs import layout, lines, overrides, train

# 29 sequences fill no layout's last micro-batch. The rate is so low that the answers still vary.
HOPS = {
    "model.layers": 4,
    "data.seq_len": 96,
    "data.valid_samples": 29,
    "train.steps": 4,
    "train.eval_every": 2,
    "train.micro_batch": 3,
    "optimizer.lr": 3e-4,
}


def trained(folder, *settings):
    return train(folder, HOPS, *settings, base="tiny-hops")


def shares(line):
    return {key: value for key, value in line.items() if key.startswith("wrong/")}


def logged(run):
    return [shares(line) for line in lines(run.folder / "metrics.jsonl")]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("hops"))


@pytest.mark.slow
def test_the_shares_and_the_loss_are_those_of_the_checkpoints_model(whole):
    data = checked_data(megadeep.load_config("tiny-hops", overrides(whole.folder, HOPS)))
    tokens = torch.from_numpy(data.valid.batch(range(29)).inputs)
    labels, logits = (
        torch.tensor([naive_labels(row) for row in tokens.tolist()]),
        megadeep.load(whole.folder)(tokens),
    )
    expected = {}
    for hops in range(1, 9):
        counted = (tokens[:, :1] == NONE + hops) & (labels != NONE)
        expected[f"wrong/hops-{hops}"] = (logits.argmax(dim=2) != labels)[counted].double().mean().item()
    assert len(set(expected.values())) > 4
    assert logged(whole)[::2] == [{}, {}] and logged(whole)[3] == expected
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
    assert lines(whole.folder / "metrics.jsonl")[-1]["valid_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert f"step 4: share wrong: k=1 {expected['wrong/hops-1']:.1%}, k=2 " in whole.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (layout(tensor=4), layout(pipeline=2, data=2)),
        (
            GPU | layout(tensor=2, data=2),
            GPU | layout(2, 2) | {"parallel.sequence": True, "parallel.schedule": "dualpipev"},
        ),
        ({"parallel.context": 3}, layout(tensor=2) | {"parallel.context": 2, "parallel.sequence": True}),
    ],
    ids=["cpu", "gpu", "context"],
)
def test_every_layout_gives_one_processs_figures_across_a_resume(tmp_path, whole, before, after):
    trained(tmp_path, before, {"train.stop_after": 2})
    run = trained(tmp_path, after, {"train.stop_after": None})
    assert logged(run) == logged(whole)
    for key in ("loss", "grad_norm"):
        assert run.column(key) == pytest.approx(whole.column(key), rel=1e-5)


@pytest.mark.slow
def test_eval_gives_the_logged_shares(tmp_path, whole):
    expected = logged(whole)[-1]
    split = "run.device=cuda", "parallel.tensor=2", "parallel.pipeline=2"
    statuses, out, err = command_on_gpus(tmp_path, 4, "eval", whole.folder, "--json", *split)
    assert statuses == [0] * 4, err
    assert shares(json.loads(out)) == expected

    _, out, _ = command_on_gpus(tmp_path, 1, "eval", whole.folder)
    assert f"k=7 {expected['wrong/hops-7']:.1%}, k=8 {expected['wrong/hops-8']:.1%}\n" in out


@pytest.mark.slow
def test_eval_reads_all_that_is_held_out_and_leaves_out_a_k_with_no_label(tmp_path, whole):
    words = "--json", "--data", "builtin:hops", "data.seq_len=4", "train.micro_batch=1000"
    result = json.loads(command_on_gpus(tmp_path, 1, "eval", whole.folder, *words)[1])
    assert result["sequences"] == 8000 and list(shares(result)) == ["wrong/hops-1"]


@pytest.mark.slow
def test_text_is_refused(tmp_path, capsys, whole):
    statuses, _, err = command_on_gpus(tmp_path, 1, "eval", whole.folder, "--data", "builtin:python-docs")
    assert statuses != [0] and "must both use it or neither" in err
    status, _, err = call(capsys, "generate", whole.folder)
    assert status and "without a tokenizer" in err


@pytest.mark.slow
def test_inspect_shows_a_steps_tokens_and_labels(capsys, whole):
    batch = checked_data(megadeep.load_config("tiny-hops", overrides(whole.folder, HOPS))).train.batch(
        range(12, 24)
    )
    samples = json.loads(call(capsys, "inspect", whole.folder, "--batch", 2, "--json")[1])["samples"]
    assert [sample["ids"] for sample in samples] == batch.inputs.tolist()
    assert [sample["labels"] for sample in samples] == batch.targets.tolist()
    printed = call(capsys, "inspect", whole.folder, "--batch", 2)[1].splitlines()
    spelt = ["".join("abcdefgh-12345678"[each] for each in ids[0]) for ids in batch[:2]]
    assert [line.strip() for line in printed[1:3]] == spelt


def test_the_deep_and_the_wide_model_have_the_same_size(capsys):
    deep, wide = (
        json.loads(call(capsys, "plan", "tiny-hops", *shape, "--json")[1])["parameters"]
        for shape in ([], ["model.layers=4", "model.hidden=64"])
    )
    assert deep == 190_560 and wide == pytest.approx(deep, rel=0.01)
