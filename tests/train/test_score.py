"""`trainer.score`, against the checkpoint's model in one process."""

import json
import random
import re

import numpy as np
import pytest
import torch

import megadeep
from tests import standin
from tests.engine.comparison import TOLERANCE
from tests.gpu.support import BF16, GPU, standin_only
from tests.runs import assert_same_bits, events, layout, small_config, train

# Rows of 64, 32 and 16 tokens all occur.
SHAPE = {"model.layers": 4, "data.seq_len": 64, "data.valid": 0, "train.steps": 3, "train.global_batch": 8}
SEPARATE = {"model.attend_across_documents": False}
OWN = {
    "model.attention_class": "tests.model.own_classes:GatedAttention",
    "model.ffn_class": "tests.model.own_classes:ConvFeedForward",
    "model.positions": "learned",
}
_PICK = random.Random(0)
LENGTHS = [65, 0, 1, 2, 17, 18, 33, 34, 64, *(_PICK.randint(2, 20) for _ in range(14))]
SEQUENCES = [_PICK.choices([0, 258, 256, *range(97, 110)], k=length) for length in LENGTHS]


class Scores(megadeep.Callback):
    """Scores after step 2, which it saves. Each rank keeps its own result."""

    def __init__(self, sequences=SEQUENCES, counts=False):
        self.sequences, self.counts = sequences, counts

    def on_step(self, trainer, metrics):
        assert trainer.score([]) == [] and len(trainer.score(np.array([[1, 2]]))) == 1
        if trainer.step == 2:
            if self.counts:
                with standin.counted() as counts:
                    trainer.score(self.sequences)
                assert counts["nccl"] and not counts["connect"], counts["connect"]
            torch.save(trainer.score(self.sequences), trainer.checkpoint(2).parents[1] / f"{trainer.rank}.pt")
            trainer.save()


def assert_scores(run, ranks, sequences=SEQUENCES, precision="fp32"):
    (checkpoint,) = run.folder.glob("checkpoints/*02")
    model = megadeep.load(checkpoint, trust_code=True)
    first, *others = (torch.load(run.folder / f"{rank}.pt") for rank in range(ranks))
    for theirs in others:
        assert_same_bits(dict(enumerate(theirs)), dict(enumerate(first)))
    for found, ids in zip(first, map(torch.tensor, sequences), strict=True):
        want = torch.zeros(0)
        if len(ids) > 1:
            want = model(ids[None, :-1])[0].log_softmax(dim=1).gather(1, ids[1:, None])[:, 0].detach()
        torch.testing.assert_close(found, want, rtol=TOLERANCE[precision], atol=0)


SPLITS = {
    "sequence parallel, documents": layout(tensor=2) | SEPARATE | {"parallel.sequence": True},
    "zero-bubble, data": layout(pipeline=2, data=2) | {"parallel.schedule": "zero-bubble"},
    "dualpipev, own classes": layout(pipeline=2) | OWN | {"parallel.schedule": "dualpipev"},
    "tensor and pipeline": layout(2, 2) | {"train.micro_batch": 8, "model.positions": "rope"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPLITS)
def test_a_split_model_gives_the_checkpoints_scores(tmp_path, name):
    run = train(tmp_path, SHAPE, SPLITS[name], callbacks=[Scores()])
    assert_scores(run, small_config(tmp_path, SHAPE, SPLITS[name]).layout().ranks)


@pytest.mark.slow
def test_many_sequences_beside_packed_examples_change_no_bit_of_the_run(tmp_path):
    records = ({"prompt": f"{n}+1", "completion": f"={n + 1}"} for n in range(300))
    (tmp_path / "sums.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    settings = SHAPE | {"data.train": tmp_path / "sums.jsonl", "model.positions": "learned"}
    many = SEQUENCES + [[number] * 40 for number in range(40)]  # more than one round
    run, plain = train(tmp_path / "a", settings, callbacks=[Scores(many)]), train(tmp_path / "b", settings)
    assert_scores(run, 1, many)
    assert run.column("loss") == plain.column("loss")
    assert_same_bits(run.last, plain.last)


@pytest.mark.slow
@standin_only
def test_between_cuda_graphs_it_changes_no_bit_and_connects_nothing_new(tmp_path):
    graphs = {"train.cuda_graphs": True, "train.deterministic": True, "monitor.layers_every": 0}
    settings = SHAPE | GPU | BF16 | SEPARATE | graphs | layout(2, 2) | {"parallel.sequence": True}
    settings |= {"model.layers": 2, "train.global_batch": 4}
    run = train(tmp_path / "a", settings, callbacks=[Scores(counts=True)])
    assert [event["used"] for event in events(run.folder, "cuda_graphs")] == [True]
    assert_scores(run, 4, precision="bf16")
    assert_same_bits(run.last, train(tmp_path / "b", settings).last)


MISTAKES = [
    ([[1, 2], [3, 259]], "takes ids from 0 to 258, but sequence 1 holds 259"),
    ([torch.tensor([-1, 2])], "sequence 0 holds -1"),
    ([[1] * 66], "at most data.seq_len + 1 = 65 tokens in a sequence, but sequence 0 has 66"),
    ([[1.0, 2.0]], "integer token ids"),
    ([[1, [2]]], "integer token ids"),
    ([5, 9, 2], "but sequence 0 is 5"),
    (["text"], "but sequence 0 is 'text'"),
    (None, "takes a list of sequences"),
    ([[1], [2, 3]], "rank 1 passed other ones than rank 0"),
]


class Mistaken(megadeep.Callback):
    """Only rank 1 makes the mistakes."""

    def on_step(self, trainer, metrics):
        for sequences, problem in MISTAKES:
            with pytest.raises(megadeep.UserError, match=f"^trainer.score .*{re.escape(problem)}"):
                trainer.score(sequences if trainer.rank else [[1, 2], [3]])
        trainer.score([[300]])


def test_a_mistake_raises_on_all_ranks_and_the_step_is_saved(tmp_path):
    with pytest.raises(megadeep.UserError, match=r"holds 300\nThe steps so far are saved in"):
        train(tmp_path, SHAPE, layout(pipeline=2), callbacks=[Mistaken()])


def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(megadeep.UserError, match=r"needs model\.arch=decoder"):
        train(tmp_path, SHAPE, {"model.arch": "encoder"}, callbacks=[Scores()])


def test_it_is_refused_outside_a_run(tmp_path):
    with pytest.raises(RuntimeError, match="use it in a callback's hooks"):
        megadeep.Trainer(small_config(tmp_path)).score([[1, 2]])
