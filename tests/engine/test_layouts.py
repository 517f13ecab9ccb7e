"""The layout never changes the maths."""

import functools

import pytest
import torch

from tests.engine.comparison import assert_same_run
from tests.runs import ALL_MEMORY_OPTIONS, FEW_PASSES, SMALL, assert_same_bits, layout, train

LAYOUTS = {
    "2x2": layout(2, 2) | FEW_PASSES,
    "tensor 4": layout(tensor=4) | FEW_PASSES,
    "pipeline 3": layout(pipeline=3),
    "data 3, pipeline 2": layout(data=3, pipeline=2),
    "2x2x2": layout(2, 2, 2) | {"train.micro_batch": 3},
    "micro-batch 3": {"train.micro_batch": 3},
    "sequence, recompute 2": layout(tensor=2)
    | FEW_PASSES
    | {"parallel.sequence": True, "parallel.recompute": 2},
    "dualpipev 3": layout(pipeline=3) | {"parallel.schedule": "dualpipev"},
}
BRISK = {"optimizer.lr": 9e-3}  # so that ten steps move the weights far
ALSO_IN_BF16 = ["2x2x2", "sequence, recompute 2", "dualpipev 3"]  # Together they make every kind of transfer.


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return functools.cache(
        lambda precision: train(tmp_path_factory.mktemp("one"), BRISK, {"train.precision": precision})
    )


@pytest.mark.parametrize(
    ("name", "precision"),
    [pytest.param(name, "fp32", marks=[] if name == "2x2" else pytest.mark.slow) for name in LAYOUTS]
    + [pytest.param(name, "bf16", marks=pytest.mark.slow) for name in ALSO_IN_BF16],
)
def test_a_split_run_matches_one_process(tmp_path, single, name, precision):
    split = train(tmp_path, BRISK, LAYOUTS[name], {"train.precision": precision})
    assert_same_run(split, single(precision), precision)


def test_the_runs_compared_clip_and_learn(single):
    run = single("fp32")
    assert min(run.column("grad_norm")) > SMALL["optimizer.clip_norm"]
    assert run.column("loss")[-1] < run.column("loss")[0] - 0.5
    assert run.last["embed.tokens.weight"].shape == (259, 32)
    assert "head.weight" not in run.last


def test_bf16_follows_fp32_from_fp32_masters(single):
    exact, rounded = single("fp32"), single("bf16")
    assert_same_run(rounded, exact, "bf16")
    assert rounded.column("loss") != exact.column("loss")
    for name, parameter in rounded.parameters.items():
        master = rounded.last[name]
        feeds_a_gemm = (
            ".layers." in name and "norm" not in name and not name.endswith(("out.bias", "down.bias"))
        )
        assert not torch.equal(master, master.bfloat16().float()), name
        assert torch.equal(parameter, master.bfloat16().float() if feeds_a_gemm else master), name


def test_dropout_and_the_seed_act(tmp_path, single):
    losses = single("fp32").column("loss")
    for number, change in enumerate([{"model.dropout": 0.0}, {"run.seed": 1}]):
        other = train(tmp_path / str(number), change, {"train.steps": 1})
        assert abs(other.column("loss")[0] - losses[0]) > 1e-3


@pytest.mark.parametrize(("rule", "options"), [("post-ln", {}), ("pre-ln", ALL_MEMORY_OPTIONS)])
@pytest.mark.slow
def test_the_other_rules_match_untied_on_tensor_and_pipeline(tmp_path, rule, options):
    model = {"model.residual": rule, "model.tie_embeddings": False, "model.ffn_hidden": 45}
    assert_same_run(
        train(tmp_path / "split", model, layout(2, 2), FEW_PASSES, options), train(tmp_path / "one", model)
    )


@pytest.mark.parametrize("samples", [3, 21])
@pytest.mark.slow
def test_dualpipev_evaluates_fewer_or_more_micro_batches_than_a_step_has(tmp_path, samples):
    settings = {"data.valid_samples": samples, "train.steps": 3, "train.eval_every": 1}
    split = train(tmp_path / "split", settings, layout(pipeline=2), {"parallel.schedule": "dualpipev"})
    assert_same_run(split, train(tmp_path / "one", settings))


def test_activation_checkpointing_changes_no_bit(tmp_path, single):
    assert_same_bits(train(tmp_path, BRISK, {"parallel.recompute": "full"}).last, single("fp32").last)


def test_plain_pytorch_matches_the_native_op(tmp_path):
    native = train(tmp_path / "native", {"run.kernels": "native"})
    plain = train(tmp_path / "plain", {"run.kernels": "torch"}, layout(pipeline=2))
    assert "kernels: native" in native.output
    assert "kernels: torch" in plain.output
    assert_same_run(plain, native)
