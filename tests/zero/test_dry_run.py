"""What the dry run shows of the transfers, and that `plan` agrees with it."""

import pytest

from megadeep import load_config
from tests.gpu.support import standin_only
from tests.plan.test_dry_run import assert_totals_agree, dry_run  # noqa: F401

pytestmark = [standin_only, pytest.mark.slow]

SHORT = ["model.layers=16", "parallel.chunks=2", "parallel.pipeline=2", "train.global_batch=64"]


@pytest.mark.parametrize(
    "overrides",
    [["parallel.zero=3", "parallel.zero_ranks=8"], ["parallel.zero=2", "parallel.offload=true"]],
    ids=["stage 3", "offload"],
)
def test_plan_agrees_and_no_transfer_makes_the_host_wait(dry_run, overrides):  # noqa: F811
    config = load_config("deep-7b", [*SHORT, *overrides])
    found = dry_run(config, 32)
    assert found["host_syncs_per_step"] == 2, found["host_syncs"]
    assert_totals_agree(config, 32, found, time=0.1, memory=0.1)


def test_the_7b_trains_on_one_card_of_24_gb(dry_run):  # noqa: F811
    alone = ["parallel.pipeline=1", "parallel.schedule=1f1b", "train.global_batch=2"]
    saving = ["parallel.zero=3", "parallel.offload=true", "parallel.recompute=full"]
    assert dry_run(load_config("deep-7b-muon", [*alone, *saving]), 1)["estimated_peak_memory"] < 0.9 * 24e9
