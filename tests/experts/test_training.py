"""Mixtures in whole runs: on every layout, across a resume, and with the other features."""

import pytest
import torch

from megadeep.errors import UserError
from tests.engine.comparison import assert_same_run
from tests.engine.test_families import ENCODER, PAIRS
from tests.experts.support import MODERN, MUON, SHORT, biases, experts, loads, split
from tests.gpu.support import BF16, GPU
from tests.runs import assert_same_bits, events, layout, lines, train

SHARED, LOSSES = (
    experts(shared=1, ffn_hidden=43),
    experts(balance="sequence", balance_weight=0.1, z_loss=0.01),
)
ONE_PASS, SINGLE = {"train.micro_batch": 4}, {"train.micro_batch": 1}
ON_A_CPU = {"run.device": "cpu"}
slow = pytest.mark.slow


def case(name, settings, layout, is_slow=True):
    return pytest.param(settings, layout, id=name, marks=[slow] * is_slow)


@pytest.mark.parametrize(
    ("settings", "layout"),
    [
        case("expert 2", SHARED, split(2) | ONE_PASS, is_slow=False),
        case("expert 1", experts(every=2) | MUON, split(1, tensor=2, pipeline=2) | SINGLE),
        case("expert 4", experts(count=4, z_loss=0.01) | MODERN | MUON, split(4, pipeline=2) | SINGLE),
        case("replicas", SHARED | MUON, split(2, tensor=2, data=4, sequence=True)),
        case("interleaved", LOSSES, split(2, pipeline=2, schedule="interleaved", recompute=2)),
        case("pairs", PAIRS | experts(scores="sigmoid", z_loss=0.01), split(2, tensor=2, recompute="full")),
        case("streams", SHARED | {"model.streams": 2}, split(2, pipeline=2, schedule="dualpipev") | SINGLE),
        case(
            "zero-bubble on GPUs",
            SHARED | MODERN | GPU,
            split(2, 2, 2, schedule="zero-bubble", sequence=True),
        ),
        case("encoder on GPUs", ENCODER | experts(dense_layers=1) | MUON | GPU, split(4)),
        case("own rule", SHARED | {"model.residual": "tests.model.own_rules:Streams"}, split(2)),
    ],
)
def test_a_split_run_gives_one_processs_results_across_a_resume(tmp_path, settings, layout):
    settings = settings | SHORT
    begun = train(tmp_path / "split", settings, layout, {"train.stop_after": 2})
    resumed = train(begun.folder, settings, layout)
    assert_same_bits(resumed.first, begun.last)
    assert_same_run(begun, one := train(tmp_path / "one", settings, ON_A_CPU))
    torch.testing.assert_close(biases(resumed.last), biases(one.last), rtol=0, atol=1e-7)
    is_steered = settings["model.experts"].get("balance", "bias") == "bias"
    assert all(each.any() == is_steered for each in biases(one.last).values())


@slow
def test_a_run_resumes_on_any_other_layout(tmp_path):
    settings = SHORT | SHARED | MUON
    last = train(tmp_path / "moved", settings, split(4), {"train.stop_after": 1}).last
    for step, other in enumerate((split(2, tensor=2), layout(pipeline=2), split(2, data=4)), start=2):
        run = train(tmp_path / "moved", settings, other, {"train.stop_after": step})
        assert_same_bits(run.first, last)
        last = run.last
    one = train(tmp_path / "one", settings)
    torch.testing.assert_close(run.column("loss"), one.column("loss"), rtol=1e-4, atol=0)
    assert_same_bits(biases(last), biases(one.last))


@slow
@pytest.mark.parametrize("device", [{}, GPU], ids=["cpu", "gpu"])
def test_bf16_gives_one_processs_results(tmp_path, device):
    settings = SHORT | MODERN | SHARED | BF16 | {"model.experts.ffn_hidden": 32}
    found = train(tmp_path / "split", settings, device, split(2, pipeline=2) | SINGLE)
    assert_same_run(found, train(tmp_path / "one", settings), "bf16")


def _crowd(trainer):
    """Sends all tokens to the first two experts, so that the other expert ranks get none."""
    for name, parameter in trainer.engine.stage.named_parameters():
        if name.endswith(".balance"):
            parameter[:2] = 100


@slow
@pytest.mark.parametrize("device", [{}, GPU], ids=["cpu", "gpu"])
def test_a_rank_whose_experts_get_no_token_is_ordinary(tmp_path, device):
    settings = SHORT | MUON | experts()
    found = train(tmp_path / "split", settings, device, split(4), before=_crowd)
    assert_same_run(found, train(tmp_path / "one", settings, before=_crowd))
    assert all(counts == [128, 128, 0, 0, 0, 0, 0, 0] for counts in loads(found).values())
    assert not found.gradients["decoder.layers.1.ffn.experts.7.down.weight"].any()


@slow
def test_freezing_holds_the_experts_or_the_bias_still(tmp_path):
    freeze = {
        "train.freeze": [
            "*.0.ffn.experts.*",
            "*.1.ffn.router.*",
            "*.2.ffn.*.down.weight",
            "*.up.bias",
            "*.layers.3.*",
        ]
    }
    found = train(tmp_path / "split", SHORT, SHARED, freeze, split(2))
    assert_same_run(found, train(tmp_path / "one", SHORT, SHARED, freeze))
    still = {name for name in found.parameters if torch.equal(found.first[name], found.last[name])}
    assert {"decoder.layers.0.ffn.experts.7.up.weight", "decoder.layers.1.ffn.router.balance"} <= still
    assert not {"decoder.layers.2.ffn.experts.7.up.weight", "decoder.layers.0.ffn.router.balance"} & still


def test_one_expert_cannot_be_frozen_alone(tmp_path):
    with pytest.raises(
        UserError, match=r"matches decoder.layers.0.ffn.experts.3.up.weight but not .*experts.0"
    ):
        train(tmp_path, SHORT, experts(), {"train.freeze": ["*.experts.3.*"]})


@slow
def test_a_resume_may_change_the_balance_but_not_the_experts(tmp_path):
    begun = train(tmp_path, SHORT, experts(), {"train.stop_after": 2})
    assert "frozen" not in begun.output and "2 of 8 experts" in begun.output
    (start,) = events(tmp_path, "start")
    assert start["parameters"] - start["active_parameters"] == 4 * 6 * (2 * 32 + 1) * 64
    with pytest.raises(UserError, match=r"model.experts.active cannot change.* has 2, not 4"):
        train(tmp_path, SHORT, experts(active=4))
    resumed = train(tmp_path, SHORT, experts(balance="sequence", ffn_hidden=64, normalise=True, scale=2))
    assert_same_bits(biases(resumed.last), biases(begun.last))


@slow
def test_so_may_a_phase(tmp_path):
    def phase(key, value):
        return {"phases": [{"after_step": 2, "set": {f"model.experts.{key}": value}}]}

    with pytest.raises(UserError, match=r"model.experts.active cannot change within a run, from 2 to 4"):
        train(tmp_path, SHORT, experts(), phase("active", 4))
    run = train(tmp_path, SHORT, experts(), phase("balance", "sequence"))
    assert ["loss/balance" in line for line in lines(run.folder / "metrics.jsonl")] == [
        False,
        False,
        True,
        True,
    ]


@slow
def test_compiling_leaves_the_mixtures_out_and_says_so(tmp_path):
    settings = SHORT | experts(every=2) | {"model.layers": 2, "monitor.layers_every": 3}
    compiled = train(tmp_path / "compiled", settings, {"train.compile": True})
    assert "train.compile leaves out the layers with experts" in compiled.output
    assert_same_run(compiled, train(tmp_path / "eager", settings))
