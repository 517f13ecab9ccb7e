"""What a layer costs, in the units that carry over to any device. Each is a difference of two depths."""

import gc
from collections import Counter
from itertools import product

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.peers import torchscale_model
from benchmarks.peers.shape import Shape
from megadeep.garbage import without_collections
from megadeep.ops.backends import native_backend
from megadeep.plan.memory import saved_by_layer
from megadeep.plan.summary import setting_of
from tests import standin
from tests.gpu.support import standin_only
from tests.ranks import on_ranks
from tests.runs import build_phase, small_config

HIDDEN, TOKENS = 64, 2 * 16
MODERN = {
    "model.positions": "rope",
    "model.kv_heads": 2,
    "model.activation": "swiglu",
    "model.norm": "rmsnorm",
}
ONE_PASS = {"model.hidden": HIDDEN, "train.global_batch": 2, "train.precision": "bf16"}


def per_layer(world, folder, settings, measure):
    found = []
    for layers in (2, 4):
        job = build_phase(world, small_config(folder, ONE_PASS, settings, {"model.layers": layers}))
        batches = job.batches.for_step(1, 0)
        job.engine.step(batches, 0.0)
        found.append(Counter(measure(lambda job=job, batches=batches: job.engine.step(batches, 0.0))))
    config = job.config
    planned = saved_by_layer(
        setting_of(config, job.engine.spec, config.layout(), config.run.device == "cuda"),
        config.model.stacks[0],
    )
    return {key: (found[1][key] - found[0][key]) / 2 for key in found[1]}, found[1], planned


def saved_bytes(step):
    storages = {}

    def keep(tensor):
        # A parameter is a view of a flat buffer, which is there anyway.
        if not any(isinstance(each, torch.nn.Parameter) for each in (tensor, tensor._base)):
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
def test_the_bytes_saved_for_a_token_and_hidden_dimension_in_bf16_with_dropout(tmp_path, rule, most):
    """The halves are the norms' statistics and dropout's keys, which do not grow with the width."""
    ((saved, _, planned),) = on_ranks(1, per_layer, tmp_path, {"model.residual": rule}, saved_bytes)
    assert saved["bytes"] == pytest.approx(planned, rel=0.01)
    assert saved["bytes"] / TOKENS / HIDDEN <= most


def saved_and_planned(world, folder, all_settings):
    found = [per_layer(world, folder, settings, saved_bytes) for settings in all_settings]
    return [saved["bytes"] for saved, _, _ in found], [planned for _, _, planned in found]


@pytest.mark.slow
def test_plan_counts_what_plain_pytorch_saves(tmp_path):
    cases = [
        {"run.kernels": "torch", "model.residual": rule, "train.precision": precision, "model.norm": norm}
        for rule, precision, norm in [
            ("deepnorm", "bf16", "layernorm"),
            ("deepnorm", "fp32", "rmsnorm"),
            ("deepnorm-skip", "fp32", "layernorm"),
            ("keel", "bf16", "rmsnorm"),
            ("pre-ln", "fp32", "layernorm"),
        ]
    ]
    ((saved, planned),) = on_ranks(1, saved_and_planned, tmp_path, cases)
    assert saved == pytest.approx(planned, rel=0.02)


@pytest.mark.slow
def test_plan_counts_the_keys_and_values_that_a_gpu_repeats(tmp_path):
    grouped = {"run.device": "cuda", "model.kv_heads": 1}
    cases = [
        grouped,
        grouped | {"model.attend_across_documents": False},
        grouped | {"train.precision": "fp32"},
    ]
    ((saved, planned),) = on_ranks(1, saved_and_planned, tmp_path, cases, device="cuda")
    assert saved == pytest.approx(planned, rel=0.02)


def alive_after_forward(world, folder, all_settings):
    """The bytes of all that a layer's forward pass has made and that its backward pass still holds."""
    found = []
    for settings, layers in product(all_settings, (2, 4)):
        job = build_phase(world, small_config(folder, ONE_PASS, settings, {"model.layers": layers}))
        ((inputs, _),) = job.batches.for_step(1, 0)
        with Outputs() as made:
            stream = job.engine.stage(inputs)
        found.append(sum(size for storage, size in made.sizes.items() if not storage.expired()))
        assert stream.requires_grad
    return [(four - two) / 2 for two, four in zip(found[::2], found[1::2], strict=True)]


class Outputs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
                self.sizes[StorageWeakRef(storage)] = storage.nbytes()
        return result


def test_activation_checkpointing_keeps_only_the_input_of_its_layers(tmp_path):
    """Plain PyTorch makes every tensor through its dispatcher, where it can be seen."""
    plain = {"run.kernels": "torch", "model.dropout": 0.0}
    cases = [plain | {"parallel.recompute": every} for every in ("none", 2, "full")]
    ((none, half, full),) = on_ranks(1, alive_after_forward, tmp_path, cases)
    assert full == pytest.approx(6 * TOKENS * HIDDEN, abs=2 * TOKENS * HIDDEN) and none > 5 * full
    assert half == pytest.approx((none + full) / 2, rel=0.05)


def test_sequence_parallelism_halves_what_is_saved_on_the_stream(tmp_path):
    cases = [{"parallel.tensor": 2, "parallel.sequence": on} for on in (False, True)]
    (saved, planned), _ = on_ranks(2, saved_and_planned, tmp_path, cases)
    assert saved == pytest.approx(planned, rel=0.01)
    assert (
        saved[0] - saved[1] >= 2 * (2 + 2) * HIDDEN * TOKENS / 2
    )  # two sublayers' inputs and normalised rows


def torchscale_calls(world, dtype):
    counts = []
    for layers in (2, 4):
        model = torchscale_model.Decoder(Shape(layers, HIDDEN, 4, 2, 16), dtype)
        with Calls() as calls:
            model(torch.zeros(2, 16, dtype=torch.long)).sum().backward()
        counts.append(calls.names.total())
    return (counts[1] - counts[0]) / 2


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16)])
@pytest.mark.slow
def test_a_layer_makes_at_most_half_of_torchscales_calls(tmp_path, precision, dtype):
    """A width that is no multiple of 16 takes PyTorch's GEMMs, as a GPU does."""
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
@pytest.mark.slow
def test_no_tensor_of_a_layer_waits_for_the_collector_which_a_step_turns_off(tmp_path, recompute):
    """PyTorch's activation checkpointing does leave cycles, of a few small closures."""
    ((garbage, _, _),) = on_ranks(
        1, per_layer, tmp_path, {"parallel.recompute": recompute}, garbage_in_cycles
    )
    assert garbage["tensors"] == 0


def test_a_layer_makes_4_collectives_and_reads_no_value_back(tmp_path):
    (calls, whole_step, _), _ = on_ranks(2, per_layer, tmp_path, {"parallel.tensor": 2}, operator_calls)
    assert {name: count for name, count in calls.items() if count and "c10d" in name} == {
        "c10d::allreduce_": 4
    }
    assert not whole_step["aten::_local_scalar_dense"]


def gpu_work(step):
    with standin.counted() as counts:
        step()
    return {
        "launches": sum(counts["launch"].values()),
        "synchronisations": sum(counts.get("sync", {}).values()),
    }


@pytest.mark.slow
@standin_only
@pytest.mark.parametrize(("block", "launches"), [({}, 23), (MODERN, 24)], ids=["default", "modern"])
def test_the_launches_of_a_layer_on_stand_in_gpus(tmp_path, block, launches):
    settings = block | {"run.device": "cuda", "model.dropout": 0.0}
    ((work, _, _),) = on_ranks(1, per_layer, tmp_path, settings, gpu_work, device="cuda")
    assert work == {"launches": launches, "synchronisations": 0}
