import json
import random
import subprocess
import sys

import pytest

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.config.layout import Layout
from megadeep.config.model import ModelConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Stage
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import slots_of
from megadeep.plan.contents import CutModel
from megadeep.plan.parameters import held_parameters, parameter_count
from megadeep.plan.summary import spec_of
from megadeep.rules import RULES
from megadeep.train import memory_check
from tests.commands import call
from tests.plan.own import BRANCHES, RULE
from tests.ranks import on_ranks
from tests.runs import build_phase, small_config


def plan(capsys, *words):
    status, out, err = call(capsys, "plan", *words, "--json")
    assert (status, err) == (0, "")
    return json.loads(out)


@pytest.mark.parametrize("seed", range(60))
def test_the_count_is_that_of_the_built_stages(seed):
    pick = random.Random(seed).choice
    arch = pick(["decoder", "encoder", "encoder-decoder"])
    config = ModelConfig(
        arch=arch,
        layers=pick([4, 7]),
        encoder_layers=pick([1, 3]) * (arch == "encoder-decoder"),
        hidden=24,
        heads=4,
        kv_heads=pick([None, 2]),
        head_dim=pick([None, 4, 10]),
        ffn_hidden=pick([None, 37]),
        activation=pick(["gelu", "swiglu"]),
        positions=pick(["learned", "rope"]),
        norm=pick(["layernorm", "rmsnorm"]),
        residual=pick(list(RULES)),
        tie_embeddings=pick([True, False]),
        bias=pick([True, False]),
        qk_norm=pick([True, False, "all-heads"]),
        embed_norm=pick([None, True, False]),
    )
    spec, tensor = ModelSpec(config, VocabularySpec(101), 9), pick([1, 2])
    parallel = ParallelConfig(**pick([{}, {"pipeline": 3}, {"pipeline": 2, "schedule": "dualpipev"}]))
    assert_counts_are_those_built(spec, parallel, tensor)


def assert_counts_are_those_built(spec, parallel, tensor):
    for plans, contents in CutModel(spec).shares(parallel):
        stage = Stage(spec, plans, Runtime(TensorGroup(tensor - 1, tensor)))
        shards = [shard for slot in slots_of(stage) for shard in slot.shards]
        held = held_parameters(contents, Layout(tensor))
        assert held.total == sum(len(shard.span) for shard in shards)
        assert held.trained == sum(len(shard.span) for shard in shards if shard.tensor.trains)


def test_the_count_is_that_of_built_stages_with_own_classes_and_frozen_tensors():
    freeze = 'train.freeze=["decoder.layers.[1-2].*", "*.ffn.up.*", "embed.*"]'
    config = load_config(PUBLISHED, [*BRANCHES, RULE, freeze, "model.layers=5", "parallel.pipeline=2"])
    assert_counts_are_those_built(spec_of(config, VocabularySpec(101)), config.parallel, tensor=2)


@pytest.mark.parametrize(
    "globs",
    [
        ["decoder.layers.[0-3].*"],
        ["*.layers.1*", "*7.ffn.*"],
        ["*.layers.?.attn.q.*", "*.layers.[!1]?.*norm*"],
        ["*0*0*", "*.12[]3].*", "*.[.*"],
    ],
)
def test_frozen_runs_are_what_matching_every_name_gives(globs):
    spec = ModelSpec(ModelConfig(layers=230, hidden=8, heads=2), VocabularySpec(9), 4, freeze=tuple(globs))
    (depth,) = spec.config.stacks
    found = [layer.frozen for run, layer in CutModel(spec).layers(depth, range(230)) for _ in run]
    layers = (spec.layer_tensors(depth, number) for number in range(230))
    assert found == [{tensor.local_name for tensor in layer if not tensor.trains} for layer in layers]
    assert len(set(found)) > 1


def test_a_frozen_tensor_costs_only_its_weight(capsys):
    words = "deep-1b", "run.device=cuda", "parallel.data=4", "model.bias=false"
    trains, frozen = (plan(capsys, *words, *more) for more in ([], ['train.freeze=["*.layers.?.ffn.up.*"]']))
    count = 10 * 768 * 3072
    assert frozen["parameters"] == trains["parameters"] == frozen["trained_parameters"] + count
    assert trains["checkpoint_bytes"] - frozen["checkpoint_bytes"] == 8 * count
    assert frozen["estimated_step_seconds"] < trains["estimated_step_seconds"]

    def spared(kind, key):
        return trains["stages"][0][f"estimated_{kind}"][key] - frozen["stages"][0][f"estimated_{kind}"][key]

    assert [spared("memory", key) / count for key in ("weights", "gradients", "optimizer")] == [0, 4, 12 / 4]
    assert spared("traffic", "data") == (4 + 2) * count * 3 // 4


@pytest.mark.parametrize("freeze", ["[]", '["decoder.layers.1??.*"]'])
def test_a_million_layers_come_to_a_few_runs(freeze):
    config = load_config(PUBLISHED, ["model.layers=1000000", "model.residual=keel", f"train.freeze={freeze}"])
    model, (depth,) = CutModel(spec_of(config, VocabularySpec(101))), config.model.stacks
    bounds = [run.stop for run, _ in model.layers(depth, range(10**6))]
    assert bounds == ([1, 10**6] if freeze == "[]" else [1, 100, 200, 10**6])


def test_own_classes_are_planned_in_a_search_and_in_phases(capsys):
    phases = "phases=[{after_step: 9, set: {train.micro_batch: 1, train.freeze: ['*.attn.*']}}]"
    words = PUBLISHED, *BRANCHES, RULE, phases, "model.layers=4", "--devices=2"
    found = plan(capsys, *words)
    assert all(map(is_timed, [found, *found["layouts"], *found["phases"]]))
    assert found["hf_export"]["obstacles"].count(RULE) == 1
    assert (
        f"cannot be exported, because of {' and '.join([*BRANCHES, RULE])}" in call(capsys, "plan", *words)[1]
    )


def test_a_wider_stream_sends_more_between_stages(capsys):
    usual, wide = (plan(capsys, PUBLISHED, "parallel.pipeline=2", *more) for more in ([], [RULE]))
    sent = [found["stages"][0]["estimated_traffic"]["pipeline"] for found in (usual, wide)]
    assert sent[1] - sent[0] == 4 * 64 * 16 * 64


def test_the_count_is_the_published_one_of_qwen3():
    sizes = {"layers": 28, "hidden": 1024, "heads": 16, "kv_heads": 8, "head_dim": 128, "ffn_hidden": 3072}
    block = {"residual": "pre-ln", "norm": "rmsnorm", "positions": "rope", "activation": "swiglu"}
    config = ModelConfig(**sizes, **block, bias=False, qk_norm=True)
    assert parameter_count(ModelSpec(config, VocabularySpec(151_936), 4096)) == 596_049_920


def test_the_plan_of_the_quickstart(capsys):
    found = plan(capsys, PUBLISHED, "parallel.pipeline=2", "run.device=cpu")
    assert (found["parameters"], found["checkpoint_bytes"]) == (1_220_288, 12 * 1_220_288)
    assert found["constants"]["decoder"] == pytest.approx({"alpha": 48**0.25, "beta": 192**-0.25})
    assert found["estimated_bubble"] == pytest.approx(1 / 5) and "estimated_mfu" not in found
    assert [stage["layers"][0]["last"] for stage in found["stages"]] == [11, 23]
    between_stages = 4 * 64 * (16 * 64 + found["vocab_size"])  # the stream, and the tied table's gradient
    between_stages += 8 * 16 * 64  # the ids
    assert found["stages"][0]["estimated_traffic"] == {"tensor": 0, "pipeline": between_stages, "data": 0}
    assert found["hf_export"] == {"class": "OPTForCausalLM", "obstacles": []}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("deep-7b-muon", 8), ("deep-1b", 512), ("deepnet-1000", 8)])
def test_ranked_layouts_fit_and_train_accepts_their_overrides(capsys, name, count):
    layouts = plan(capsys, name, "--devices", count, "--device-memory", "80GB")["layouts"]
    times = [layout["estimated_relative_time"] for layout in layouts]
    assert (times[0], times) == (1, sorted(times))
    for layout in layouts:
        config = load_config(name, layout["overrides"])
        assert config.layout(count).ranks == config.parallel.layout(config.parallel.data).ranks == count
        assert config.parallel.tensor <= 8 and layout["estimated_peak_memory"] <= 72e9
    stages = plan(capsys, name, "run.device=cuda", *layouts[0]["overrides"])["stages"]
    assert max(stage["estimated_memory"]["peak"] for stage in stages) == layouts[0]["estimated_peak_memory"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["deep-7b", "--devices", 8, "model.layers=20"], "Overrides for the best"),
        (["deep-7b"], "exports with --custom-code, because of model.residual=deepnorm"),
        (["deep-1b"], "an assumption"),
        (["deep-1b", "run.device=cuda"], "from constants that no GPU has measured"),
        (
            ["deepnet-1000", "run.device=cuda", "train.micro_batch=1", "parallel.data=8"],
            "train.cuda_graphs may help",
        ),
    ],
)
def test_the_text_says_what_matters(capsys, words, said):
    status, out, _ = call(capsys, "plan", *words)
    assert (status, said in out, "Estimated memory" in out) == (0, True, True)


TIMES = ("step_seconds", "tokens_per_second", "mfu", "days", "gpu_hours", "relative_time")


def is_timed(layout):
    return any(layout.get(f"estimated_{key}") is not None for key in TIMES)


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            ["--devices=1", "--device-memory=24GiB", "--host-memory=64GB"],
            "no layout fits 1 × 25.8 GB with a tenth to spare, and --host-memory=64GB; offload would fit",
        ),
        (["--devices=1", "--device-memory=4GB"], "; the leanest needs an estimated"),
        (["--device-memory=24GiB"], "the config's layout needs an estimated"),
        (["run.device=cuda", "train.micro_batch=8"], "does not fit 80 GB"),
    ],
)
def test_what_does_not_fit_has_no_time_and_fails(capsys, words, said):
    status, out, err = call(capsys, "plan", "deep-7b", *words)
    assert (status, said in err, err.count("\n"), "Estimated memory" in out) == (1, True, 1, True), err
    assert not [word for word in ("tokens/s", "MFU", "days") if word in out]
    status, out, _ = call(capsys, "plan", "deep-7b", *words, "--json")
    layouts = [found := json.loads(out), *filter(None, map(found.get, ("leanest", "own_layout")))]
    assert status == 1 and not any(each["fits"] or is_timed(each) for each in layouts)


def test_the_configs_own_layout_is_not_timed_beside_those_that_fit(capsys):
    words = "deep-1b", "--devices=2", "--device-memory=16GB", "train.global_batch=8"
    found = plan(capsys, *words)
    assert all(map(is_timed, [found, *found["layouts"]])) and not is_timed(found["own_layout"])
    (own,) = [line for line in call(capsys, "plan", *words)[1].splitlines() if "(the config's own)" in line]
    assert "does not fit" in own and own.count("%") == 1  # the bubble


def test_a_later_phase_that_does_not_fit_has_no_time_and_fails(capsys):
    words = "plan", "deep-1b", "run.device=cuda", "phases=[{after_step: 9, set: {train.micro_batch: 64}}]"
    status, out, err = call(capsys, *words, "--json")
    assert (status, "phase 2 needs an estimated" in err) == (1, True), err
    assert list(map(is_timed, json.loads(out)["phases"])) == [True, False]
    assert "does not fit" in call(capsys, *words)[1]


@pytest.mark.parametrize(
    "words", [["--devices", "0"], ["--devices", "8", "--device-memory", "80"], ["x.y=1"]]
)
def test_bad_input_is_refused(capsys, words):
    assert call(capsys, "plan", PUBLISHED, *words)[:2] == (2, "")


@pytest.mark.slow
def test_planning_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from megadeep.cli.main import main; main()"
    subprocess.run([sys.executable, "-c", code, "plan", "deepnet-200", "--devices=8"], check=True)


def warnings_with_little_memory(world, config, free):
    from megadeep.runtime.console import Console

    memory_check.free_memory, console, said = lambda device: free, Console(True), []
    console.warn = said.append
    build_phase(world, config, console)
    return said


@pytest.mark.parametrize("own", [[], [BRANCHES[1], RULE]])
def test_train_warns_of_a_run_that_cannot_fit(tmp_path, own):
    classes = dict(word.split("=") for word in own)
    config = small_config(tmp_path, {"train.global_batch": 9000, "train.micro_batch": 9000}, classes)
    assert on_ranks(1, warnings_with_little_memory, config, 10**11) == [[]]
    assert "unlikely to fit" in on_ranks(1, warnings_with_little_memory, config, 10**9)[0][0]
