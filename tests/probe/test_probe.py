import json

import pytest

from megadeep.config.loading import load_config, shipped_configs
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.probe.narrowing import Room, differences, narrowed
from megadeep.probe.survey import Survey
from tests.commands import MEGADEEP, call, run
from tests.ranks import start

DEEP = [
    "model.layers=100",
    "model.hidden=32",
    "data.seq_len=16",
    "train.global_batch=4",
    "parallel.pipeline=2",
]


@pytest.mark.slow
def test_it_tells_a_rule_that_trains_from_one_that_does_not(tmp_path):
    words = ["tiny", *DEEP, "--rules", "deepnorm,post-ln", "--lr", "1e-5,1e-4,1e-3", "--steps", "6", "--json"]
    status, out, err = run(*MEGADEEP, "probe", *words, cwd=tmp_path)
    assert (status, err, list(tmp_path.iterdir())) == (0, "", [])
    report = json.loads(out)
    assert (report["layers"], report["narrowed"]) == ({"decoder": 100}, {})
    slow, faster, deepnorm, _, _, post_ln = report["trials"]
    assert faster["output_change"][0] == pytest.approx(10 * slow["output_change"][0], rel=0.1)
    assert post_ln["output_change"][0] > 3 * deepnorm["output_change"][0]
    assert deepnorm["trouble"] is None
    assert any(sign in post_ln["trouble"] for sign in ("same for all tokens", "the first layers"))
    assert len(deepnorm["gradient_by_depth"]["decoder"]) == 5


def trouble_of(name, *overrides, steps=12):
    config = load_config(name, overrides)
    (trial,) = Survey(config).trials([config.model.residual], [config.optimizer.lr], steps, pytest.fail)
    return trial["trouble"]


def healthy_and_too_slow():
    assert [trouble_of(name) for name in shipped_configs() if name.startswith("tiny")] == [None] * 4
    small = ["model.layers=1", "data.seq_len=16", "train.global_batch=8"]
    assert trouble_of("tiny", *small, steps=150) is None
    assert "no more than how often" in trouble_of(
        "tiny", *small, "optimizer.min_lr=0", "optimizer.lr=1e-7", steps=150
    )


@pytest.mark.slow
def test_the_shipped_configs_raise_no_alarm_and_a_long_probe_sees_who_learns():
    (process := start(healthy_and_too_slow)).join(200)
    assert process.exitcode == 0


@pytest.mark.slow
def test_the_text_says_what_was_narrowed():
    words = ["tiny-encoder-decoder", "train.global_batch=4096", "--steps=2", "--rules=keel"]
    status, out, err = run(*MEGADEEP, "probe", *words)
    assert status == 0, err
    assert all(part in out for part in ("narrowed: train.global_batch 4096 -> ", "encoder gradient", "keel"))


@pytest.mark.parametrize("name", ["deep-1b", "deep-7b", "deepnet-200", "deepnet-1000"])
def test_narrowing_keeps_the_depth_and_the_block(name):
    config = load_config(name)
    narrow = narrowed(config, VocabularySpec(1000), Room("cpu", 16 * 10**9))
    assert narrow.model.stacks == config.model.stacks
    assert narrow.model.ffn_width / narrow.model.hidden == config.model.ffn_width / config.model.hidden
    assert {"model.hidden", "train.global_batch"} <= differences(config, narrow).keys()


def test_a_depth_that_cannot_fit_is_refused():
    with pytest.raises(UserError, match=r"even at model\.hidden=32"):
        narrowed(load_config("tiny", ["model.layers=100000"]), VocabularySpec(259), Room("cpu", 10**9))


@pytest.mark.parametrize(
    "words", [["--lr", "0"], ["--lr", "1e-3,nan"], ["--rules", "deep"], ["--steps", "1"]]
)
def test_bad_input_is_refused(capsys, words):
    assert call(capsys, "probe", "tiny", *words)[:2] == (2, "")
