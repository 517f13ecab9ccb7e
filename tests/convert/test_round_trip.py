"""Import takes what `transformers` would load, and the export that follows has lost nothing."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import megadeep
from megadeep.checkpoint.reader import Checkpoint
from tests.commands import MEGADEEP, call, run
from tests.convert.test_import import MODERN, SIZES, TOKENS, fit
from tests.data.support import prepare, starting_tokenizer, write
from tests.data.test_examples import TEMPLATE, turns
from tests.export.support import ask_transformers
from tests.gpu.support import as_launched
from tests.trained import trained

pytestmark = pytest.mark.slow

TEXTS, TOOLS = ["in the  1 end,\n\n 22 é", "<s>a<|im_end|> b"], [{"name": "sail"}]
IDS = {"bos_token_id": 264, "eos_token_id": 263, "max_position_embeddings": 512}
MODELS = {
    "llama": ("llama", MODERN | IDS | {"tie_word_embeddings": True, "attention_dropout": 0.1}),
    "untied": ("llama", MODERN | IDS),
    "mistral": ("mistral", MODERN | IDS | {"sliding_window": 64}),
    "gpt2": ("gpt2", SIZES | IDS),
}
TEMPLATES = {"default": "<s>" + TEMPLATE, "tool_use": "{{ tools | tojson }}" + TEMPLATE, "rag": "other"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    made = {"ask": "make", "tokens": [[0]]}
    ask_transformers(
        {
            name: made | {"folder": root / name, "kind": kind, "settings": own}
            for name, (kind, own) in MODELS.items()
        }
    )
    listed = [{"name": name, "template": source} for name, source in TEMPLATES.items()]
    for name in MODELS:
        settings = {"chat_template": listed, "model_max_length": 512, "name_or_path": str(root)}
        starting_tokenizer(root / name, settings | {"additional_special_tokens": ["<turn>", "<call>"]})
        edit(root / name / "generation_config.json", eos_token_id=[265, 263, 266], do_sample=True, top_p=0.9)
        edit(root / name / "config.json", _name_or_path=str(root), made_by={"script": f"{root}/train.py"})
    return root


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def tensors_in(folder):
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def save(tensors, file):
    file.parent.mkdir(exist_ok=True)
    save_file(tensors, file, {"format": "pt"})


def test_every_layout_of_the_weights_gives_the_logits_of_transformers(capsys, tmp_path, sources):
    def copied(name, source, keep_shards=False):
        folder = shutil.copytree(sources / source, tmp_path / name)
        tensors = {key: 1.5 * each for key, each in tensors_in(folder).items()}  # so that old files show
        for file in () if keep_shards else list(folder.glob("model*.safetensors")):
            file.unlink()
        return folder, tensors

    for name, table in (("llama", "model.embed_tokens.weight"), ("gpt2", "transformer.wte.weight")):
        folder, tensors = copied(f"{name}, under the head's name", name)
        save({"lm_head.weight": tensors.pop(table)} | tensors, folder / "model.safetensors")
    folder, tensors = copied("one file beside shards", "untied", keep_shards=True)
    assert (folder / "model.safetensors.index.json").exists()
    save(tensors, folder / "model.safetensors")
    folder, tensors = copied("tied, but different", "untied")
    save(tensors, folder / "model.safetensors"), edit(folder / "config.json", tie_word_embeddings=True)
    folder, tensors = copied("named by the config", "untied", keep_shards=True)
    save(tensors, folder / "new/best.safetensors")
    edit(folder / "config.json", transformers_weights="new/best.safetensors")
    folder, tensors = copied("a value head, and a layer too many", "untied")
    save(tensors | {"v_head.weight": torch.ones(1, 32)}, folder / "model.safetensors")
    edit(folder / "config.json", num_hidden_layers=1)

    names = [each.name for each in tmp_path.iterdir()]
    questions = {
        name: {"ask": "logits", "folder": tmp_path / name, "tokens": TOKENS.tolist()} for name in names
    }
    for name, logits in ask_transformers(questions).items():
        status, _, err = call(capsys, "import", tmp_path / name, tmp_path / f"{name} run")
        assert (status, "left out 10 tensor(s)" in err) == (0, "value head" in name), err
        found = megadeep.load(tmp_path / f"{name} run")(TOKENS)
        torch.testing.assert_close(found, torch.tensor(logits), atol=1e-5, rtol=0, msg=name)


def as_transformers_sees(*folders, prompt="in the", **options):
    asked = {
        "model": {"ask": "model_of", "prompt": prompt, "new_tokens": 40},
        "tokenizer": {"ask": "tokenizer_of", "texts": TEXTS, "chat": turns("in", "the"), "tools": TOOLS},
    }
    questions = {
        f"{at} {kind}": asked[kind] | {"folder": each} for at, each in enumerate(folders) for kind in asked
    }
    answers = ask_transformers(questions, **options)
    seen = [answers[f"{at} model"] | {"tokenizer": answers[f"{at} tokenizer"]} for at in range(len(folders))]
    for each in seen:  # These say where a folder lies and what wrote it.
        for key in ("_name_or_path", "made_by", "megadeep", "_from_model_config", "transformers_version"):
            each["config"].pop(key, None), each["generation"].pop(key, None)
    return seen


@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_a_round_trip_keeps_every_setting_also_through_whole_tensors(capsys, tmp_path, sources, name):
    steps = [
        ("import", sources / name, tmp_path / "run", "data.seq_len=32"),
        ("export", tmp_path / "run", tmp_path / "tensors", "--format=safetensors"),
        ("import", tmp_path / "tensors", tmp_path / "second"),
        ("export", tmp_path / "second", tmp_path / "hf", "--format=hf"),
        ("import", tmp_path / "hf", tmp_path / "third"),
        ("export", tmp_path / "third", tmp_path / "again", "--format=hf"),
    ]
    assert [call(capsys, *words)[0] for words in steps] == [0] * 6
    source, *exports = as_transformers_sees(sources / name, tmp_path / "hf", tmp_path / "again")
    assert exports == [source, source]
    for file in (*(tmp_path / "hf").glob("*.json"), *(tmp_path / "tensors").glob("*.json")):
        assert str(sources.parent) not in file.read_text(), file


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_short_fine_tuning_on_split_gpus_and_growing_keep_the_context_and_the_tokens(
    capsys, tmp_path, sources, name
):
    call(capsys, "import", sources / name, tmp_path / "run", "data.seq_len=24")
    brief = ["train.steps=2", "parallel.tensor=2", "parallel.pipeline=2", f"run.dir={tmp_path / 'tuned'}"]
    statuses, _, err = as_launched(tmp_path, 4, fit, tmp_path / "run/config.yaml", brief)
    assert statuses == [0] * 4, err
    call(capsys, "grow", tmp_path / "tuned", tmp_path / "grown", "--layers", 3)
    call(capsys, "export", tmp_path / "grown", tmp_path / "hf", "--format=hf")
    source, export = as_transformers_sees(sources / name, tmp_path / "hf")
    assert (export["generation"], export["tokenizer"]) == (source["generation"], source["tokenizer"])
    assert {key: export["config"][key] for key in IDS} == IDS
    words = "generate", tmp_path / "grown", "--chat", "--prompt", "in the", "--temperature=0", "--json"
    assert json.loads(call(capsys, *words, "--max-new-tokens=40")[1])["ids"] == export["ids"]


def test_generate_starts_and_stops_as_the_source_does(capsys, tmp_path, sources):
    source = shutil.copytree(sources / "untied", tmp_path / "source")
    call(capsys, "import", source, tmp_path / "run")
    ids = megadeep.load(tmp_path / "run")(torch.tensor([[264, 261]]))[0, -1, :267].argmax().item()
    assert ids != megadeep.load(tmp_path / "run")(torch.tensor([[261]]))[0, -1, :267].argmax().item()
    edit(source / "generation_config.json", eos_token_id=[263, ids])
    call(capsys, "import", source, tmp_path / "stopping")
    found = json.loads(
        call(capsys, "generate", tmp_path / "stopping", "--prompt=in", "--temperature=0", "--json")[1]
    )
    assert (found["ids"], found["ended"]) == ([ids], True)


def test_text_that_was_prepared_without_the_start_token_is_refused(capsys, tmp_path, sources):
    call(capsys, "import", sources / "llama", tmp_path / "run", "data.seq_len=8")
    bare = shutil.copy(sources / "llama/tokenizer.json", tmp_path / "bare.json")
    text, outcomes = write(tmp_path / "a.txt", "in the end " * 999), []
    for name, tokenizer in (
        ("without", bare),
        ("with", tmp_path / "run/checkpoints/step-00000000/tokenizer.json"),
    ):
        prepare(text, "--out", tmp_path / name, "--tokenizer", tokenizer)
        status, _, err = run(
            *MEGADEEP, "train", tmp_path / "run/config.yaml", f"data.train={tmp_path / name}", "train.steps=1"
        )
        outcomes.append((status, "the start token cannot change" in err))
        err = run(*MEGADEEP, "eval", tmp_path / "run", "--data", tmp_path / name)[2]
        assert ("another start token" in err) == (name == "without")
    assert outcomes == [(2, True), (0, False)]


def test_a_model_whose_layers_have_no_window_keeps_its_context_and_its_stop_strings(
    capsys, tmp_path, sources
):
    source = shutil.copytree(sources / "untied", tmp_path / "source")
    edit(source / "config.json", use_sliding_window=True, sliding_window=8, max_window_layers=2)
    edit(source / "generation_config.json", stop_strings=["/end"])
    assert call(capsys, "import", source, tmp_path / "run")[::2] == (0, "")
    call(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format=hf")
    config, generation = (
        json.loads((tmp_path / f"hf/{name}config.json").read_text()) for name in ("", "generation_")
    )
    assert (config["max_position_embeddings"], generation["stop_strings"]) == (512, ["/end"])


def test_weights_import_though_their_tokenizer_needs_transformers(capsys, tmp_path, sources, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    source = shutil.copytree(sources / "llama", tmp_path / "source")
    (source / "tokenizer.json").rename(source / "tokenizer.model")
    status, _, err = call(capsys, "import", source, tmp_path / "run")
    assert (status, "only transformers can read" in err, "only on files of token ids" in err) == (
        0,
        True,
        True,
    )


def test_an_export_of_bytes_that_then_learns_chats_spells_their_markers(capsys, tmp_path, tmp_path_factory):
    call(capsys, "export", trained(tmp_path_factory, "decoder", {}), tmp_path / "plain", "--format=hf")
    call(capsys, "import", tmp_path / "plain", tmp_path / "run")
    template = write(tmp_path / "t.jinja", TEMPLATE)
    words = "train", tmp_path / "run/config.yaml", f"data.chat_template={template}", "train.steps=1"
    assert run(*MEGADEEP, *words)[0] == 0
    call(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format=hf")
    found = ask_transformers({"": {"folder": tmp_path / "hf", "texts": ["a"], "chat": turns("a")}})[""]
    assert found["chat"] == [*b"<user>a", 256]


def test_an_added_token_that_has_no_embedding_is_left_out(capsys, tmp_path, sources):
    source = shutil.copytree(sources / "llama", tmp_path / "source")
    edit(source / "tokenizer_config.json", additional_special_tokens=["<a>", "<b>", "<c>"], pad_token="<p>")
    edit(source / "tokenizer_config.json", mask_token="<m>", image_token="<i>", sep_token="<q>")
    status, _, err = call(capsys, "import", source, tmp_path / "run", "data.seq_len=8")
    assert (status, "from id 270 on have no embedding" in err) == (0, True)
    assert run(*MEGADEEP, "train", tmp_path / "run/config.yaml", "train.steps=1")[0] == 0


def test_smollm2_comes_back_as_it_went_in(capsys, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    status, _, err = call(capsys, "import", name, tmp_path / "run", "data.seq_len=128")
    if "did not come from Hugging Face" in err:
        pytest.skip("the Hub does not serve it here")
    assert (
        status,
        call(capsys, "export", tmp_path / "run", tmp_path / "hf", "--format=hf", "--dtype=bf16")[0],
    ) == (0, 0)
    prompt = "What is the capital of France?"
    source, export = as_transformers_sees(name, tmp_path / "hf", prompt=prompt, offline=False)
    assert export == source
    ours = Checkpoint(tmp_path / "run/checkpoints/step-00000000").tokenizer()
    assert [ids.tolist() for ids in ours.encode(TEXTS)] == source["tokenizer"]["ids"]
    words = (
        "generate",
        tmp_path / "run",
        "--chat",
        "--prompt",
        prompt,
        "--temperature=0",
        "--max-new-tokens=40",
    )
    assert json.loads(call(capsys, *words, "--json")[1])["ids"] == source["ids"]
    shutil.rmtree(tmp_path / "run"), shutil.rmtree(tmp_path / "hf")
