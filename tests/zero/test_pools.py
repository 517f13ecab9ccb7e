"""The pools' places, the parts of an offloaded update, and when the transfers happen."""

import random
from itertools import pairwise

import pytest
import torch

from megadeep.config.layout import Layout
from megadeep.config.parallel import ParallelConfig
from megadeep.config.zero import Zero
from megadeep.description.tensors import TensorSpec
from megadeep.errors import UserError
from megadeep.model.cuts import plan_ranks
from megadeep.optim.buckets import Buckets
from megadeep.optim.state import OptimizerShard
from megadeep.optim.zero.gradients import PooledGradients
from megadeep.optim.zero.weights import PooledWeights
from megadeep.parallel.shard import Shard
from tests.engine.test_buffers import spec_of
from tests.gpu.support import GPU, standin_only
from tests.ranks import on_ranks
from tests.runs import build_phase, layout, small_config
from tests.zero.test_training import BRIEF, zero


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble", "dualpipev"])
@pytest.mark.parametrize("layers", [32, 45])
def test_nearly_every_bucket_can_be_gathered_during_the_one_before_it(schedule, layers):
    parallel, spec = ParallelConfig(pipeline=4, schedule=schedule, zero=3), spec_of(layers=layers)
    for rank, plans in enumerate(plan_ranks(spec, parallel)):
        passes = parallel.pipeline_schedule.order(rank, 16)
        buckets = Buckets.of(plans, spec.config, parallel, Layout(pipeline=4, data=2), passes)
        places, visits = buckets.weight_places, list(buckets.visits())
        assert len(visits) == 2 * 16 * len(buckets.all) and len(set(places)) <= 3
        late = [
            (one, other) for one, other in pairwise(visits) if one != other and places[one] == places[other]
        ]
        assert len(late) <= 0.02 * len(visits)


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_of_a_range_hold_each_element_once(seed):
    generator, shards, end = random.Random(seed), [], 0
    for number in range(generator.randint(1, 6)):
        shard = Shard.of(TensorSpec(f"tensor {number}", (generator.randint(1, 40),)))
        shards.append((shard, start := end + generator.randint(0, 9)))
        end = start + len(shard.span)
    whole, step = (
        OptimizerShard(shards, True, {"weight": torch.arange(end)}, "adamw"),
        generator.randint(1, 50),
    )

    def elements(owned):
        views = owned.views("weight")
        return [(s.name, *pair) for s, values in views for pair in zip(s.span, values.tolist(), strict=True)]

    parts = [whole.part(start, start + step) for start in range(0, end, step)]
    assert [element for part in parts for element in elements(part)] == elements(whole)


def test_zero_ranks_must_divide_the_replicas_unless_there_are_fewer():
    with pytest.raises(UserError, match=r"parallel\.zero_ranks=2 must divide the 3 data ranks"):
        small_config("unused", layout(data=3), zero(3, ranks=2)).layout()
    assert (
        Zero(3, ranks=8).dividing(small_config("unused", layout(data=3), zero(3, ranks=8)).layout().data) == 3
    )


def _events_of_a_step(world, config):
    job, events = build_phase(world, config), []
    engine = job.engine

    def noting(name, start):
        def start_noted(held):
            wait, bucket = start(held), held.buffer.key.bucket
            events.append((name, bucket))
            return lambda: (events.append((f"end {name}", bucket)), wait())

        return start_noted

    vars(engine.replicas).update(
        start_reduction=noting("reduce", engine.replicas.start_reduction),
        start_gather=noting("gather", engine.replicas.start_gather),
    )

    def note_passes(number):
        def hook(module, inputs, output):
            events.append(("forward", number))
            output.exact.register_hook(lambda _: events.append(("backward", number)))

        return hook

    for (_, number), block in engine.stage.blocks().items():
        block.attn.register_forward_hook(note_passes(number))
    engine.step(job.batches.for_step(1, 0), 1e-3)
    engine.overlap.await_weights()
    return events


def test_stage_3_transfers_each_bucket_during_its_neighbours_pass(tmp_path):
    config = small_config(tmp_path, BRIEF, layout(data=2), zero(3), {"train.micro_batch": 6})
    events, _ = on_ranks(2, _events_of_a_step, config)
    turn = events.index(("forward", 4))
    forward, backward = events[:turn], events[turn:]

    def surrounds(events, transfer, bucket, passing):
        return (
            events.index((transfer, bucket))
            < events.index(passing)
            < events.index((f"end {transfer}", bucket))
        )

    assert all(surrounds(forward, "gather", bucket, ("forward", bucket - 1)) for bucket in (2, 3, 4))
    assert all(surrounds(backward, "gather", bucket, ("backward", bucket + 1)) for bucket in (2, 1, 0))
    assert all(surrounds(backward, "reduce", bucket, ("backward", bucket - 1)) for bucket in (4, 3, 2, 1))


def _step_with(world, config, fault):
    job = build_phase(world, config)
    if fault == "weights freed in use":
        PooledWeights.prefetch = lambda weights, bucket, in_use: weights._fetch((in_use + 2) % 5)
    else:
        acquire = PooledGradients.acquire
        PooledGradients.acquire = lambda pool, bucket: (pool._freed.clear(), acquire(pool, bucket))
    try:
        return job.engine.step(job.batches.for_step(1, 0), 1e-3).loss
    except RuntimeError as error:
        return str(error)


@pytest.mark.slow
@standin_only
@pytest.mark.parametrize("fault", ["weights freed in use", "gradients taken before they are free"])
def test_the_stand_in_catches_a_place_that_is_used_at_the_wrong_time(tmp_path, fault):
    config = small_config(tmp_path, BRIEF, GPU, zero(3, offload=True))
    assert "a race in device memory" in on_ranks(1, _step_with, config, fault, device="cuda")[0]
