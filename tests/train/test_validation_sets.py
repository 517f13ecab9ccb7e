"""Each named set, and each source of a blend, has a validation loss of its own."""

import json

import pytest
import torch
import torch.nn.functional as F

import megadeep
from megadeep import load_config
from megadeep.errors import UserError
from tests.data.support import opened
from tests.gpu.support import GPU, command_on_gpus
from tests.runs import layout, lines, train

TEXTS = {"up": "abcdefg " * 100, "down": "ZYXWV " * 100, "digits": "0123456789" * 9, "dots": ".,;" * 40}


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for name, text in TEXTS.items():
        (folder / f"{name}.txt").write_text(text)
    valid = {"sets": {"numbers": folder / "digits.txt", "marks": folder / "dots.txt"}, "share": 0.1}
    data = {"data.train": [folder / "up.txt", folder / "down.txt"], "data.valid": valid}
    return data | {"model.layers": 2, "train.steps": 3, "data.valid_samples": None}


@pytest.fixture(scope="module")
def run(tmp_path_factory, settings):
    return train(tmp_path_factory.mktemp("run"), settings)


def losses(run):
    return {key: value for key, value in lines(run.folder / "metrics.jsonl")[-1].items() if "valid" in key}


def test_each_loss_is_that_of_its_own_text(run):
    model, sums = megadeep.load(run.folder), {}
    for name, text, count in [
        ("numbers", "digits", 91),
        ("marks", "dots", 121),
        ("up", "up", 81),
        ("down", "down", 61),
    ]:
        ids = torch.tensor([*TEXTS[text].encode(), 256][-count:])
        rows = [ids[start : start + 17] for start in range(0, count - 1, 16)]
        total = sum(
            F.cross_entropy(model(row[None, :-1])[0], row[1:], reduction="sum").item() for row in rows
        )
        sums[f"valid_loss/{name}"] = total, count - 1
    sums["valid_loss"] = tuple(map(sum, zip(*sums.values(), strict=True)))
    assert losses(run) == pytest.approx(
        {key: total / count for key, (total, count) in sums.items()}, rel=1e-5
    )
    assert "(numbers " in run.output


def test_a_split_run_on_gpus_and_eval_give_the_same(tmp_path, settings, run):
    split = train(tmp_path / "run", settings, GPU, layout(1, 2, 2))
    assert losses(split) == pytest.approx(losses(run), rel=1e-5)
    result = json.loads(command_on_gpus(tmp_path, 2, "eval", split.folder, "--json")[1])
    found = {f"valid_loss/{name}": each["loss"] for name, each in result["sets"].items()}
    assert found | {"valid_loss": result["loss"]} == pytest.approx(losses(run), rel=1e-5)


def test_a_cap_holds_for_each_name(settings):
    data = opened(list(map(str, settings["data.train"])), valid=0.1, valid_samples=5)
    assert (len(data.valid), {name: len(part) for name, part in data.valid_by_name.items()}) == (
        5,
        {"up": 5, "down": 5},
    )


def test_sources_of_one_name_are_told_apart_by_their_paths(tmp_path):
    paths = [tmp_path / "en/train.txt", tmp_path / "de/train.txt"]
    for path, text in zip(paths, TEXTS.values(), strict=False):
        path.parent.mkdir()
        path.write_text(text)
    assert list(opened(list(map(str, paths))).valid_by_name) == list(map(str, paths))


def test_a_set_is_named_in_its_mistake(settings):
    source = str(settings["data.train"][0])
    with pytest.raises(UserError, match=r"data\.valid\.sets\.wiki: /absent"):
        opened(source, valid={"sets": {"wiki": "/absent"}})
    with pytest.raises(UserError, match="validation data must be separate"):
        opened(source, valid={"sets": {"same": source}})
    with pytest.raises(UserError, match="did you mean sets"):
        load_config("tiny", ["data.valid={set: {a: b}}"])
