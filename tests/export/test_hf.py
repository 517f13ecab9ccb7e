"""Exports, loaded by stock `transformers` in a fresh process."""

import json

import pytest
import torch
from safetensors.torch import load_file

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from megadeep.checkpoint.store import candidates
from megadeep.errors import RunError
from megadeep.export.hf import folding, writing
from tests.commands import call
from tests.export.support import ask_transformers
from tests.trained import FAMILIES, trained

pytestmark = pytest.mark.slow

TEXTS = ["naïve 你好 🙂\n\tx = <0x41> ."]
PROMPT, NEW_TOKENS = "Th clss", 12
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


def inputs_for(arch):
    tokens = torch.randint(256, (2, 2, 11), generator=torch.Generator().manual_seed(1))
    if arch != "decoder":
        tokens[0, 1, 7:] = 257
    inputs = {"input_ids": tokens[0], "attention_mask": (tokens[0] != 257).long()}
    return inputs | ({"decoder_input_ids": tokens[1]} if arch == "encoder-decoder" else {})


def export(run, out, dtype=torch.float32):
    return writing.export_hf(Checkpoint(candidates(run)[0]), out, dtype, True, pytest.fail)


@pytest.fixture(scope="module")
def answers(tmp_path_factory):
    folder, questions = tmp_path_factory.mktemp("exports"), {}
    for name, (arch, settings) in CASES.items():
        assert "logits match" in export(trained(tmp_path_factory, arch, settings), folder / name)
        inputs = {key: value.tolist() for key, value in inputs_for(arch).items()}
        questions[name] = {"folder": folder / name, "texts": TEXTS, "arch": arch, "inputs": inputs}
        questions[name] |= {"prompt": PROMPT, "new_tokens": NEW_TOKENS}
    return ask_transformers(questions)


@pytest.mark.parametrize("name", CASES)
def test_transformers_gives_our_logits_and_our_greedy_text(capsys, tmp_path_factory, answers, name):
    (arch, settings), answer = CASES[name], answers[name]
    run, inputs = trained(tmp_path_factory, arch, settings), inputs_for(arch)
    ours = megadeep.load(run)(inputs["input_ids"], inputs.get("decoder_input_ids")).detach()
    real = inputs["attention_mask"].bool() | (arch != "encoder")
    assert answer["complaints"] == []
    torch.testing.assert_close(torch.tensor(answer["logits"])[real], ours[real], atol=1e-4, rtol=0)

    ended = arch == "encoder-decoder"
    assert answer["ids"] == [[*TEXTS[0].encode(), *[256] * ended]]
    assert answer["texts"] == [TEXTS[0] + "<|end|>" * ended]
    assert answer["cut"] == "na\ufffd"
    if arch != "encoder":
        words = ["--prompt", PROMPT, "--temperature=0", f"--max-new-tokens={NEW_TOKENS}", "--json"]
        assert answer["greedy"] == [json.loads(call(capsys, "generate", run, *words)[1])["ids"]] * 2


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
    odd = {"model.positions": "rope", "model.activation": "swiglu", "model.residual": "deepnorm-skip"}
    odd |= {"model.qk_norm": "true", "model.embed_norm": "true"}
    run = trained(tmp_path_factory, "decoder", USUAL | odd)
    status, _, err = call(capsys, "export", run, tmp_path / "out", "--format=hf")
    named = [f"{key}={value}" for key, value in odd.items()] + ["--format safetensors", "megadeep.load"]
    assert (status, [part for part in named if part not in err], list(tmp_path.iterdir())) == (2, [], [])
