"""Exports, loaded by stock `transformers` in a fresh process."""

import json
import shutil

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import megadeep
from megadeep import load_config
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.config.files import shipped_configs
from megadeep.errors import RunError
from megadeep.export.hf import folding, writing
from megadeep.export.hf.check import logit_error
from tests.commands import call
from tests.export.support import ask_transformers
from tests.trained import FAMILIES, trained

pytestmark = pytest.mark.slow

TEXTS = ["naïve 你好 🙂\n\tx = <0x41> ."]
PROMPTS, NEW_TOKENS = ["Th clss", "f"], 12
USUAL = {"model.norm_eps": None, "model.alpha": None, "parallel.tensor": 1, "parallel.pipeline": 1}
CASES = {
    **{
        f"{arch}, tied={tied}": (arch, {"model.tie_embeddings": tied})
        for arch in FAMILIES
        for tied in (True, False)
    },
    "encoder, usual eps": ("encoder", USUAL | {"model.activation": "gelu"}),
    "encoder, post-ln": ("encoder", USUAL | {"model.residual": "post-ln"}),
    "decoder, no biases": ("decoder", USUAL | {"model.bias": False, "model.beta_placement": "output"}),
    "encoder, no biases": ("encoder", USUAL | {"model.bias": False}),
    "decoder, pre-ln": ("decoder", USUAL | {"model.residual": "pre-ln", "model.norm_eps": 1e-3}),
    "encoder-decoder, pre-ln": (
        "encoder-decoder",
        USUAL | {"model.residual": "pre-ln", "model.norm_eps": 1e-3, "model.bias": False},
    ),
}
MODERN = USUAL | {"model.positions": "rope", "model.activation": "swiglu", "model.norm": "rmsnorm"}
PRE_LN, NO_BIAS = {"model.residual": "pre-ln"}, {"model.bias": False}
MIXTURE = {"count": 4, "active": 2}


def stretched(kind):
    return {"model.rope_scaling": {"type": kind, "factor": 2, "original_length": 12}, "model.rope_base": 100}


CASES |= {
    "OPT, gelu-tanh": ("decoder", USUAL | PRE_LN | {"model.activation": "gelu-tanh"}),
    "Llama": ("decoder", MODERN | PRE_LN | stretched("llama3") | {"model.tie_embeddings": False}),
    "Qwen3": (
        "decoder",
        MODERN | PRE_LN | NO_BIAS | stretched("yarn") | {"model.qk_norm": True, "model.head_dim": 16},
    ),
    "Llama, embed_norm": ("decoder", MODERN | PRE_LN | {"model.embed_norm": True}),
    "MiniMax": ("decoder", MODERN | NO_BIAS | stretched("linear") | {"model.embed_norm": True}),
    "Megadeep, keel": (
        "decoder",
        USUAL | {"model.residual": "keel", "model.qk_norm": True, "model.head_dim": 10},
    ),
    "Megadeep, embed_norm": ("decoder", MODERN | PRE_LN | {"model.embed_norm": True}),
    "Megadeep, post-ln": ("decoder", MODERN | stretched("yarn") | {"model.residual": "post-ln"}),
    "Megadeep, encoder": ("encoder", USUAL | PRE_LN | NO_BIAS | {"model.embed_norm": False}),
    "Megadeep, streams": ("decoder", MODERN | {"model.streams": 3, "model.tie_embeddings": False}),
    "Megadeep, encoder with streams": ("encoder", USUAL | PRE_LN | {"model.streams": 2}),
    "Megadeep, pairs with streams": ("encoder-decoder", USUAL | {"model.streams": 2}),
    "Megadeep, pairs with streams, pre-ln": ("encoder-decoder", USUAL | PRE_LN | {"model.streams": 4}),
    "Megadeep, experts": (
        "decoder",
        USUAL | {"model.experts": MIXTURE | {"shared": 1, "every": 2}, "model.qk_norm": "all-heads"},
    ),
    "Megadeep, pairs with experts": (
        "encoder-decoder",
        USUAL
        | {
            "model.experts": MIXTURE | {"scores": "sigmoid", "normalise": False, "dense_layers": 1},
            "model.qk_norm": "all-heads",
        },
    ),
    "Megadeep, pairs": (
        "encoder-decoder",
        USUAL | {"model.residual": "deepnorm-skip", "model.qk_norm": True},
    ),
}


def shrunk(name):
    """A shipped config's family and block, at the size of the other cases."""
    model = load_config(name).model.model_dump(
        exclude={"layers", "encoder_layers", "hidden", "heads", "ffn_hidden", "ffn_ratio"}
    )
    model["kv_heads"] = model["kv_heads"] and 2
    if model["experts"]:
        model["experts"] |= {"count": 8, "ffn_hidden": None}
    return model["arch"], USUAL | {f"model.{key}": value for key, value in model.items()}


SHIPPED = {"tiny-skip": "Megadeep", "tiny-encoder": "Megadeep", "tiny-encoder-decoder": "Megadeep"}
SHIPPED |= dict.fromkeys(("deep-7b", "deep-7b-128k", "tiny-moe", "deep-30b-a3b"), "Megadeep")
SHIPPED |= dict.fromkeys(("tiny", "tiny-hops", "deep-1b-muon", "deep-7b-muon"), "MiniMax")
CASES |= {
    f"{SHIPPED.get(name, 'stock')}, {name}": shrunk(name)
    for name in shipped_configs()
    if name != "recommended"
}


def inputs_for(arch):
    tokens = torch.randint(256, (2, 2, 11), generator=torch.Generator().manual_seed(1))
    if arch != "decoder":
        tokens[0, 1, 7:] = 257
    inputs = {"input_ids": tokens[0], "attention_mask": (tokens[0] != 257).long()}
    return inputs | ({"decoder_input_ids": tokens[1]} if arch == "encoder-decoder" else {})


def export(run, out, dtype=torch.float32, custom=False):
    return writing.export_hf(Checkpoint(candidates(run)[0]), out, dtype, True, pytest.fail, custom)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    for name, (arch, settings) in CASES.items():
        said = export(
            trained(tmp_path_factory, arch, settings), folder / name, custom=name.startswith("Megadeep")
        )
        assert "logits match" in said or said.startswith(name.partition(",")[0])
    return folder


@pytest.fixture(scope="module")
def answers(exports):
    questions = {}
    for name, (arch, _) in CASES.items():
        inputs = {key: value.tolist() for key, value in inputs_for(arch).items()}
        questions[name] = {"folder": exports / name, "texts": TEXTS, "arch": arch, "inputs": inputs}
        questions[name] |= {
            "prompts": PROMPTS,
            "new_tokens": NEW_TOKENS,
            "custom": name.startswith("Megadeep"),
        }
    return ask_transformers(questions)


@pytest.mark.parametrize("name", CASES)
def test_transformers_gives_our_logits_and_our_greedy_text(capsys, tmp_path_factory, answers, name):
    (arch, settings), answer = CASES[name], answers[name]
    run, inputs = trained(tmp_path_factory, arch, settings), inputs_for(arch)
    ours = megadeep.load(run)(inputs["input_ids"], inputs.get("decoder_input_ids")).detach()
    real = inputs["attention_mask"].bool() | (arch != "encoder")
    assert answer["complaints"] == []
    torch.testing.assert_close(torch.tensor(answer["logits"])[real], ours[real], atol=1e-4, rtol=0)
    if name.startswith("Megadeep"):
        torch.testing.assert_close(torch.tensor(answer["eager"])[real], ours[real], atol=1e-4, rtol=0)
        assert (torch.tensor(answer["bf16"]) - ours)[real].norm() < 0.03 * ours[real].norm()
        assert answer["untrained"] == []
        if arch == "decoder":
            loss = F.cross_entropy(ours[:, :-1].flatten(0, 1), inputs["input_ids"][:, 1:].flatten())
            assert answer["loss"] == pytest.approx(loss.item(), rel=1e-5)
            assert max(answer["differences"]) < 1e-4

    ended = arch == "encoder-decoder"
    assert answer["ids"] == [[*TEXTS[0].encode(), *[256] * ended]]
    assert answer["texts"] == [TEXTS[0] + "<|end|>" * ended]
    assert answer["cut"] == "na\ufffd"
    if arch != "encoder":
        words = [
            *(f"--prompt={each}" for each in PROMPTS),
            "--temperature=0",
            f"--max-new-tokens={NEW_TOKENS}",
        ]
        results = json.loads(call(capsys, "generate", run, *words, "--json")[1])
        assert answer["greedy"] == [[each["ids"] for each in results]] * 2


@pytest.mark.parametrize("name", CASES)
def test_import_gives_the_model_back(capsys, tmp_path, tmp_path_factory, exports, name):
    run, inputs = trained(tmp_path_factory, *CASES[name]), inputs_for(CASES[name][0])
    original, tokens = megadeep.load(run), (inputs["input_ids"], inputs.get("decoder_input_ids"))
    call(capsys, "export", run, tmp_path / "tensors")
    for number, source in enumerate([exports / name, tmp_path / "tensors"]):
        assert call(capsys, "import", source, tmp_path / str(number))[::2] == (0, "")
        back = megadeep.load(tmp_path / str(number))
        if (name, number) != ("Llama, embed_norm", 0):  # That norm has gone into the table.
            torch.testing.assert_close(back.named_weights(), original.named_weights(), rtol=1e-6, atol=0)
        assert (back.spec.config.residual, back.spec.vocabulary) == (
            original.spec.config.residual,
            original.spec.vocabulary,
        )
        torch.testing.assert_close(back(*tokens), original(*tokens), atol=1e-5, rtol=0)
    if not name.startswith("Megadeep"):  # as the first release exported it
        config = shutil.copytree(exports / name, tmp_path / "bare") / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"megadeep": None}))
        assert call(capsys, "import", tmp_path / "bare", tmp_path / "plain")[0] == 0
        torch.testing.assert_close(
            megadeep.load(tmp_path / "plain")(*tokens), original(*tokens), atol=1e-4, rtol=0
        )


def test_changes_to_an_exports_folder_are_taken_or_refused(capsys, tmp_path, exports):
    for name, change in (("MiniMax", {"rms_norm_eps": 0.5}), ("Megadeep, keel", {"alpha": {"decoder": 9}})):
        config = shutil.copytree(exports / name, tmp_path / name) / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | change))
    (tmp_path / "MiniMax/chat_template.jinja").write_text("{{ messages }}")
    assert call(capsys, "import", tmp_path / "MiniMax", tmp_path / "run")[0] == 0
    saved = Checkpoint(candidates(tmp_path / "run")[0]).manifest
    assert (saved.spec.config.eps, saved.tokenizer["name"], saved.tokenizer["chat_template"]) == (
        0.5,
        "bytes",
        "{{ messages }}",
    )
    assert (
        "alpha in config.json has been changed"
        in call(capsys, "import", config.parent, tmp_path / "other")[2]
    )


def test_an_export_that_was_trained_elsewhere_keeps_what_it_learned(capsys, tmp_path, exports):
    folder = shutil.copytree(exports / "decoder, no biases", tmp_path / "changed")
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {name: each + 0.01 * torch.randn_like(each) for name, each in tensors.items()},
        folder / "model.safetensors",
    )
    assert call(capsys, "import", folder, tmp_path / "run")[0] == 0
    model = megadeep.load(tmp_path / "run").spec.config
    assert (model.residual, model.bias, model.key_heads) == ("deepnorm", True, model.heads)
    assert logit_error(Checkpoint(candidates(tmp_path / "run")[0]), folder) < 1e-5


@pytest.mark.parametrize("arch", FAMILIES)
def test_bf16_halves_the_file_and_passes_its_check(capsys, tmp_path, tmp_path_factory, arch):
    words = [trained(tmp_path_factory, arch), tmp_path / "out", "--format=hf", "--dtype=bf16"]
    status, out, err = call(capsys, "export", *words)
    assert (status, err, "logits match" in out) == (0, "", True)
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {
        torch.bfloat16
    }
    assert call(capsys, "export", *words)[0] == 2


def test_a_wrong_fold_fails_the_check_and_leaves_nothing(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setattr(folding.Scales, "_stream", lambda *args: 1.0)
    with pytest.raises(RunError, match="logits are off"):
        export(trained(tmp_path_factory, "decoder"), tmp_path / "out")
    assert list(tmp_path.iterdir()) == []


def test_a_model_that_does_not_fit_is_exported_unchecked_and_says_so(monkeypatch, tmp_path, tmp_path_factory):
    monkeypatch.setattr(writing, "available_bytes", lambda: 1000)
    assert "not checked, as that needs" in export(trained(tmp_path_factory, "decoder"), tmp_path / "out")


def test_what_no_stock_class_has_is_refused_by_name(capsys, tmp_path, tmp_path_factory):
    run = trained(tmp_path_factory, *shrunk("deep-7b"))
    status, _, err = call(capsys, "export", run, tmp_path / "out", "--format=hf")
    named = ["LlamaForCausalLM", "model.residual=deepnorm", "--custom-code"]
    assert (status, [part for part in named if part not in err], list(tmp_path.iterdir())) == (2, [], [])
