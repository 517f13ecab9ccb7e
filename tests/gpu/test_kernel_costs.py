"""What is left to move between the GEMMs, counted at full size on the stand-in."""

import json
import subprocess
import sys
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.support import BF16, standin_only
from tests.ranks import on_ranks
from tests.runs import build_phase, small_config


@standin_only
@pytest.mark.slow
def test_a_deep_7b_layer_and_its_logits_at_tensor_2():
    layout = ["parallel.tensor=2", "parallel.pipeline=1", "parallel.schedule=1f1b", "parallel.sequence=false"]
    sizes = ["model.layers=2", "train.micro_batch=1", "train.global_batch=2", "parallel.recompute=none"]
    command = [
        sys.executable,
        "-m",
        "benchmarks.dry_run",
        "deep-7b",
        *layout,
        *sizes,
        "--devices=2",
        "--json",
    ]
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    packed, turned, hidden = (2 * 4096 * width for width in (2048, 1536, 2816))
    least = 2 * turned + 2 * packed + (3 + 6) * hidden  # rotary positions and SwiGLU, forward and backward
    assert found["launches_per_layer"] <= 8
    assert least <= found["elementwise_bytes_per_layer"] <= 350e6
    assert 6 <= found["bytes_per_logit"] <= 10


class NewTensors(TorchDispatchMode):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.made_by = shape, Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_new = not operator.is_view and not operator._schema.is_mutable
        if is_new and torch.is_tensor(result) and result.shape == self.shape:
            self.made_by[operator.name()] += 1
        return result


def _tables_made_in_a_pass(world, folder):
    job = build_phase(world, small_config(folder, BF16, {"run.device": "cuda", "model.tie_embeddings": True}))
    stage, (inputs, targets) = job.engine.stage, job.batches.for_step(1, 0)[0]
    with NewTensors(stage.head.weight.shape) as made:
        stage.head.cross_entropy(stage(inputs.to("cuda")), targets.flatten().cuda()).sum().backward()
    return made.made_by


@pytest.mark.slow
def test_a_tied_table_is_rounded_once_a_pass_and_gets_no_dense_gradient(tmp_path):
    assert on_ranks(1, _tables_made_in_a_pass, tmp_path, device="cuda") == [{"aten::_to_copy": 1}]
