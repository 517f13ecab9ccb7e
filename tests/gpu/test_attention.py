"""Attention stays on a fused back end, and the log says which."""

import re
from functools import partial

import pytest
import torch.nn.functional as F

from tests import standin
from tests.gpu.support import BRIEF, GPU, standin_only
from tests.runs import train

pytestmark = standin_only


def _record_back_ends(path, trainer):
    attend = F.scaled_dot_product_attention

    def recorded(*args, **options):
        with standin.counted() as counts:
            out = attend(*args, **options)
        with open(path, "a") as file:
            print(*counts["attention"], file=file)
        return out

    F.scaled_dot_product_attention = recorded


@pytest.mark.parametrize(
    ("gpu", "precision", "masked", "fused"),
    [
        ("A100", "bf16", True, {"efficient"}),
        ("A100", "bf16", False, {"flash"}),
        ("H100", "bf16", True, {"efficient", "cudnn"}),
        ("H100", "fp32", False, {"efficient"}),
    ],
)
def test_grouped_queries_never_take_unfused_attention(tmp_path, monkeypatch, gpu, precision, masked, fused):
    monkeypatch.setenv("STANDIN_GPU", gpu)
    settings = {"model.kv_heads": 2, "model.arch": "encoder" if masked else "decoder"}
    settings |= {"train.precision": precision, "train.steps": 1, "train.micro_batch": 12}
    run = train(tmp_path / "run", BRIEF, GPU, settings, before=partial(_record_back_ends, tmp_path / "used"))
    (used,) = set((tmp_path / "used").read_text().split())
    assert used in fused
    assert re.search(rf"^attention: .*{used}", run.output, re.MULTILINE | re.IGNORECASE), run.output
    assert "TF32" in run.output
