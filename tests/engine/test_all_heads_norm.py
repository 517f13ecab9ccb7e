"""`model.qk_norm=all-heads`, whose statistics cross the tensor ranks."""

import pytest

from tests.engine.comparison import assert_same_run
from tests.engine.test_families import PAIRS
from tests.gpu.support import BF16, BRIEF, GPU
from tests.runs import layout, train

BLOCK = BRIEF | {"model.qk_norm": "all-heads", "model.kv_heads": 2, "model.layers": 2, "train.micro_batch": 6}
RMS = {"model.norm": "rmsnorm", "model.positions": "rope", "optimizer.name": "muon"}
SEQUENCE = {"parallel.sequence": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "split"),
    [
        (PAIRS, layout(tensor=2) | {"parallel.recompute": "full"}),
        (RMS, layout(tensor=2, data=2) | SEQUENCE | GPU),
        (BF16, layout(tensor=2) | SEQUENCE | GPU | {"train.cuda_graphs": True}),
    ],
    ids=["pairs", "sequence on GPUs", "bf16 in CUDA graphs"],
)
def test_tensor_ranks_give_one_processs_results(tmp_path, settings, split):
    found, single = (
        train(tmp_path / "split", BLOCK, settings, split),
        train(tmp_path / "one", BLOCK, settings),
    )
    assert_same_run(found, single, settings.get("train.precision", "fp32"))
