"""`plan` for mixtures, against built stages and real ranks. tests/plan/test_dry_run.py has the dry run."""

import json
from dataclasses import replace

import pytest

from megadeep import load_config
from megadeep.config.layout import Layout
from megadeep.errors import UserError
from megadeep.model.spec import VocabularySpec
from megadeep.parallel.shard import slots_of
from megadeep.plan.contents import CutModel
from megadeep.plan.events import HOST_WAITS, Bundle, RankTrace, events_of
from megadeep.plan.gpus import H100
from megadeep.plan.memory import rank_memory, saved_by_layer
from megadeep.plan.parameters import held_parameters
from megadeep.plan.passes import stage_bundles, stage_work
from megadeep.plan.replay import step_seconds
from megadeep.plan.search import Cluster
from megadeep.plan.speed import step_speed
from megadeep.plan.summary import setting_of, spec_of
from megadeep.train.layout_advice import advise
from tests.commands import call
from tests.engine.test_costs import per_layer, saved_bytes
from tests.experts.support import MODERN, MUON, SHORT, experts, split
from tests.ranks import on_ranks
from tests.runs import build_phase, small_config

ONE_STAGE = "parallel.pipeline=1", "parallel.schedule=1f1b"


def setting(*overrides, devices=8):
    config = load_config("deep-30b-a3b", [*ONE_STAGE, *overrides])
    return setting_of(config, spec_of(config, VocabularySpec(50_304)), config.layout(devices), True)


def plan(capsys, *words):
    status, out, err = call(capsys, "plan", *words, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


def test_the_counts_are_the_published_ones_of_mixtral(capsys):
    sizes = "layers=32 hidden=4096 heads=32 kv_heads=8 vocab_size=32000 residual=pre-ln embed_norm=false"
    words = (
        *(f"model.{each}" for each in sizes.split()),
        "model.experts={count: 8, active: 2, ffn_hidden: 14336}",
    )
    found = plan(capsys, "deep-7b-muon", *words, "run.device=cpu")
    balances = 32 * 8
    assert found["parameters"] - balances == 46_702_792_704
    assert found["active_parameters"] - balances == 12_879_925_248
    assert found["trained_parameters"] == found["parameters"]


def held_and_planned(world, config):
    job = build_phase(world, config)
    engine, layout = job.engine, config.layout(world.size)
    planned, place = setting_of(config, engine.spec, layout, False), engine.stage_number
    memory = engine.optimizer.memory
    state = {id(each.untyped_storage()): each for held in memory for each in held.owned.state.values()}
    real = {
        "parameters": sum(len(shard.span) for slot in slots_of(engine.stage) for shard in slot.shards),
        "gradients": sum(held.gradients.nbytes for held in memory),
        "optimizer": sum(each.nbytes for each in state.values()),
    }
    held = held_parameters(planned.shares[place].contents, layout)
    return real, {"parameters": held.total, **rank_memory(planned, place)._asdict()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings", [split(2, data=4) | MUON | experts(shared=1), split(2, pipeline=2) | experts(every=2)]
)
def test_a_rank_holds_what_is_planned(tmp_path, settings):
    large = {"model.hidden": 256, "train.precision": "bf16", "model.tie_embeddings": False}
    for real, planned in on_ranks(4, held_and_planned, small_config(tmp_path, SHORT, large, settings)):
        assert real.pop("parameters") == planned["parameters"]
        assert real == pytest.approx({key: planned[key] for key in real}, rel=0.02)  # Buffers are padded.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, experts()),
        (1, MODERN | experts(shared=2, active=3)),
        (2, MODERN | experts(shared=1) | split(1, tensor=2, sequence=True)),
        (2, MODERN | experts() | split(2) | {"train.global_batch": 4}),
        (2, experts() | split(2) | {"train.global_batch": 4, "train.freeze": ["*.ffn.experts.*"]}),
    ],
)
def test_a_layer_saves_what_is_planned(tmp_path, ranks, settings):
    """Beyond a dense layer. One expert rank gets the rows that the other lacks, so their sum is compared."""

    def saved(settings):
        found = on_ranks(ranks, per_layer, tmp_path, settings, saved_bytes)
        return sum(layer["bytes"] for layer, _, _ in found), ranks * found[0][2]

    dense = {"model.experts": None, "parallel.expert": 1, "train.freeze": []}
    (real, planned), (real_dense, planned_dense) = saved(settings), saved(settings | dense)
    assert real - real_dense == planned - planned_dense


def test_expert_ranks_divide_the_weights_and_not_the_optimizer():
    whole, divided = (rank_memory(setting(f"parallel.expert={size}"), 0) for size in (1, 8))
    routed = 71 * 64 * 3 * 2048 * 1024
    assert whole.weights - divided.weights == 2 * routed * 7 // 8
    assert whole.gradients - divided.gradients == 4 * routed * 7 // 8
    assert whole.optimizer == divided.optimizer


def test_the_traffic_is_four_all_to_alls_a_layer_and_fewer_gradients(capsys):
    words = "tiny-moe", "run.device=cuda", "parallel.data=4", "model.bias=false", "train.micro_batch=1"
    words += "optimizer.name=adamw", "train.precision=bf16"
    whole, divided = (plan(capsys, *words, f"parallel.expert={size}") for size in (1, 4))
    sent, by_experts = (each["stages"][0]["estimated_traffic"] for each in (whole, divided))
    config = load_config("tiny-moe")
    model, length = config.model, config.data.seq_len
    rows, counts = 2 * length * 2 * model.hidden, 4 * 8
    assert by_experts["expert"] == divided["micro_batches"] * model.layers * (4 * rows + counts) * 3 // 4
    routed = model.layers * 8 * (2 + (model.activation == "swiglu")) * model.hidden * 96
    assert sent["data"] - by_experts["data"] == pytest.approx(6 * routed * 3 / 4, rel=1e-4)
    assert "expert" not in sent


@pytest.mark.parametrize("length", [512, 4096])  # The host sets the pace, and then the GPU does.
def test_a_bundle_with_waits_takes_as_long_as_its_events(length):
    made = setting(f"data.seq_len={length}", "model.experts.dense_layers=0")
    (stage,) = made.shares[0].contents
    forward = [each for times, work in stage_work(made, stage) for each in work.forward * times]
    bundle = stage_bundles(made, stage).forward

    def seconds(events):
        return step_seconds([RankTrace(0, [[*events, *HOST_WAITS]])], H100.best)

    assert seconds([bundle]) == pytest.approx(seconds(events_of(forward, made.layout)), rel=0.01)
    # The host has no lead afterwards, with which to hide the launches of what follows.
    launching = Bundle(1e-6, 500)
    assert seconds([bundle, launching]) - seconds([bundle]) == pytest.approx(500 * 25e-6, rel=0.01)


@pytest.mark.parametrize(
    ("words", "helps"), [("", True), ("parallel.expert=2", False), ("train.precision=fp32", False)]
)
def test_graphs_help_unless_the_host_needs_the_sizes(words, helps):
    eager = setting("data.seq_len=64", "model.hidden=256", "parallel.expert=1", *words.split(), devices=2)
    assert (step_speed(replace(eager, cuda_graphs=True)).seconds < step_speed(eager).seconds) == helps


def test_a_mixture_is_not_compiled():
    def saved(*words):
        eager = setting("model.streams=2", "parallel.expert=1", *words)
        return [
            saved_by_layer(each, eager.spec.config.stacks[0])
            for each in (eager, replace(eager, compiled=True))
        ]

    assert len(set(saved("model.experts.dense_layers=0"))) == 1 < len(set(saved("model.experts=null")))


@pytest.mark.parametrize("every", [0, 1, 4])
def test_alternating_layers_are_counted_as_one_by_one(every):
    config = load_config(
        "tiny-moe", ["model.experts.every=3", "model.experts.dense_layers=4", "model.layers=23"]
    )
    model, (depth,) = CutModel(spec_of(config, VocabularySpec(101))), config.model.stacks
    for numbers in (range(start, stop) for start in range(23) for stop in range(start + 1, 24)):
        counted = {}
        for number in numbers:
            counted.setdefault(model.spec.layer(depth, number), [0, 0])[
                bool(every) and number % every == 0
            ] += 1
        assert {run.layer.spec: list(run[1:]) for run in model.count(depth, numbers, every)} == counted


@pytest.mark.slow
def test_the_search_and_the_advice_offer_an_expert_axis(capsys):
    small = *ONE_STAGE, "model.layers=8", "train.global_batch=8", "model.experts.count=12"
    found = plan(capsys, "deep-30b-a3b", *small, "parallel.expert=1", "--devices=8")["layouts"]
    offered = [load_config("deep-30b-a3b", [*small, *each["overrides"]]).layout(8) for each in found]
    assert {layout.expert for layout in offered} == {1, 2, 4}
    config = load_config(
        "deep-30b-a3b", [*ONE_STAGE, "model.layers=8", "parallel.expert=1", "train.global_batch=16"]
    )
    spec = spec_of(config, VocabularySpec(50_304))
    assert config.layout(16) == Layout(data=16)
    assert "parallel.expert=8" in advise(config, spec, Cluster(16, 80 * 10**9, 8), 10**6)


def refusal(world, config):
    with pytest.raises(UserError) as caught:
        build_phase(world, config)
    return str(caught.value)


def test_train_names_the_experts_that_cannot_fit(tmp_path):
    (said,) = on_ranks(1, refusal, small_config(tmp_path, SHORT, experts(ffn_hidden=1 << 24)))
    assert "model.experts.count=8 over parallel.expert=1) cannot fit" in said


def test_the_text_names_the_active_parameters_and_the_axis(capsys):
    status, out, _ = call(capsys, "plan", "tiny-moe", "parallel.expert=2")
    assert status == 0 and "load all experts evenly" in out and "data 2, expert 2" in out
    assert "frozen" not in out
    assert "parallel.expert" not in call(capsys, "plan", "tiny", "--devices=1")[1]
