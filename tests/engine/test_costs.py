"""What a layer costs, in the units that carry over to any device. Each is a difference of two depths."""

import gc
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.peers import torchscale_model
from benchmarks.peers.shape import Shape
from megadeep.garbage import without_collections
from megadeep.ops.backends import native_backend
from megadeep.plan.memory import saved_by_layer
from megadeep.plan.summary import setting_of
from tests.ranks import on_ranks
from tests.runs import build_job, small_config

HIDDEN, TOKENS = 64, 2 * 16
ONE_PASS = {"model.hidden": HIDDEN, "train.global_batch": 2, "train.precision": "bf16"}


def per_layer(world, folder, settings, measure):
    found = []
    for layers in (2, 4):
        job = build_job(world, small_config(folder, ONE_PASS, settings, {"model.layers": layers}))
        batches = job.batches.for_step(1, 0)
        job.engine.step(batches, 0.0)
        found.append(Counter(measure(lambda job=job, batches=batches: job.engine.step(batches, 0.0))))
    config = job.config
    planned = saved_by_layer(setting_of(config, job.engine.spec, 1, on_gpu=False), config.model.stacks[0])
    return {key: (found[1][key] - found[0][key]) / 2 for key in found[1]}, found[1], planned


def saved_bytes(step):
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        step()
    return {"bytes": sum(storage.nbytes() for storage in storages.values())}


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names[operator.name()] += 1
        return operator(*args, **kwargs or {})


def operator_calls(step):
    """With views and allocations, and with the calls to our own kernels."""
    backend = native_backend(torch.device("cpu"))

    class Counted:
        def __getattr__(self, name):
            calls.names[f"native {name}"] += 1
            return getattr(kernels, name)

    kernels, backend.kernels = backend.kernels, Counted()
    with Calls() as calls:
        step()
    backend.kernels = kernels
    return calls.names


@pytest.mark.parametrize(("rule", "most"), [("deepnorm", 24.5), ("deepnorm-skip", 28.5)])
def test_the_bytes_saved_for_a_token_and_unit_in_bf16_with_dropout(tmp_path, rule, most):
    """The halves are the norms' statistics and dropout's keys, which do not grow with the width."""
    ((saved, _, planned),) = on_ranks(1, per_layer, tmp_path, {"model.residual": rule}, saved_bytes)
    assert saved["bytes"] == pytest.approx(planned, rel=0.01)
    assert saved["bytes"] / TOKENS / HIDDEN <= most


def torchscale_calls(world, dtype):
    counts = []
    for layers in (2, 4):
        model = torchscale_model.Decoder(Shape(layers, HIDDEN, 4, 2, 16), dtype)
        with Calls() as calls:
            model(torch.zeros(2, 16, dtype=torch.long)).sum().backward()
        counts.append(calls.names.total())
    return (counts[1] - counts[0]) / 2


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
def test_a_layer_makes_at_most_half_of_torchscales_calls(tmp_path, precision, dtype):
    """A width that is no multiple of 16 takes PyTorch's products, as a GPU does."""
    pytest.importorskip("fairscale")
    (theirs,) = on_ranks(1, torchscale_calls, dtype)
    for hidden in (HIDDEN, HIDDEN + 8):
        settings = {"train.precision": precision, "model.dropout": 0.0, "model.hidden": hidden}
        ((calls, _, _),) = on_ranks(1, per_layer, tmp_path / str(hidden), settings, operator_calls)
        assert calls["native forward"] == 2 and sum(calls.values()) <= theirs / 2
    assert calls["aten::addmm.out"]


def garbage_in_cycles(step):
    gc.collect()
    with without_collections():
        step()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
    held, gc.garbage[:] = gc.get_referents(*gc.garbage), []
    return {"tensors": sum(isinstance(each, torch.Tensor) for each in held)}


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_no_tensor_of_a_layer_waits_for_the_collector_which_a_step_turns_off(tmp_path, recompute):
    """PyTorch's recomputation does leave cycles, of a few small closures."""
    ((garbage, _, _),) = on_ranks(
        1, per_layer, tmp_path, {"parallel.recompute": recompute}, garbage_in_cycles
    )
    assert garbage["tensors"] == 0


def test_a_layer_makes_4_collectives_and_reads_no_value_back(tmp_path):
    (calls, whole_step, _), _ = on_ranks(2, per_layer, tmp_path, {"parallel.tensor": 2}, operator_calls)
    assert {name: count for name, count in calls.items() if count and "c10d" in name} == {
        "c10d::allreduce_": 4
    }
    assert whole_step["aten::_local_scalar_dense"] and not calls["aten::_local_scalar_dense"]
