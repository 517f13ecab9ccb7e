"""`megadeep import`, of models that `transformers` has saved."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import megadeep
from megadeep import load_config
from megadeep.data.tokenizer.loading import load_tokenizer
from tests.commands import MEGADEEP, call, run
from tests.data.support import SHARED, bpe_files, needs_shared
from tests.data.test_examples import TEMPLATE, turns
from tests.export.support import ask_transformers
from tests.gpu.support import as_launched
from tests.runs import column

pytestmark = pytest.mark.slow

TOKENS = torch.randint(264, (2, 24), generator=torch.Generator().manual_seed(0))
SIZES = {"vocab_size": 270, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 32, "bos_token_id": 263, "eos_token_id": 263, "pad_token_id": None}
MODERN = SIZES | {"num_key_value_heads": 2, "intermediate_size": 40}
LLAMA3 = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 16, "rope_theta": 100.0}
MODELS = {
    "gpt2": ("gpt2", SIZES),
    "opt": ("opt", SIZES | {"ffn_dim": 40}),
    "opt, post-ln": ("opt", SIZES | {"ffn_dim": 40, "do_layer_norm_before": False, "enable_bias": False}),
    "llama": ("llama", MODERN | {"tie_word_embeddings": True, "rope_parameters": LLAMA3}),
    "mistral": ("mistral", MODERN | {"head_dim": 6}),
    "qwen2": ("qwen2", MODERN),
    "qwen3": ("qwen3", MODERN | {"head_dim": 16}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Their folder, and their logits."""
    root = tmp_path_factory.mktemp("models")
    questions = {
        name: {
            "ask": "make",
            "folder": root / name,
            "kind": kind,
            "settings": settings,
            "tokens": TOKENS.tolist(),
        }
        for name, (kind, settings) in MODELS.items()
    }
    logits = ask_transformers(questions)
    for name in MODELS:
        bpe_files(root / name)
        roles = {"eos_token": "<|endoftext|>", "unk_token": "<|endoftext|>", "chat_template": TEMPLATE}
        (root / name / "tokenizer_config.json").write_text(json.dumps(roles))
    return root, logits


def fit(config_file, overrides):
    megadeep.Trainer(load_config(config_file, overrides)).fit()


@pytest.mark.parametrize("name", MODELS)
def test_it_gives_the_sources_logits(capsys, tmp_path, saved, name):
    status, _, err = call(capsys, "import", saved[0] / name, tmp_path / "run")
    assert (status, err) == (0, "")
    torch.testing.assert_close(
        megadeep.load(tmp_path / "run")(TOKENS), torch.tensor(saved[1][name]), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_it_trains_on_any_layout_and_can_be_grown(capsys, tmp_path, saved, name):
    call(capsys, "import", saved[0] / name, tmp_path / "one", "data.seq_len=24")
    assert call(capsys, "grow", tmp_path / "one", tmp_path / "grown", "--layers", 4)[0] == 0
    torch.testing.assert_close(
        megadeep.load(tmp_path / "grown")(TOKENS), torch.tensor(saved[1][name]), atol=1e-5, rtol=0
    )
    shutil.copytree(tmp_path / "one", tmp_path / "split")
    brief = [
        "train.steps=4",
        "optimizer.lr=1e-2",
        "optimizer.name=muon",
        "train.precision=fp32",
        "data.valid=0",
    ]
    assert as_launched(
        tmp_path, 1, fit, tmp_path / "one/config.yaml", [*brief, "run.device=cpu"], device="cpu"
    )[0] == [0]
    split = [*brief, "parallel.tensor=2", "parallel.pipeline=2"]
    statuses, _, err = as_launched(tmp_path, 4, fit, tmp_path / "split/config.yaml", split)
    assert statuses == [0] * 4, err
    for key in ("loss", "grad_norm"):
        assert column(tmp_path / "split", key) == pytest.approx(column(tmp_path / "one", key), rel=1e-4)


def test_the_tokenizer_goes_in_and_out_whole(capsys, tmp_path, saved):
    call(capsys, "import", saved[0] / "qwen3", tmp_path / "run")
    assert "Qwen3ForCausalLM" in call(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format=hf")[1]
    question = {"folder": tmp_path / "hf", "texts": ["a"], "chat": turns("in", "the")}
    found = ask_transformers({"": question})[""]
    assert found["chat"] == [
        27,
        84,
        82,
        68,
        81,
        29,
        261,
        263,
        27,
        64,
        82,
        82,
        72,
        82,
        83,
        64,
        77,
        83,
        29,
        83,
        257,
        263,
    ]
    assert found["roles"]["unk_token"] == "<|endoftext|>"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("llama", {"model_type": "mamba"}, 'model_type="mamba"'),
        ("llama", {"hidden_act": "gelu"}, 'hidden_act="gelu"'),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, 'rope_type="dynamic"'),
        ("llama", {"rope_parameters": LLAMA3 | {"high_freq_factor": 8}}, "high_freq_factor=8"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config="),
        ("llama", {"transformers_weights": "../x.safetensors"}, "outside its folder"),
        ("llama", {"num_hidden_layers": 3}, "lacks the tensor model.layers.2."),
        ("llama", {"intermediate_size": 44}, "but its config gives [44, 32]"),
        ("llama", {"hidden_size": None}, "lacks hidden_size"),
        ("llama", {"is_causal": False}, "is_causal=false"),
        ("llama", {"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ("llama", {"vocab_size": "270"}, 'vocab_size in config.json is "270", not a number'),
        ("llama", {"rope_scaling": "linear"}, 'rope_scaling: "linear" is not a JSON object'),
        ("llama", {"megadeep": {"seq_len": 1}}, "not valid at megadeep.model"),
        ("mistral", {"sliding_window": -8}, "sliding_window=-8"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx=true"),
        ("opt", {"word_embed_proj_dim": 16}, "word_embed_proj_dim=16"),
    ],
)
def test_what_cannot_be_expressed_is_refused_by_name(capsys, tmp_path, saved, name, change, message):
    config = shutil.copytree(saved[0] / name, tmp_path / "source") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    status, _, err = call(capsys, "import", tmp_path / "source", tmp_path / "run", "data.seq_len=32")
    assert (status, message in err, os.listdir(tmp_path)) == (2, True, ["source"]), err


def test_it_reads_only_safetensors_and_runs_no_code(capsys, tmp_path, saved):
    source = shutil.copytree(saved[0] / "llama", tmp_path / "source")
    (source / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((source / "config.json").read_text()) | {"auto_map": {"AutoConfig": "code.Config"}}
    (source / "config.json").write_text("\ufeff" + json.dumps(config))
    for file in source.glob("*.safetensors"):
        save_file({name: each.bfloat16() for name, each in load_file(file).items()}, file)
    assert (call(capsys, "import", source, tmp_path / "run")[0], (tmp_path / "ran").exists()) == (0, False)
    file.write_bytes(file.read_bytes()[:-9])
    assert "not a readable safetensors file" in call(capsys, "import", source, tmp_path / "cut")[2]
    file.rename(source / "pytorch_model.bin")
    assert "Only safetensors are read" in call(capsys, "import", source, tmp_path / "pickled")[2]


@needs_shared
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_published_model_gives_the_logits_and_the_loss_of_transformers(capsys, tmp_path, name):
    text = (SHARED / "tinyshakespeare.txt").read_text()[:3000]
    status, _, err = call(capsys, "import", name, tmp_path / "run", "data.seq_len=128")
    if "did not come from Hugging Face" in err:
        pytest.skip("the Hub does not serve it here")
    assert status == 0, err
    question = {
        "ask": "score",
        "name": name,
        "text": text,
        "length": 128,
        "rows": 4,
        "logits_file": tmp_path / "logits",
    }
    theirs = ask_transformers({"": question}, offline=False)[""]
    model, ids = megadeep.load(tmp_path / "run"), torch.tensor([theirs["ids"][:128]])
    logits = torch.load(tmp_path / "logits")
    # In fp32, rounding shifts all of a position's GPT-2 logits by up to 3e-3, in transformers too.
    torch.testing.assert_close(model(ids).double().log_softmax(-1), logits.log_softmax(-1), atol=1e-3, rtol=0)
    torch.testing.assert_close(model.double()(ids), logits, atol=1e-3, rtol=0)
    data = load_config(tmp_path / "run/config.yaml", ["data.valid=0"]).data
    assert load_tokenizer(data.tokenizer).encode([text])[0].tolist() == theirs["ids"]
    torch.tensor(theirs["ids"][: 4 * 128 + 1]).numpy().astype("uint16").tofile(tmp_path / "ids.bin")
    words = "eval", tmp_path / "run", "data.token_dtype=uint16", "--data", tmp_path / "ids.bin", "--json"
    assert json.loads(run(*MEGADEEP, *words)[1])["loss"] == pytest.approx(theirs["loss"], rel=1e-5)
    shutil.rmtree(tmp_path / "run")
