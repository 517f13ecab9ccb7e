"""What the engine relies on inside DeepSpeed. These fail first when the pinned version moves."""

import inspect
import sys

import pytest
import torch

from megadeep.runtime.process_group import process_groups
from tests.ranks import on_ranks
from tests.runs import build_phase, layout, small_config


def _overrides_without_a_base(world):
    from megadeep.engine.pipeline import HookedEngine, MeshGrid, StageModule

    return [
        f"{ours.__name__}.{name}"
        for ours in (HookedEngine, MeshGrid, StageModule)
        for name, member in vars(ours).items()
        if inspect.isfunction(member) and not hasattr(ours.__base__, name)
    ]


def test_every_override_still_overrides_something():
    added = ("run_step",)
    assert on_ranks(1, _overrides_without_a_base) == [[f"HookedEngine.{name}" for name in added]]


def _internals(world, config):
    import deepspeed

    engine = build_phase(world, config).engine
    assert deepspeed.comm.comm.cdb.shm_comm_op is None  # Nothing was compiled at start-up.
    assert "torch._inductor.compile_fx" not in sys.modules
    assert not list(engine.pipeline.module.parameters())
    assert engine.pipeline.optimizer.step == engine.update.run  # It is not wrapped.
    for held in engine.optimizer.memory:
        master, memory = held.owned.state["weight"], held.weights
        assert len(master) * config.parallel.data == len(memory)
        shares_memory = master.untyped_storage().data_ptr() == memory.untyped_storage().data_ptr()
        assert shares_memory == (memory.dtype == torch.float32)
    place = (
        engine.pipeline.stage_id,
        engine.pipeline.mpu.get_data_parallel_rank(),
        engine.replicas.tensor.rank,
    )
    # The world's, and ours for the tensor ranks, the data ranks, each way of transfers and the tied table.
    assert len(process_groups()) == 6
    return place


@pytest.mark.slow
def test_the_grid_and_the_partitions_are_as_assumed(tmp_path):
    config = small_config(
        tmp_path, layout(2, 2, 2), {"train.precision": "bf16"}
    )  # It has both kinds of buffer.
    places = on_ranks(8, _internals, config)
    assert places == [(stage, data, tensor) for stage in (0, 1) for data in (0, 1) for tensor in (0, 1)]


def _dtypes_between_stages(world, config):
    job, seen = build_phase(world, config), set()
    for part in job.engine.stage.parts.values():
        part.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    for module in job.engine.stage.modules():
        if hasattr(module, "qkv"):
            module.register_forward_pre_hook(lambda module, inputs: seen.add(("GEMM", inputs[0].dtype)))
    job.engine.step(job.batches.for_step(1, 0), 1e-3)
    return seen | {("gradient", parameter.main_grad.dtype) for parameter in job.engine.stage.parameters()}


def test_under_bf16_the_stream_and_the_gradients_stay_fp32(tmp_path):
    config = small_config(tmp_path, layout(pipeline=2), {"train.precision": "bf16"})
    expected = {torch.float32, ("GEMM", torch.bfloat16), ("gradient", torch.float32)}
    assert on_ranks(2, _dtypes_between_stages, config) == [expected] * 2
