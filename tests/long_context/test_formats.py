"""Sliding windows through `import`, `export`, `grow` and `average`, with `transformers` as the reference."""

import itertools
import json
import shutil

import pytest
import torch

import megadeep
from megadeep.checkpoint.manifest import Imported
from megadeep.config.model import ModelConfig
from megadeep.convert.importing.settings import described
from megadeep.convert.origins import Origins
from megadeep.errors import UserError
from megadeep.export.hf.carrying import carried_config
from megadeep.export.hf.settings import model_settings
from megadeep.plan.exporting import hf_obstacles, stock_class
from tests.commands import call
from tests.convert.test_grow import assert_insertion_keeps_the_logits
from tests.convert.test_import import MODERN as SIZES
from tests.convert.test_import import fit
from tests.convert.test_round_trip import edit
from tests.data.support import bpe_files
from tests.export.support import ask_transformers
from tests.export.test_hf import MODERN, NO_BIAS, PRE_LN, USUAL, export
from tests.gpu.support import as_launched
from tests.model.models import spec_of
from tests.runs import train
from tests.trained import ODD, trained

slow = pytest.mark.slow

WINDOW = 5
TOKENS = torch.randint(256, (2, 48), generator=torch.Generator().manual_seed(0))
FULL, SLIDING = "full_attention", "sliding_attention"
SOURCE = SIZES | {"num_hidden_layers": 4, "max_position_embeddings": 64, "sliding_window": WINDOW}
ON, ROUTED = {"use_sliding_window": True}, {"num_experts": 4, "num_experts_per_tok": 2}
# Each has its type, its settings, and the layers to which `transformers` gives a window.
SOURCES = {
    "Mistral": ("mistral", {}, [0, 1, 2, 3]),
    "Mistral, without one": ("mistral", {"sliding_window": None}, []),
    "Ministral": ("ministral", {"layer_types": [SLIDING, FULL] * 2, "head_dim": 8}, [0, 2]),
    "Qwen2": ("qwen2", ON | {"max_window_layers": 1}, [1, 2, 3]),
    "Qwen3": ("qwen3", ON | {"layer_types": [FULL, SLIDING, FULL, SLIDING], "head_dim": 8}, [1, 3]),
    "Mixtral": ("mixtral", {"num_local_experts": 4}, [0, 1, 2, 3]),
    "Qwen3Moe": (
        "qwen3_moe",
        ON | ROUTED | {"max_window_layers": 2, "moe_intermediate_size": 8},
        [0, 1, 2, 3],
    ),
}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def logits_of(run):
    return megadeep.load(run)(TOKENS).detach()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Their folder, and their logits."""
    root, made = tmp_path_factory.mktemp("sources"), {"ask": "make", "tokens": TOKENS.tolist()}
    logits = ask_transformers(
        {
            name: made | {"folder": root / name, "kind": kind, "settings": SOURCE | own}
            for name, (kind, own, _) in SOURCES.items()
        }
    )
    for name in SOURCES:
        bpe_files(root / name)
        (root / name / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|endoftext|>"}))
    return root, {name: torch.tensor(each) for name, each in logits.items()}


@slow
@pytest.mark.parametrize("name", SOURCES)
def test_an_import_gives_the_sources_logits_far_beyond_the_window(capsys, tmp_path, sources, name):
    status, out, err = call(capsys, "import", sources[0] / name, tmp_path / "run")
    assert status == 0, err
    model, windowed = megadeep.load(tmp_path / "run"), SOURCES[name][2]
    assert (model.spec.config.windowed_layers, model.spec.seq_len) == (windowed, 64)
    assert ("a window of 5" in out) == bool(windowed)
    torch.testing.assert_close(model(TOKENS), sources[1][name], atol=1e-5, rtol=0)
    for other in ("null", WINDOW + 1) if windowed else ():
        call(capsys, "import", sources[0] / name, tmp_path / str(other), f"model.window={other}")
        error = (logits_of(tmp_path / str(other)) - sources[1][name]).abs()
        assert error[:, :WINDOW].max() < 1e-5 and error[:, WINDOW].max() > 1e-3


@slow
def test_a_round_trip_gives_the_same_class_with_the_same_windows(capsys, tmp_path, sources):
    for name in SOURCES:
        steps = [
            ("import", sources[0] / name, tmp_path / name / "run", "data.seq_len=4"),
            ("export", tmp_path / name / "run", tmp_path / name / "first", "--format=hf"),
            ("import", tmp_path / name / "first", tmp_path / name / "again"),
            ("export", tmp_path / name / "again", tmp_path / name / "hf", "--format=hf"),
        ]
        assert [call(capsys, *words)[0] for words in steps] == [0] * 4, name
        was, now = config_in(sources[0] / name), config_in(tmp_path / name / "hf")
        keys = "architectures", "sliding_window", "layer_types", "max_position_embeddings"
        assert [now.get(key) for key in keys] == [was.get(key) for key in keys]
    asked = {"ask": "logits", "tokens": TOKENS.tolist()}
    answers = ask_transformers({name: asked | {"folder": tmp_path / name / "hf"} for name in SOURCES})
    for name, logits in answers.items():
        torch.testing.assert_close(torch.tensor(logits), sources[1][name], atol=1e-5, rtol=0, msg=name)


@slow
def test_a_qwen2_stays_one_through_training_unless_its_other_biases_thaw(capsys, tmp_path, sources):
    assert "train.freeze" in call(capsys, "import", sources[0] / "Qwen2", tmp_path / "run")[2]
    brief = ["train.steps=2", "train.global_batch=1", "data.valid=0", "run.device=cpu"]
    for name, more in (("kept", []), ("thawed", ["train.freeze=[]"])):
        words = [*brief, *more, f"run.dir={tmp_path / name}"]
        statuses, out, err = as_launched(tmp_path, 1, fit, tmp_path / "run/config.yaml", words, device="cpu")
        assert (statuses, "a window of 5 in 3 of the layers" in out) == ([0], True), err
    assert "Qwen2ForCausalLM" in call(capsys, "export", tmp_path / "kept", tmp_path / "hf", "--format=hf")[1]
    call(capsys, "import", tmp_path / "hf", tmp_path / "back")
    assert torch.equal(logits_of(tmp_path / "back"), logits_of(tmp_path / "kept"))
    status, _, err = call(capsys, "export", tmp_path / "thawed", tmp_path / "other", "--format=hf")
    assert (status, "biases that Qwen2 lacks" in err, "--custom-code" in err) == (2, True, True)


@slow
def test_a_mistral_with_layer_types_is_a_ministral(capsys, tmp_path, sources):
    edit(shutil.copytree(sources[0] / "Ministral", tmp_path / "source") / "config.json", model_type="mistral")
    call(capsys, "import", tmp_path / "source", tmp_path / "run")
    torch.testing.assert_close(logits_of(tmp_path / "run"), sources[1]["Ministral"], atol=1e-5, rtol=0)


def read(kind, **settings):
    theirs = SIZES | {"model_type": kind, "num_hidden_layers": 30} | ROUTED | {"moe_intermediate_size": 8}
    return ModelConfig(**described(theirs | settings).model)


@pytest.mark.parametrize(
    ("kind", "settings", "window", "count"),
    [
        ("mistral", {}, 4096, 30),
        ("mixtral", {}, None, 0),
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0}, None, 0),
        ("qwen2", ON, 4096, 2),
        ("qwen2", ON | {"max_window_layers": 30}, None, 0),
        ("qwen3", ON | {"sliding_window": None}, None, 0),
        ("qwen3", ON | {"layer_types": [FULL] * 30}, None, 0),
        ("qwen3_moe", {"sliding_window": 8}, None, 0),
        ("olmoe", ON | {"sliding_window": 8}, None, 0),
    ],
)
def test_absent_and_idle_keys_mean_what_they_do_in_transformers(kind, settings, window, count):
    model = read(kind, **settings)
    assert (model.window, len(model.windowed_layers)) == (window, count)


def test_a_pattern_is_imported_exactly_if_our_keys_can_say_it():
    layers, taken = 7, set()
    keys = itertools.product([None, *range(2, layers + 1)], range(layers + 1))
    models = (
        read("llama").model_copy(
            update={
                "layers": layers,
                "window": 2,
                "full_attention_every": every,
                "full_attention_first": first,
            }
        )
        for every, first in keys
    )
    sayable = {tuple(model.windowed_layers) for model in models}
    for types in itertools.product([FULL, SLIDING], repeat=layers):
        try:
            found = read("qwen2", **ON, num_hidden_layers=layers, layer_types=list(types)).windowed_layers
        except UserError as error:
            assert "cannot express layer_types=" in str(error)
        else:
            assert found == [number for number, each in enumerate(types) if each == SLIDING]
            taken.add(tuple(found))
    assert taken == sayable


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (ON | {"layer_types": [SLIDING]}, "for each of 30 layers"),
        (ON | {"layer_types": ["chunked_attention"] * 30}, "cannot express layer_types="),
        ({"layer_types": [SLIDING] * 30}, "no sliding_window is in use"),
        (ON | {"sliding_window": 2.5}, "sliding_window=2.5"),
        (ON | {"max_window_layers": "all"}, "max_window_layers in config.json"),
    ],
)
def test_bad_window_keys_are_refused_by_name(settings, message):
    with pytest.raises(UserError, match=message):
        read("qwen2", **settings)


BLOCK = {"positions": "rope", "activation": "swiglu", "norm": "rmsnorm", "bias": False, "residual": "pre-ln"}
MIXTURE = {"experts": {"count": 4, "active": 2, "balance": "none"}}


@pytest.mark.parametrize(
    ("settings", "outcome"),
    [
        ({"full_attention_first": 3}, "llama"),
        ({"full_attention_every": 4}, "mistral"),
        ({"full_attention_every": 3}, "ministral"),
        ({"window": 1}, ["model.window=1"]),
        ({"bias": True}, ["model.window=5"]),
        (MIXTURE | {"full_attention_first": 1}, ["model.full_attention_first=1"]),
        (MIXTURE | {"qk_norm": True, "full_attention_every": 2}, ["model.full_attention_every=2"]),
        (MIXTURE | {"qk_norm": "all-heads"}, ["model.qk_norm=all-heads"]),  # OLMoE has no window.
        ({"positions": "learned", "activation": "relu", "norm": "layernorm"}, ["model.window=5"]),
    ],
)
def test_the_config_predicts_the_class(settings, outcome):
    config = ModelConfig(**{"layers": 3, "hidden": 32, "window": WINDOW} | BLOCK | settings)
    assert (hf_obstacles(config) or stock_class(config).model_type) == outcome


@pytest.mark.parametrize(("length", "kind", "window"), [(8, "mistral", 8), (9, "llama", None)])
def test_a_mistral_that_was_imported_without_its_window_is_one_up_to_that_length(length, kind, window):
    spec, theirs = spec_of(length, **BLOCK), {"model_type": "mistral", "sliding_window": 8}
    ours = model_settings(spec, stock_class(spec.config), torch.float32)
    found = carried_config(ours, Imported(config=theirs, generation_config={}, tokenizer_config={}), spec)
    assert (found["model_type"], found.get("sliding_window")) == (kind, window)


SLIDES, ALTERNATES = {"model.window": WINDOW}, {"model.window": WINDOW, "model.full_attention_every": 2}
LLAMA = MODERN | PRE_LN | NO_BIAS
OURS = {
    "Mistral": ("decoder", LLAMA | SLIDES | {"model.embed_norm": True}),
    "Ministral": ("decoder", LLAMA | ALTERNATES),
    "MiniMax": ("decoder", MODERN | NO_BIAS | SLIDES | {"model.embed_norm": True}),
    "Megadeep, all layers": ("decoder", USUAL | SLIDES),
    "Megadeep, some layers": ("decoder", MODERN | SLIDES | {"model.full_attention_first": 1}),
    "Megadeep, one token": ("decoder", LLAMA | ALTERNATES | {"model.window": 1}),
    "Megadeep, pairs": ("encoder-decoder", USUAL | ALTERNATES),
}
PROMPTS = ["Th clss f", "f"]


def inputs_for(arch):
    pairs = {"decoder_input_ids": TOKENS[:, 24:]} if arch == "encoder-decoder" else {}
    return {"input_ids": TOKENS[:, :24]} | pairs


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """Their folder, and what `transformers` makes of them."""
    folder, questions = tmp_path_factory.mktemp("exports"), {}
    for name, (arch, settings) in OURS.items():
        custom = name.startswith("Megadeep")
        export(trained(tmp_path_factory, arch, settings), folder / name, custom=custom)
        inputs = {key: value.tolist() for key, value in inputs_for(arch).items()}
        questions[name] = {"folder": folder / name, "texts": ["a"], "arch": arch, "inputs": inputs}
        questions[name] |= {"prompts": PROMPTS, "new_tokens": 14, "custom": custom}
        questions[f"{name} steps"] = {"ask": "steps", "folder": folder / name, "arch": arch, "inputs": inputs}
    return folder, ask_transformers(questions)


@slow
@pytest.mark.parametrize("name", OURS)
def test_transformers_gives_our_logits_and_our_text_beyond_the_window(
    capsys, tmp_path, tmp_path_factory, exports, name
):
    (folder, answers), (arch, settings) = exports, OURS[name]
    run, inputs, answer = trained(tmp_path_factory, arch, settings), inputs_for(arch).values(), answers[name]
    model = megadeep.load(run)
    assert (answer["class"].partition("For")[0], answer["complaints"]) == (name.partition(",")[0], [])
    for logits in (answer["logits"], answer.get("eager", answer["logits"])):
        torch.testing.assert_close(torch.tensor(logits), model(*inputs), atol=1e-4, rtol=0)
    assert max(answer.get("differences", [0])) < 1e-4
    assert answers[f"{name} steps"]["error"] < 1e-4
    if name in ("Mistral", "Megadeep, all layers"):
        assert answers[f"{name} steps"]["cached"] == [WINDOW - 1] * 3
    words = [*(f"--prompt={each}" for each in PROMPTS), "--temperature=0", "--max-new-tokens=14", "--json"]
    assert (
        answer["greedy"]
        == [[each["ids"] for each in json.loads(call(capsys, "generate", run, *words)[1])]] * 2
    )

    call(capsys, "export", run, tmp_path / "tensors")
    for number, source in enumerate([folder / name, tmp_path / "tensors"]):
        assert call(capsys, "import", source, tmp_path / str(number))[::2] == (0, "")
        torch.testing.assert_close(
            megadeep.load(tmp_path / str(number))(*inputs), model(*inputs), atol=1e-5, rtol=0
        )
    call(capsys, "import", tmp_path / "tensors", tmp_path / "control", "model.window=null")
    assert (megadeep.load(tmp_path / "control")(*inputs) - model(*inputs)).abs().max() > 1e-2


@slow
@pytest.mark.parametrize("name", ["Megadeep, all layers", "Megadeep, pairs"])
def test_a_class_without_windows_is_refused(capsys, tmp_path, tmp_path_factory, name):
    status, _, err = call(
        capsys, "export", trained(tmp_path_factory, *OURS[name]), tmp_path / "hf", "--format=hf"
    )
    assert (status, "lacks model.window=5. --custom-code" in err, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.parametrize("depth", [6, 8, 13, 20])
@pytest.mark.parametrize(
    "settings",
    [
        {"full_attention_every": 2},
        {"full_attention_first": 2},
        {"full_attention_first": 1, "full_attention_every": 3, "experts": MIXTURE["experts"] | {"every": 2}},
        {"full_attention_every": 3, "arch": "encoder-decoder"},
    ],
)
def test_inserted_layers_leave_each_old_layer_its_window(settings, depth):
    assert_insertion_keeps_the_logits({"layers": depth}, layers=5, window=2, **settings)


@slow
def test_the_check_of_grow_sees_a_window_that_is_longer_than_its_tokens(
    capsys, monkeypatch, tmp_path, tmp_path_factory
):
    run = trained(tmp_path_factory, "decoder", LLAMA | ALTERNATES | {"model.window": 40})
    assert call(capsys, "grow", run, tmp_path / "grown", "--layers=6")[::2] == (0, "")
    torch.testing.assert_close(logits_of(tmp_path / "grown"), logits_of(run), atol=1e-5, rtol=0)
    assert "a window of 40 in 3 of the layers" in call(capsys, "inspect", tmp_path / "grown")[1]
    monkeypatch.setattr(Origins, "_places", lambda *args: [0, 2, 4, 6])
    assert "not compute quite the same" in call(capsys, "grow", run, tmp_path / "wrong", "--layers=6")[2]


@slow
def test_other_windows_are_named_by_init_from_and_refused_by_average(capsys, tmp_path, tmp_path_factory):
    run = trained(tmp_path_factory, *OURS["Ministral"])
    start = {"train.init_from": run, "train.steps": 1}
    same, other = (
        train(tmp_path / str(n), ODD, LLAMA, start, each) for n, each in enumerate([ALTERNATES, {}])
    )
    assert "were trained with" not in same.output
    assert (
        "with model.window=5 model.full_attention_every=2, and this run has model.window=null" in other.output
    )
    status, _, err = call(capsys, "average", run, other.folder, "--out", tmp_path / "mean")
    assert (status, "model.window is None" in err) == (2, True)
    assert call(capsys, "average", run, same.folder, "--out", tmp_path / "mean")[0] == 0
    assert megadeep.load(tmp_path / "mean").spec.config.windowed_layers == [0, 2]
