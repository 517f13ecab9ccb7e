import json
import random
import subprocess
import sys

import pytest

from benchmarks.runs import PUBLISHED
from megadeep import load_config
from megadeep.config.model import ModelConfig
from megadeep.config.parallel import ParallelConfig
from megadeep.model.cuts import plan_ranks
from megadeep.model.runtime import Runtime
from megadeep.model.spec import ModelSpec, VocabularySpec
from megadeep.model.stage import Stage
from megadeep.parallel.collectives import TensorGroup
from megadeep.parallel.shard import slots_of
from megadeep.plan.parameters import held_parameters
from megadeep.rules import RULES
from megadeep.train import memory_check
from tests.commands import call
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
        ffn_hidden=pick([None, 37]),
        activation=pick(["gelu", "swiglu"]),
        positions=pick(["learned", "rope"]),
        norm=pick(["layernorm", "rmsnorm"]),
        residual=pick(list(RULES)),
        tie_embeddings=pick([True, False]),
        bias=pick([True, False]),
        qk_norm=pick([True, False]),
        embed_norm=pick([None, True, False]),
    )
    spec, tensor = ModelSpec(config, VocabularySpec(101), 9), pick([1, 2])
    parallel = ParallelConfig(**pick([{}, {"pipeline": 3}, {"pipeline": 2, "schedule": "dualpipev"}]))
    for plans in plan_ranks(spec, parallel):
        stage = Stage(spec, plans, Runtime(TensorGroup(tensor - 1, tensor)))
        built = sum(len(shard.span) for slot in slots_of(stage) for shard in slot.shards)
        assert held_parameters(spec, plans, tensor).total == built


def test_the_plan_of_the_quickstart(capsys):
    found = plan(capsys, PUBLISHED, "parallel.pipeline=2", "run.device=cpu")
    assert (found["parameters"], found["checkpoint_bytes"]) == (1_220_288, 12 * 1_220_288)
    assert found["constants"]["decoder"] == pytest.approx({"alpha": 48**0.25, "beta": 192**-0.25})
    assert found["estimated_bubble"] == pytest.approx(1 / 5) and "estimated_mfu" not in found
    assert [stage["layers"][0]["last"] for stage in found["stages"]] == [11, 23]
    assert found["stages"][0]["estimated_traffic"] == {"tensor": 0, "pipeline": 16 * 64 * 64 * 4, "data": 0}
    assert found["hf_export"] == {"class": "OPTForCausalLM", "obstacles": []}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "count"), [("deep-7b-muon", 8), ("deep-1b", 512), ("deepnet-1000", 8)])
def test_ranked_layouts_fit_and_train_accepts_their_overrides(capsys, name, count):
    layouts = plan(capsys, name, "--devices", count, "--device-memory", "80GB")["layouts"]
    times = [layout["estimated_relative_time"] for layout in layouts]
    assert (times[0], times) == (1, sorted(times))
    for layout in layouts:
        config = load_config(name, layout["overrides"])
        assert config.data_degree(count) * config.parallel.tensor * config.parallel.pipeline == count
        assert config.parallel.tensor <= 8 and layout["estimated_peak_memory"] <= 72e9
    stages = plan(capsys, name, "run.device=cuda", *layouts[0]["overrides"])["stages"]
    assert max(stage["estimated_memory"]["peak"] for stage in stages) == layouts[0]["estimated_peak_memory"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (
            ["deep-7b", "--devices", 1, "--device-memory", "24GiB"],
            "No layout fits 1 × 25.8 GB",
        ),
        (["deep-7b", "--devices", 8, "model.layers=20"], "Overrides for the best"),
        (["deep-7b"], "exports with --custom-code, because of model.residual=deepnorm"),
        (["deep-1b"], "an assumption"),
        (["deep-1b", "run.device=cuda"], "from constants that no GPU has measured"),
        (["deepnet-1000", "run.device=cuda", "train.micro_batch=1"], "train.cuda_graphs may help"),
    ],
)
def test_the_text_says_what_matters(capsys, words, said):
    status, out, _ = call(capsys, "plan", *words)
    assert (status, said in out, "Estimated memory" in out) == (0, True, True)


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


def test_train_warns_of_a_run_that_cannot_fit(tmp_path):
    config = small_config(tmp_path, {"train.global_batch": 9000, "train.micro_batch": 9000})
    assert on_ranks(1, warnings_with_little_memory, config, 10**11) == [[]]
    assert "unlikely to fit" in on_ranks(1, warnings_with_little_memory, config, 10**9)[0][0]
