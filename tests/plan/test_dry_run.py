"""The dry run: against ranks that have values, against `plan`, and the targets that it holds.

tests/gpu/test_kernel_costs.py has the targets for a layer's kernels and for the logits.
"""

import json
import multiprocessing
from collections import Counter

import pytest

from megadeep import load_config
from megadeep.model.cuts import plan_ranks
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.plan.memory import rank_memory
from megadeep.plan.speed import step_speed
from megadeep.plan.summary import setting_of
from megadeep.plan.traffic import rank_traffic
from tests import standin
from tests.gpu.support import standin_only
from tests.ranks import on_ranks, start
from tests.runs import build_phase, small_config

pytestmark = [standin_only, pytest.mark.slow]


def _save(path, function, config, devices):
    from benchmarks.dry_run.summary import job_of

    multiprocessing.current_process().daemon = False  # It forks the ranks.
    path.write_text(json.dumps(function(job_of(config, devices))))


def summary(job):
    from benchmarks.dry_run.summary import summarise_step

    return summarise_step(job)


@pytest.fixture
def dry_run(tmp_path):
    def run(config, devices, function=summary):
        process = start(_save, tmp_path / "found", function, config, devices, device="cuda")
        process.join()
        assert process.exitcode == 0
        return json.loads((tmp_path / "found").read_text())

    return run


def assert_plan_agrees(config, devices, found, time, memory):
    spec = ModelSpec(config.model, VocabularySpec(50_304), config.data.seq_len)
    setting, ranks = (
        setting_of(config, spec, config.layout(devices).data, True),
        plan_ranks(spec, config.parallel),
    )
    planned = [rank_memory(setting, rank, plans) for rank, plans in enumerate(ranks)]
    assert step_speed(setting, ranks).seconds == pytest.approx(found["estimated_step_seconds"], rel=time)
    tensors = [each.peak - each.overhead for each in planned]
    assert tensors == pytest.approx(found["peak_memory_by_rank"], rel=memory)
    sent = [sum(rank_traffic(setting, plans)) for plans in ranks]
    assert sent == pytest.approx(found["bytes_sent_by_rank"], rel=0.1)


@pytest.mark.parametrize(("name", "least_mfu"), [("deep-1b", 0.35), ("deep-7b", 0.48)])
def test_the_shipped_decoders_on_64_gpus(dry_run, name, least_mfu):
    config = load_config(name)
    found = dry_run(config, 64)
    assert found["host_syncs_per_step"] == 2, found["host_syncs"]
    assert 5.5 < found["data_parallel_bytes_per_parameter"] <= 6
    assert found["overlapped_share"] >= 0.8
    assert found["estimated_mfu"] >= least_mfu, found["largest_items"]
    assert_plan_agrees(config, 64, found, time=0.02, memory=0.05)


def test_without_overlap_no_gradient_leaves_early(dry_run):
    found = dry_run(load_config("deep-1b", ["model.layers=4", "parallel.overlap=false"]), 64)
    assert found["overlapped_share"] == 0


@pytest.mark.parametrize(("schedule", "least", "most"), [("1f1b", 0.28, 0.36), ("zero-bubble", 0, 0.1)])
def test_the_bubble_of_8_ranks_and_16_micro_batches(dry_run, schedule, least, most):
    shape = [
        "model.layers=62",
        "train.global_batch=16",
        "parallel.pipeline=8",
        f"parallel.schedule={schedule}",
    ]
    assert least < dry_run(load_config("deep-7b", shape), 8)["bubble"] <= most


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deep-7b-muon", "parallel.tensor=2 parallel.pipeline=2 parallel.schedule=1f1b"),
        ("deep-7b", "parallel.pipeline=2 parallel.chunks=2 train.cuda_graphs=true"),
        ("deep-7b", "parallel.tensor=2 parallel.pipeline=1 parallel.sequence=true parallel.recompute=2"),
        (
            "deep-7b",
            "parallel.pipeline=2 parallel.schedule=dualpipev model.residual=pre-ln model.qk_norm=true",
        ),
        ("deepnet-200", "model.encoder_layers=12 train.global_batch=1024 parallel.pipeline=2"),
    ],
)
def test_plan_agrees_on_other_settings(dry_run, name, overrides):
    config = load_config(name, ["model.layers=12", "train.global_batch=32", *overrides.split()])
    assert_plan_agrees(config, 16, dry_run(config, 16), time=0.1, memory=0.1)


def counted_with_values(world, config):
    from megadeep.runtime.step_agreement import StepAgreement

    job = build_phase(world, config)
    for step in (1, 2):
        with standin.counted() as counts:
            job.engine.step(job.batches.for_step(step, 0) if job.engine.reads_data else [], 1e-4)
            StepAgreement(world, job.engine.compute.device)([0], [0.0])
    launches = counts["launch"]
    return job.engine.spec.vocabulary.size, {
        "gemms": launches["aten::mm"] + launches["aten::addmm"],
        "fused": sum(count for name, count in launches.items() if name.startswith("megadeep::")),
        "calls": counts["nccl"].total(),
        "sent": counts["sent"].total(),
        "waits": counts["sync"].total(),
    }


def counted_without(job):
    from benchmarks.dry_run import counts
    from benchmarks.dry_run.ranks import trace_job
    from tests.standin.hollow.trace import Collective, Launch, Transfer

    def count(trace):
        kernels = [launch.kernel for launch in counts.last_step(trace, Launch)]
        return {
            "gemms": Counter(kernel.kind for kernel in kernels)["gemm"],
            "fused": sum(kernel.name.startswith("megadeep::") for kernel in kernels),
            "calls": len(counts.last_step(trace, Collective) + counts.last_step(trace, Transfer)),
            "sent": counts.bytes_sent(trace),
            "waits": counts.host_waits(trace).total(),
        }

    return list(map(count, trace_job(job)))


def test_it_counts_what_ranks_with_values_do(dry_run, tmp_path):
    settings = {"run.device": "cuda", "train.precision": "bf16", "parallel.pipeline": 2, "parallel.data": 2}
    config = small_config(tmp_path, settings)
    sizes, ranks = zip(*on_ranks(4, counted_with_values, config, device="cuda"), strict=True)
    config = small_config(tmp_path, settings, {"model.vocab_size": sizes[0]})
    assert dry_run(config, 4, counted_without) == [ranks[0], ranks[2]]
