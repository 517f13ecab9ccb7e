"""The dry run: against ranks with values, against the description's counts, and the targets it holds.

tests/gpu/test_kernel_costs.py has the targets for a layer's kernels and for the logits.
"""

import json
import multiprocessing
import re
from collections import Counter, defaultdict

import pytest

from megadeep import load_config
from megadeep.description.work import Arrival, Exchange, HostWait
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.plan.events import Collective, Launch, Transfer
from megadeep.plan.memory import rank_memory
from megadeep.plan.parameters import HOLDERS, held_parameters
from megadeep.plan.passes import stage_work
from megadeep.plan.pools import pooled_parameters
from megadeep.plan.speed import step_speed
from megadeep.plan.step import rank_steps
from megadeep.plan.summary import setting_of, spec_of
from megadeep.plan.traffic import rank_traffic
from tests import standin
from tests.gpu.support import standin_only
from tests.plan.own import BRANCHES, RULE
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


def described_kernels(setting, stages):
    """A step's launches, FLOPs and bytes, by the kind of kernel."""
    totals = defaultdict(Counter)
    for times, passes in (piece for stage in stages for piece in stage_work(setting, stage)):
        count = times * setting.micro_batches
        for each in (each for each in sum(passes, ()) if not isinstance(each, Arrival | HostWait)):
            for kernel in each.beside if isinstance(each, Exchange) else [each]:
                totals[kernel.kind].update(
                    launches=count, flops=count * kernel.flops, bytes=count * kernel.moved
                )
    return totals


def assert_plan_agrees(config, devices, found, time, memory, other_bytes=0.25):
    """`other_bytes` bounds the kernels besides GEMMs, attention and the fused op, which are not exact."""
    setting = assert_totals_agree(config, devices, found, time, memory)
    for rank, step in enumerate(rank_steps(setting)):
        described, traced = described_kernels(setting, step.contents), found["kernels_by_rank"][rank]
        assert described.keys() == traced.keys()
        for axes in HOLDERS:  # Each pass clears a pooled bucket's gradients, and adds to the rank's own part.
            size = 4 * pooled_parameters(step.contents, setting.layout, setting.zero, axes).trained
            own = size // setting.zero.dividing(setting.layout.size(*axes))
            described["other"]["bytes"] += setting.micro_batches * (size + 3 * own)
        assert described.pop("other")["bytes"] == pytest.approx(traced["other"]["bytes"], rel=other_bytes)
        for kind, totals in described.items():
            assert (totals["launches"], totals["flops"]) == (traced[kind]["launches"], traced[kind]["flops"])
            assert totals["bytes"] == pytest.approx(traced[kind]["bytes"], rel=0.02), kind


def assert_totals_agree(config, devices, found, time, memory):
    """Of the traffic, the state, the step's time and the peak memory. Returns `plan`'s setting."""
    spec = spec_of(config, VocabularySpec(config.model.vocab_size or 50_304))
    setting = setting_of(config, spec, config.layout(devices), True, found["document_length"])
    planned = [rank_memory(setting, rank) for rank in range(config.parallel.pipeline)]
    for rank, step in enumerate(rank_steps(setting)):
        sent, really_sent = rank_traffic(setting, step), found["traffic_by_rank"][rank]
        # Muon's matrices do not divide evenly among the ranks.
        assert sent == pytest.approx(really_sent, rel=0.05 if setting.optimizer.whole_matrices else 0.005)
        assert held_parameters(step.contents, setting.layout).total == found["parameters_by_rank"][rank]
        assert planned[rank].state == pytest.approx(found["state_by_rank"][rank], rel=0.002)
    assert step_speed(setting).seconds == pytest.approx(found["estimated_step_seconds"], rel=time)
    tensors = [each.peak - each.overhead for each in planned]
    assert tensors == pytest.approx(found["peak_memory_by_rank"], rel=memory)
    assert max(each.peak for each in planned) == pytest.approx(found["estimated_peak_memory"], rel=memory)
    return setting


@pytest.mark.parametrize(("name", "least_mfu"), [("deep-1b", 0.35), ("deep-7b", 0.48)])
def test_the_shipped_decoders_on_64_gpus(dry_run, name, least_mfu):
    config = load_config(name)
    found = dry_run(config, 64)
    assert found["host_syncs_per_step"] == 2, found["host_syncs"]
    assert 5.5 < found["data_parallel_bytes_per_parameter"] <= 6
    assert found["overlapped_share"] >= 0.8
    assert found["estimated_mfu"] >= least_mfu, found["largest_items"]
    assert_plan_agrees(config, 64, found, time=0.02, memory=0.05)


def test_the_shipped_mixture_on_64_gpus(dry_run):
    """With a third of its layers and a quarter of its batch, to be quick."""
    config = load_config("deep-30b-a3b", ["model.layers=24", "train.global_batch=256"])
    found, passes = dry_run(config, 64), 8 * 12  # of a mixture, on the rank that has no dense layer
    assert found["host_syncs_per_step"] == 2 + passes, found["host_syncs"]
    assert found["experts"]["overlapped_share"] > 0.99 > found["experts"]["estimated_hidden_share"] > 0.5
    assert_plan_agrees(config, 64, found, time=0.02, memory=0.05)


@pytest.mark.parametrize(
    ("overrides", "waits"),
    [
        ("parallel.expert=1 parallel.pipeline=1 model.experts.count=16", 0),
        ("parallel.expert=1 parallel.pipeline=1 model.experts.count=16 train.cuda_graphs=true", 0),
        ("parallel.expert=4 parallel.tensor=2 parallel.sequence=true parallel.schedule=zero-bubble", 40),
        ("parallel.pipeline=1 parallel.recompute=2", 24),
        ("model.layers=18 parallel.pipeline=1 model.experts={every: 3, count: 8}", 12),
        ("parallel.pipeline=1 model.experts={count: 256, active: 8, shared: 0, ffn_hidden: 256}", 16),
        ("parallel.pipeline=1 model.bias=true model.experts.balance=sequence optimizer.name=adamw", 16),
        ('parallel.pipeline=1 train.freeze=["*.experts.*.down.*","*.router.*"]', 16),
        ("parallel.pipeline=1 run.kernels=torch", 16),
    ],
)
def test_plan_agrees_on_mixtures(dry_run, overrides, waits):
    small = "model.layers=8 model.experts.dense_layers=0 train.global_batch=32 parallel.chunks=1"
    config = load_config("deep-30b-a3b", re.split(r" (?=[\w.]+=)", f"{small} {overrides}"))
    found = dry_run(config, 16)
    assert found["host_syncs_per_step"] == 2 + waits, found["host_syncs"]
    assert_plan_agrees(config, 16, found, time=0.1, memory=0.1)


def test_four_streams_add_at_most_four_launches_to_a_layer(dry_run):
    def launches(streams, layers):
        sizes = f"model.streams={streams} model.layers={layers} train.global_batch=1 train.micro_batch=1"
        alone = "parallel.tensor=1 parallel.pipeline=1 parallel.schedule=1f1b parallel.recompute=none"
        (kernels,) = dry_run(load_config("deep-7b", f"{sizes} {alone}".split()), 1)["kernels_by_rank"]
        return sum(kind["launches"] for kind in kernels.values())

    one, four = ((launches(streams, 4) - launches(streams, 2)) / 2 for streams in (1, 4))
    assert one < four <= one + 4


def layer_summary(job):
    from benchmarks.dry_run.summary import summarise_layer

    return summarise_layer(job)


def test_selective_recomputation_saves_a_quarter_of_a_layers_activations_for_under_3_percent(dry_run):
    configs = (load_config("deep-7b-muon", [f"parallel.recompute={each}"]) for each in ("none", "selective"))
    plain, selective = (dry_run(config, 4, layer_summary) for config in configs)
    assert selective["activation_bytes_per_layer"] <= 0.75 * plain["activation_bytes_per_layer"]
    for before, after in zip(
        *(each["estimated_layer_seconds_range"] for each in (plain, selective)), strict=True
    ):
        assert before < after < 1.03 * before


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
        ("deep-7b", "parallel.tensor=2 parallel.pipeline=1 parallel.sequence=true model.qk_norm=all-heads"),
        ("deepnet-200", "model.encoder_layers=12 train.global_batch=1024 parallel.pipeline=2"),
        ("deep-7b-muon", "model.streams=4 parallel.pipeline=2 parallel.recompute=2"),
        ("deep-1b", "parallel.tensor=2 parallel.sequence=true parallel.recompute=selective"),
        ("deep-7b-muon", "parallel.pipeline=2 parallel.chunks=2 parallel.recompute=selective"),
        (
            "deepnet-200",
            "model.encoder_layers=6 train.global_batch=1024 model.streams=2 model.residual=pre-ln",
        ),
    ],
)
def test_plan_agrees_on_other_settings(dry_run, name, overrides):
    config = load_config(name, ["model.layers=12", "train.global_batch=32", *overrides.split()])
    assert_plan_agrees(config, 16, dry_run(config, 16), time=0.1, memory=0.1)


def test_plan_agrees_where_the_hosts_run_ahead_of_a_filling_pipeline(dry_run):
    layout = [
        "parallel.pipeline=2",
        "parallel.schedule=zero-bubble",
        "parallel.chunks=4",
        "train.micro_batch=1",
    ]
    config = load_config("deep-1b", layout)
    assert_plan_agrees(config, 512, dry_run(config, 512), time=0.1, memory=0.1)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("deep-1b", [*BRANCHES, "parallel.pipeline=2", "parallel.schedule=zero-bubble"]),
        ("deep-1b-muon", [*BRANCHES, "parallel.tensor=2", "parallel.sequence=true"]),
        ("deep-1b", [RULE, "parallel.tensor=2", "parallel.pipeline=2", "parallel.recompute=2"]),
    ],
)
def test_plan_is_near_with_own_classes(dry_run, name, overrides):
    config = load_config(
        name, ["model.layers=48", "model.positions=learned", "train.global_batch=128", *overrides]
    )
    assert_plan_agrees(config, 16, dry_run(config, 16), time=0.15, memory=0.15, other_bytes=0.3)


def test_plan_is_near_with_an_attention_that_writes_out_its_scores(dry_run):
    own = "model.attention_class=tests.plan.own:UnfusedAttention"
    config = load_config("deep-1b", ["model.layers=12", "model.positions=learned", own])
    found, setting = (
        dry_run(config, 64),
        setting_of(config, spec_of(config, VocabularySpec(50_304)), config.parallel.layout(64), True),
    )
    assert step_speed(setting).seconds == pytest.approx(found["estimated_step_seconds"], rel=0.15)
    assert rank_memory(setting, 0).peak == pytest.approx(found["estimated_peak_memory"], rel=0.15)


def test_plan_agrees_with_frozen_tensors(dry_run):
    freeze = 'train.freeze=["decoder.layers.[2-4].*", "*.attn.q.*", "*.ffn.down.*"]'
    layout = ["parallel.tensor=2", "parallel.sequence=true", "parallel.pipeline=2", "parallel.chunks=2"]
    config = load_config("deep-7b", ["model.layers=12", "train.global_batch=32", freeze, *layout])
    assert_plan_agrees(config, 16, dry_run(config, 16), time=0.1, memory=0.1)


def refusal(job):
    with pytest.raises(UserError) as caught:
        summary(job)
    return str(caught.value)


def test_a_class_that_needs_values_is_refused(dry_run):
    config = load_config("deep-1b", ["model.layers=2", "model.ffn_class=tests.plan.own:Choosy"])
    assert "a dry run holds no values" in dry_run(config, 64, refusal)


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

    def count(trace):
        kernels = [launch.kernel for launch in counts.last_step(trace, Launch)]
        return {
            "gemms": Counter(kernel.kind for kernel in kernels)["gemm"],
            "fused": sum(kernel.name.startswith("megadeep::") for kernel in kernels),
            "calls": len(counts.last_step(trace, Collective) + counts.last_step(trace, Transfer)),
            "sent": sum(counts.traffic(trace, job.layout).values()),
            "waits": counts.host_waits(trace).total(),
        }

    return [count(rank.trace) for rank in trace_job(job)]


def test_it_counts_what_ranks_with_values_do(dry_run, tmp_path):
    settings = {"run.device": "cuda", "train.precision": "bf16", "parallel.pipeline": 2, "parallel.data": 2}
    config = small_config(tmp_path, settings)
    sizes, ranks = zip(*on_ranks(4, counted_with_values, config, device="cuda"), strict=True)
    config = small_config(tmp_path, settings, {"model.vocab_size": sizes[0]})
    assert dry_run(config, 4, counted_without) == [ranks[0], ranks[2]]
