"""`train.benchmarks`, against the checkpoint's model and lm-evaluation-harness's conventions."""

import json
import random
import re

import pytest
import torch

import megadeep
from megadeep.data import questions
from megadeep.data.questions import read_questions
from megadeep.data.tokenizer.core import ByteTokenizer
from megadeep.data.tokenizer.loading import load_tokenizer
from tests.data.support import starting_tokenizer
from tests.gpu.support import GPU
from tests.runs import layout, lines, train

SHAPE = {"model.layers": 2, "data.seq_len": 32, "train.steps": 4, "train.eval_every": 2}
SOUND = {"context": "a", "choices": ["b", "c"], "answer": 1}


def write(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def made_up(seed, count):
    """Some contexts are empty, some end in a space and some are too long. Choices are near in length."""
    pick = random.Random(seed)

    def text(length):
        return "".join(pick.choices("etaoin é", k=length))

    def choices():
        return list(dict.fromkeys(text(3) for _ in range(pick.randint(3, 5))))

    contexts = [text(pick.choice([0, 4, 20, 50])) for _ in range(count)]
    return [{"context": each, "choices": choices(), "answer": pick.randrange(2)} for each in contexts]


def likeliest(model, record):
    """With the byte tokenizer, and written from the harness's `loglikelihood`."""
    sums, context = [], record["context"].rstrip()
    for choice in record["choices"]:
        ending = [*f"{record['context'][len(context) :]} {choice}".encode()]
        ids = torch.tensor([*(context.encode() or [256]), *ending][-33:])
        scores = model(ids[None, :-1])[0].log_softmax(dim=1).gather(1, ids[1:, None])
        sums.append(scores[-len(ending) :].sum().item())
    return sums.index(max(sums))


def accuracy(folder, step, records):
    model = megadeep.load(next(folder.glob(f"checkpoints/*0{step}")))
    return sum(likeliest(model, record) == record["answer"] for record in records) / len(records)


class Watches(megadeep.Callback):
    def on_eval(self, trainer, metrics):
        metrics["seen"] = sum(key.startswith("benchmark/") for key in metrics)


@pytest.mark.slow
@pytest.mark.parametrize(
    "split",
    [{"data.valid": 0, "train.eval_every": 0}, GPU | layout(2, 1, 2), {"parallel.context": 3}],
    ids=["no validation", "split", "context"],
)
def test_each_share_is_that_of_the_checkpoint_through_a_resume_and_a_phase(tmp_path, split):
    first, second = made_up(0, 40), made_up(1, 30)
    files = {"first": write(tmp_path / "a.jsonl", *first), "second": write(tmp_path / "b.jsonl", *second)}
    settings = SHAPE | split | {"train.benchmarks": {"first": files["first"]}}
    settings |= {"phases": [{"after_step": 2, "set": {"train.benchmarks": files}}]}
    train(tmp_path / "run", settings, {"train.stop_after": 2}, callbacks=[Watches()])
    run = train(tmp_path / "run", settings, {"train.stop_after": None}, callbacks=[Watches()])
    logged = [
        {key: value for key, value in line.items() if key.startswith(("benchmark/", "seen"))}
        for line in lines(run.folder / "metrics.jsonl")
    ]
    last = {
        "benchmark/first": accuracy(run.folder, 4, first),
        "benchmark/second": accuracy(run.folder, 4, second),
    }
    assert logged == [
        {},
        {"benchmark/first": accuracy(run.folder, 2, first), "seen": 1},
        {},
        last | {"seen": 2},
    ]
    assert f"step 4: benchmark second: {last['benchmark/second']:.1%} right" in run.output
    assert "do not fit data.seq_len=32, and lose the start of their context" in run.output


@pytest.mark.slow
def test_the_models_own_choices_are_all_right_and_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    plain = train(tmp_path / "plain", SHAPE)
    model = megadeep.load(plain.folder)
    records = [record | {"answer": likeliest(model, record)} for record in made_up(2, 60)]
    settings = {"train.benchmarks.own": write(tmp_path / "a.jsonl", *records), "monitor.tensorboard": True}
    run = train(tmp_path / "run", SHAPE, settings)
    assert run.column("loss") == plain.column("loss")
    points = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("benchmark/own")
    assert [point.step for point in points] == [2, 4] and points[-1].value == 1


def test_a_context_and_a_choice_are_tokenised_together_after_the_start_token(tmp_path):
    tokenizer = load_tokenizer(str(starting_tokenizer(tmp_path)))
    records = [SOUND | {"context": context, "choices": ["the", "in"]} for context in ("a", "a ", "", "<s>a")]
    found = [
        [("|".join(map(tokenizer.spelling, ids.tolist())), scored) for ids, scored in question.choices]
        for question in read_questions(str(write(tmp_path / "a.jsonl", *records)), tokenizer)
    ]
    assert found[0] == found[3] == [("<s>|a|Ġthe", 1), ("<s>|a|Ġ|in", 2)]
    assert found[1] == [("<s>|a|Ġ|Ġthe", 2), ("<s>|a|Ġ|Ġ|in", 3)]
    assert found[2] == [("<s>|Ġthe", 1), ("<s>|Ġ|in", 2)]


@pytest.mark.parametrize(
    ("record", "problem"),
    [
        (
            {"question": "a", "choices": ["b", "c"]},
            "a question needs .* but has only \\['question', 'choices'",
        ),
        (SOUND | {"context": None}, "'context' must be text"),
        (SOUND | {"choices": ["b"]}, "'choices' must be a list of two or more texts"),
        (SOUND | {"choices": [1, 2]}, "'choices' must be a list of two or more texts"),
        (SOUND | {"context": "\ud800"}, "it holds .* half of a surrogate pair"),
        *((SOUND | {"answer": each}, "'answer' must be .* from 0 to 1") for each in (2, -1, "1", True, 0.5)),
    ],
)
def test_a_bad_record_is_named_by_its_line(tmp_path, record, problem):
    with pytest.raises(megadeep.UserError, match=f"a.jsonl, line 2: {problem}"):
        read_questions(str(write(tmp_path / "a.jsonl", SOUND, record)), ByteTokenizer())


@pytest.mark.parametrize("limit", ["MAX_CHOICES", "MAX_CHARACTERS"])
def test_a_file_over_a_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(questions, limit, 5)
    with pytest.raises(megadeep.UserError, match="is over the limit"):
        read_questions(str(write(tmp_path / "a.jsonl", SOUND, SOUND, SOUND)), ByteTokenizer())


@pytest.mark.parametrize(
    ("records", "settings", "problem"),
    [
        (None, layout(pipeline=2), "a.jsonl cannot be read"),
        ([], {}, "a.jsonl holds no question"),
        ([SOUND | {"choices": ["b", "c" * 32]}], {}, "question 1: a choice has 33 tokens"),
        ([SOUND], {"model.arch": "encoder"}, "only a decoder"),
    ],
)
def test_a_later_phases_file_is_refused_before_any_work(tmp_path, records, settings, problem):
    path = tmp_path / "a.jsonl" if records is None else write(tmp_path / "a.jsonl", *records)
    phases = {"phases": [{"after_step": 2, "set": {"train.benchmarks": {"quiz": path}}}]}
    with pytest.raises(megadeep.UserError, match=f"^train.benchmarks.quiz: .*{re.escape(problem)}"):
        train(tmp_path / "run", SHAPE, settings, phases)
    assert not (tmp_path / "run").exists()
