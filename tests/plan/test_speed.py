"""plan's estimates of time, its search, and what the shipped configs and `train` make of them."""

from dataclasses import replace

import pytest

from megadeep import load_config
from megadeep.config.files import shipped_configs
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.plan.memory import rank_memory
from megadeep.plan.parameters import parameter_count
from megadeep.plan.search import Cluster, Search, _recomputing, fits
from megadeep.plan.setting import OptimizerNeeds
from megadeep.plan.speed import least_seconds, step_speed
from megadeep.plan.summary import plan_config, setting_of
from megadeep.runtime.console import Console
from megadeep.train.layout_advice import advise, give_advice
from tests.gpu.support import standin_only
from tests.plan.own import BRANCHES, RULE
from tests.plan.test_plan import plan
from tests.ranks import on_ranks
from tests.runs import build_phase, joined, small_config

OWN = dict(word.split("=") for word in (BRANCHES[1], RULE))


def inputs(name, devices, *overrides):
    config = load_config(name, list(overrides))
    spec = ModelSpec(config.model, VocabularySpec(50_304), config.data.seq_len)
    return config, spec, Cluster(devices, 80 * 10**9, 8)


def search_of(config, spec, cluster):
    return Search(setting_of(config, spec, config.layout(cluster.devices), True), cluster)


def test_the_figures_follow_from_the_step():
    plan = plan_config(load_config("deep-1b", ["parallel.data=64"]), True, None)
    seconds, tokens = plan["estimated_step_seconds"], 256 * 2048
    flops = 6 * (128 * (12 * 768**2 + 2048 * 768) + 768 * 50_304)
    assert plan["estimated_tokens_per_second"] == pytest.approx(tokens / seconds)
    assert plan["estimated_mfu"] == pytest.approx(flops * tokens / seconds / (64 * 989e12))
    assert plan["estimated_days"] == pytest.approx(40_000 * seconds / 86_400)
    assert plan["estimated_gpu_hours"] == pytest.approx(24 * 64 * plan["estimated_days"])


def test_muon_keeps_one_moment_of_the_layers_matrices():
    adamw, muon = (
        plan_config(load_config("deep-1b", [f"optimizer.name={name}", "parallel.data=2"]), True, None)
        for name in ("adamw", "muon")
    )
    spared = 4 * 128 * 12 * 768**2
    assert adamw["checkpoint_bytes"] - muon["checkpoint_bytes"] == spared
    for part in ("optimizer", "host_copy"):
        with_adamw, with_muon = (plan["stages"][0]["estimated_memory"][part] for plan in (adamw, muon))
        assert with_adamw - with_muon == spared // 2


def test_each_state_of_an_optimizer_costs_memory_and_time():
    base = search_of(*inputs("deep-1b", 2)).base
    none, matrices, all_ = (replace(base, optimizer=OptimizerNeeds(*n)) for n in ((0, 0), (3, 0), (3, 3)))
    least, *more = (rank_memory(setting, 0).optimizer for setting in (none, matrices, all_))
    assert [size - least for size in more] == [6 * 128 * 12 * 768**2, 6 * parameter_count(base.spec)]
    assert step_speed(none).seconds < step_speed(matrices).seconds < step_speed(all_).seconds


@pytest.mark.slow
def test_the_bounds_hold_where_the_host_sets_the_pace():
    search = search_of(*inputs("deepnet-200", 4, "train.global_batch=8", "train.micro_batch=1"))
    for setting in [each for plain in search._candidates() for each in (plain, *_recomputing(plain))][::4]:
        assert least_seconds(setting) <= step_speed(setting).seconds


def handicapped(choice):
    parallel = choice.setting.parallel
    return choice.speed.seconds * 1.01 ** (parallel.zero - 1) * 1.02**parallel.offload


@pytest.mark.slow
def test_the_bounds_rule_out_no_better_layout():
    """Against judging everything. To be quick, that has the ZeRO settings on two layouts only."""
    small = ["model.layers=16", "train.global_batch=32", "parallel.pipeline=1"]
    config, spec, cluster = inputs("deep-7b", 4, *small)
    search = search_of(config, spec, cluster._replace(device_memory=16 * 10**9))
    settings = list(search._candidates())
    settings += [each for setting in settings for each in _recomputing(setting)]
    settings += [
        replace(each, parallel=each.parallel.model_copy(update={"zero": zero, "offload": offload}))
        for each in settings
        if each.layout.data == 4 or (each.layout.data == each.layout.pipeline == 2 and each.micro_batch == 1)
        for zero, offload in ((2, False), (3, False), (1, True), (3, True))
    ]
    judged = [search.judge(setting) for setting in settings]
    fitting = [choice for choice in judged if fits(choice.peak_memory, 16 * 10**9)]
    assert 0 < len(fitting) < len(judged)
    assert all(least_seconds(choice.setting) <= choice.speed.seconds for choice in judged)
    for found in search.fastest(8):
        rivals = [handicapped(c) for c in fitting if c.setting.layout == found.setting.layout]
        assert fits(found.peak_memory, 16 * 10**9) and handicapped(found) < 1.006 * min(rivals)
    assert handicapped(search.fastest(1)[0]) == pytest.approx(min(map(handicapped, fitting)), rel=0.006)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "devices"),
    [
        (name, devices)
        for name in shipped_configs()
        for devices in ((16, 32, 64) if name == "deep-30b-a3b" else (8, 16, 32, 64))
        if name.startswith("deep") and (devices == 64 or name != "deep-7b-128k")
    ],
)
def test_a_shipped_layout_fits_and_is_near_the_best(name, devices):
    config, spec, cluster = inputs(name, devices)
    if (
        name == "deepnet-1000" and devices < 64
    ):  # It waits for Python, and 64 GPUs allow no larger micro-batch.
        config = load_config(name, ["train.micro_batch=128"])
    search = search_of(config, spec, cluster)
    if name == "deepnet-200":  # At the realistic rate of launches it waits for Python too.
        search = Search(replace(search.base, cuda_graphs=True), cluster)
    own = search.judge(search.base)
    assert not config.train.cuda_graphs and fits(own.peak_memory, cluster.device_memory)
    assert search.fastest(1, within=own.speed.seconds / 1.05) == []


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--devices=4 --device-memory=20GB", [1, None, False, "none"]),
        ("--devices=4 --device-memory=12GB --host-memory=1GB", [3, None, False]),
        ("--devices=4 --device-memory=11GB --host-memory=1GB", [1, None, False, "selective"]),
        ("--devices=1 --device-memory=14GB", [2, None, True]),
    ],
)
def test_the_search_takes_the_memory_options_that_pay(capsys, words, options):
    small = ["model.layers=16", "train.global_batch=32", "data.seq_len=1024", "model.kv_heads=1"]
    found = plan(capsys, "deep-7b", *small, *words.split())
    parallel = load_config("deep-7b", small + found["layouts"][0]["overrides"]).parallel
    assert [parallel.zero, parallel.zero_ranks, parallel.offload, parallel.recompute][
        : len(options)
    ] == options
    assert (found["fits"], found["precision"]) == (True, "bf16")


def test_over_a_slow_network_the_state_is_divided_within_a_node():
    small = "model.layers=16", "model.kv_heads=1", "data.seq_len=1024", "train.global_batch=2048"
    base = search_of(*inputs("deep-7b", 8, *small)).base

    def zero_ranks(network):
        gpu = base.gpu._replace(realistic=base.gpu.realistic._replace(network_ring=network))
        found = Search(replace(base, gpu=gpu), Cluster(8, 12 * 10**9, 4, host_memory=0)).fastest(8)
        return [each.setting.parallel.zero_ranks for each in found if each.setting.layout.data == 8]

    assert (zero_ranks(1e9), zero_ranks(80e9)) == ([4], [None])


def test_the_7b_fits_one_rtx_4090(capsys):
    found = plan(capsys, "deep-7b-muon", "--devices=1", "--gpu=RTX 4090")
    assert found["layout"]["offload"] and found["estimated_peak_memory"] < 0.9 * 24e9


def test_graphs_help_only_where_the_host_sets_the_pace():
    def gain(name):
        search = search_of(*inputs(name, 64))
        eager, replayed = (search.judge(replace(search.base, cuda_graphs=on)) for on in (False, True))
        return eager.speed.seconds / replayed.speed.seconds

    assert gain("deepnet-1000") > 1.2 and gain("deep-1b") == pytest.approx(1, abs=0.01)


def test_advice_names_a_layout_that_needs_none():
    slow = inputs("deep-1b", 8, "parallel.tensor=4", "train.micro_batch=1")
    advice = advise(*slow, steps=40_000)
    overrides = advice.partition("H100s: ")[2].partition(". ")[0].split()
    assert "parallel.tensor=1" in overrides
    assert advise(*inputs("deep-1b", 8, *overrides), steps=40_000) is None
    assert advise(*slow, steps=100) is None


def warnings_at_the_start(world, config):

    console, said = Console(True), []
    console.warn = said.append
    give_advice(build_phase(world, config, console), joined(world, config, console))
    return said


@standin_only
@pytest.mark.slow
@pytest.mark.parametrize(("device", "own", "warnings"), [("cuda", {}, 1), ("cuda", OWN, 1), ("cpu", {}, 0)])
def test_train_gives_the_advice_once_and_only_on_gpus(tmp_path, device, own, warnings):
    long = {"run.device": device, "train.steps": 10**7, "train.micro_batch": 1, "parallel.tensor": 2}
    said = on_ranks(2, warnings_at_the_start, small_config(tmp_path, long, own), device=device)
    assert [sum("another layout" in line for line in lines) for lines in said] == [warnings, 0]
