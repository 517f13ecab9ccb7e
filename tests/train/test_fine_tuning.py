"""Packed examples train as each would alone, with its loss masked by hand."""

import json
import random

import pytest
import torch
import torch.nn.functional as F

from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import Store
from tests.commands import call
from tests.data.support import bpe_files, prepare, starting_tokenizer, write
from tests.data.test_examples import TEMPLATE, records, turns
from tests.gpu.support import BF16, GPU, command_on_gpus
from tests.model.reference import Reference
from tests.runs import assert_same_bits, layout, lines, small_config, train

END, LENGTH = 256, 128
SHAPE = {"model.layers": 2, "model.dropout": 0, "data.seq_len": LENGTH, "data.valid": 0, "train.steps": 1}


def words(pick):
    return "".join(pick.choices("abcdef", k=pick.randint(1, 4)))


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """Settings under which one step is one epoch; and each example's ids, with whether they count."""
    folder, pick, listed, examples, rows, room = (
        tmp_path_factory.mktemp("task"),
        random.Random(0),
        [],
        [],
        0,
        0,
    )
    while True:
        texts = [words(pick) for _ in range(pick.choice([2, 4]))]
        if len(texts) == 2:
            record, parts = (
                {"prompt": texts[0], "completion": texts[1]},
                [[*texts[0].encode()], [*texts[1].encode(), END]],
            )
        else:
            record = {"messages": turns(*texts)}
            asked = [[*f"<user>{text}".encode(), END, *b"<assistant>"] for text in texts[0::2]]
            parts = [asked[0], [*texts[1].encode(), END], asked[1], [*texts[3].encode(), END]]
        size = sum(map(len, parts)) - 1
        rows, room = (rows, room - size) if size <= room else (rows + 1, LENGTH - size)
        if rows > 4:
            break
        listed.append(record)
        examples.append([(token, at % 2) for at, part in enumerate(parts) for token in part])
    (folder / "t.jinja").write_text(TEMPLATE)
    data = {"data.train": records(folder / "a.jsonl", *listed), "data.chat_template": folder / "t.jinja"}
    return SHAPE | data | {"train.global_batch": 4}, examples


def by_hand(settings, weights, examples):
    """The mean loss, and its gradients."""
    weights = {name: value for name, value in weights.items() if "exp_avg" not in name}
    reference, losses = (
        Reference(small_config("/", settings, {"model.attend_across_documents": True}).model, weights),
        [],
    )
    for example in examples:
        ids, counted = torch.tensor(example).T
        losses.append(
            F.cross_entropy(reference.logits(ids[None, :-1])[0], ids[1:], reduction="none")[counted[1:] == 1]
        )
    (loss := torch.cat(losses).mean()).backward()
    return loss.item(), {name: value.grad.float() for name, value in reference.weights.items()}


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"model.positions": "rope", "model.attend_across_documents": False},
        layout(2, 2) | {"parallel.sequence": True},
        layout(1, 2, 2) | GPU | {"model.positions": "rope"},
        pytest.param({"parallel.context": 2}, marks=pytest.mark.slow),
        pytest.param({"parallel.context": 3, "model.positions": "rope"} | GPU, marks=pytest.mark.slow),
    ],
    ids=["one process", "rope", "2x2", "GPUs", "context 2", "context 3"],
)
def test_loss_and_gradients_are_those_of_each_example_alone(tmp_path, task, change):
    settings, examples = task
    run = train(tmp_path, settings, change)
    loss, gradients = by_hand(settings | change, run.first, examples)
    assert len(examples) > 8
    assert run.column("tokens") == [sum(counts for example in examples for _, counts in example)]
    assert run.column("loss") == pytest.approx([loss], rel=1e-6)
    torch.testing.assert_close(run.gradients, gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_variable_length_attention_and_graphs_keep_examples_apart(tmp_path, task):
    settings = task[0] | {"train.steps": 3, "monitor.layers_every": 0}
    run = train(tmp_path / "gpu", settings, GPU, BF16, layout(1, 2), {"train.cuda_graphs": True})
    exact = train(tmp_path / "cpu", settings)
    assert "a replay matches" in run.output
    assert run.column("loss") == pytest.approx(exact.column("loss"), rel=2e-3)
    for name, wanted in exact.gradients.items():  # A key's bias has no gradient but rounding.
        assert name.endswith("k.bias") or (run.gradients[name] - wanted).norm() < 0.03 * wanted.norm(), name


def test_packing_changes_no_examples_loss(capsys, tmp_path, task):
    settings, examples = task
    run = train(tmp_path / "run", settings)
    expected = by_hand(settings, run.last, examples)[0]
    for length in (LENGTH, max(map(len, examples)) - 1):
        words = "eval", run.folder, f"data.seq_len={length}", "--data", settings["data.train"], "--json"
        assert json.loads(command_on_gpus(tmp_path, 1, *words)[1])["loss"] == pytest.approx(
            expected, rel=1e-6
        )
    shown = call(capsys, "inspect", run.folder, "--batch", 1)[1]
    assert "<assistant>" in shown


@pytest.mark.parametrize("across", [True, False])
def test_text_is_validated_as_ever_beside_examples(tmp_path, task, across):
    texts = records(tmp_path / "valid.jsonl", *({"text": f"document {n}"} for n in range(40)))
    settings = task[0] | {"data.valid": texts, "model.attend_across_documents": across, "optimizer.lr": 0}
    settings |= {"optimizer.min_lr": 0}
    tuned = train(tmp_path / "tuned", settings)
    plain = train(tmp_path / "plain", settings, {"data.train": "builtin:python-docs"})
    found, expected = (lines(each.folder / "metrics.jsonl")[0]["valid_loss"] for each in (tuned, plain))
    assert found == pytest.approx(expected, rel=1e-6)


def test_a_resume_is_exact_and_checkpoints_keep_the_template(tmp_path, task):
    settings = task[0] | {"train.steps": 5, "train.global_batch": 2}
    whole = train(tmp_path / "whole", settings)
    settings |= {"data.chat_template": write(tmp_path / "t.jinja", TEMPLATE)}
    train(tmp_path / "parts", settings, {"train.stop_after": 3})
    (tmp_path / "t.jinja").unlink()
    assert_same_bits(train(tmp_path / "parts", settings).last, whole.last)
    train(tmp_path / "text", SHAPE, {"train.init_from": whole.folder})
    kept = Checkpoint(Store(tmp_path / "text").path(1)).tokenizer().record.chat
    assert kept.render(turns("a"), prompting=True) == "<user>a<|end|><assistant>"


def template_of(run):
    return Checkpoint(Store(run.folder).path(1)).tokenizer().record.templates


def test_a_later_run_inherits_the_template_that_its_model_learned(tmp_path, task):
    stock = TEMPLATE.replace("<{{ m.role }}>", "## {{ m.role }}").replace("<assistant>", "## assistant")
    bpe_files(folder := tmp_path / "tokenizer"), write(folder / "chat_template.jinja", stock)
    settings = task[0] | {"data.tokenizer": folder}
    later = settings | {"data.chat_template": None, "train.init_from": train(tmp_path / "a", settings).folder}
    told = train(tmp_path / "told", later, {"data.chat_template": settings["data.chat_template"]})
    split = train(tmp_path / "split", later, GPU, layout(2))
    assert split.column("loss") == pytest.approx(told.column("loss"), rel=1e-6)

    pairs = records(tmp_path / "pairs.jsonl", {"prompt": "a", "completion": "b"})
    for name, source in (("pairs", pairs), ("chats", settings["data.train"])):
        prepare(source, "--out", tmp_path / name, "--tokenizer", folder)
    without_chats = train(tmp_path / "b", later, {"data.train": tmp_path / "pairs"})
    assert template_of(split) == template_of(without_chats) == {"default": TEMPLATE}
    replaced = train(tmp_path / "c", later, {"data.train": tmp_path / "chats"})
    assert template_of(replaced) == {"default": stock} and "another template" in replaced.output


def test_a_run_keeps_its_tokenizer_when_the_folder_comes_to_mean_more(tmp_path):
    """As it has for a run that began when only tokenizer.json was read."""
    starting_tokenizer(folder := tmp_path / "tokenizer", settings=None)
    settings = SHAPE | {"data.tokenizer": folder, "train.steps": 3}
    whole = train(tmp_path / "whole", settings)
    for name, more in (("start", {}), ("added", {"extra_special_tokens": ["the"], "pad_token": "<new>"})):
        (folder / "tokenizer_config.json").unlink(missing_ok=True)
        train(tmp_path / name, settings, {"train.stop_after": 2})
        write(folder / "tokenizer_config.json", json.dumps({"bos_token": "<s>"} | more))
        assert_same_bits(train(tmp_path / name, settings).last, whole.last)
