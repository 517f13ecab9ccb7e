"""What FP8 costs, by the dry run and by `plan`."""

import pytest

from megadeep import load_config
from megadeep.model.spec import VocabularySpec
from megadeep.plan.memory import rank_memory
from megadeep.plan.summary import setting_of, spec_of
from tests.gpu.support import standin_only
from tests.plan.test_dry_run import assert_plan_agrees, described_kernels, dry_run  # noqa: F401

pytestmark = [standin_only, pytest.mark.slow]
SHORT = ["model.layers=8", "parallel.pipeline=1", "parallel.schedule=1f1b"]


def config_in(precision, *words):
    return load_config("deep-7b", [*SHORT, "train.global_batch=8", f"train.precision={precision}", *words])


def launches(found):
    return sum(kind["launches"] for kind in found["kernels_by_rank"][0].values())


def test_a_layer_has_two_more_launches_and_the_weights_are_cast_once_a_step(dry_run):  # noqa: F811
    in_bf16, in_fp8 = (dry_run(config_in(precision), 1) for precision in ("bf16", "fp8"))
    layers, micro_batches, shapes = 8, 8, 4
    of_a_pass = 2 * layers + 1  # No fused op comes before the first layer.
    assert launches(in_fp8) - launches(in_bf16) == of_a_pass * micro_batches + 2 * shapes
    assert in_fp8["host_syncs_per_step"] == in_bf16["host_syncs_per_step"]
    assert_plan_agrees(config_in("fp8"), 1, in_fp8, time=0.02, memory=0.05)


def test_plan_agrees_under_sequence_parallelism_and_stage_3(dry_run):  # noqa: F811
    config = config_in(
        "fp8", "parallel.tensor=2", "parallel.sequence=true", "parallel.zero=3", "model.layers=2"
    )
    found = dry_run(config, 4)
    setting = setting_of(config, spec_of(config, VocabularySpec(50_304)), config.layout(4), True)
    assert rank_memory(setting, 0).state == pytest.approx(found["state_by_rank"][0], rel=0.002)
    described, traced = described_kernels(setting, setting.shares[0].contents), found["kernels_by_rank"][0]
    for kind in ("gemm", "norm"):
        assert described[kind] == pytest.approx(traced[kind], rel=0.02)
