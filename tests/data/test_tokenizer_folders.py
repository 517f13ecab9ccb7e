"""A tokenizer's folder means what it means to `transformers`."""

import json
import sys

import pytest

from megadeep.data.text import decoding, jobs
from megadeep.data.tokenizer.formats import first_format
from megadeep.data.tokenizer.loading import load_tokenizer, trained_tokenizer
from megadeep.errors import UserError
from tests.commands import MEGADEEP, run
from tests.data.support import (
    bpe_definition,
    bpe_files,
    jsonl,
    opened,
    pairs_jsonl,
    prepare,
    read_pair,
    starting,
    starting_tokenizer,
    write,
)
from tests.data.test_examples import TEMPLATE, examples_in, records, turns
from tests.export.support import ask_transformers, transformers_environment

TEXTS = ["in the  1 e\u0301'S\n\n", " a<open> a <close> <pad>a</s> a", "<|endoftext|>##"]
START, END = 264, 263
LISTED = {"300": {"content": "<close>", "lstrip": True}, "264": {"content": "<open>", "special": True}}
PIECES = ["<unk>", "<s>", "</s>", "▁", "a", "▁a", "▁▁", *(f"<0x{byte:02X}>" for byte in range(256))]
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]


def whole(folder):
    """With a rule of its own for digits, which GPT-2's class does not have."""
    definition = bpe_definition(folder)
    splitters = [{"type": "Digits", "individual_digits": True}, definition["pre_tokenizer"]]
    definition["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splitters}
    write(folder / "tokenizer.json", json.dumps(definition))


def pieces(folder):
    """As Llama 2's was saved."""
    model = {"type": "BPE", "vocab": {piece: at for at, piece in enumerate(PIECES)}, "byte_fallback": True}
    parts = {"normalizer": {"type": "Sequence", "normalizers": SPACES}, "post_processor": starting("<s>", 1)}
    special = {token: at for at, token in enumerate(PIECES[:3])}
    definition = first_format(model | {"merges": [["▁", "a"], ["▁", "▁"]]}, special, **parts)
    write(folder / "tokenizer.json", json.dumps(definition))


def named(kind, **more):
    return {"tokenizer_config.json": {"tokenizer_class": kind} | more}


FAST = "PreTrainedTokenizerFast"
OLDER = {"added_tokens.json": {"<close>": 265, "<open>": 264}}
FOLDERS = {
    "listed in the config": (whole, named(FAST, added_tokens_decoder=LISTED)),
    "listed, with no tokenizer.json": (bpe_files, named("GPT2Tokenizer", added_tokens_decoder=LISTED)),
    "in added_tokens.json": (bpe_files, named("GPT2Tokenizer") | OLDER),
    "in special_tokens_map.json": (
        whole,
        named(FAST) | {"special_tokens_map.json": {"pad_token": {"content": "<pad>", "lstrip": True}}},
    ),
    "only named": (whole, named(FAST, pad_token="<pad>", additional_special_tokens=["<open>", "in"])),
    "named by the model": (whole, named(FAST, extra_special_tokens={"open_token": "<open>"})),
    "GPT-2's class": (whole, named("GPT2TokenizerFast", add_prefix_space=True)),
    "OPT's start": (bpe_files, named("GPT2Tokenizer", bos_token="</s>", add_bos_token=True)),
    "an idle add_bos_token": (whole, named(FAST, bos_token="</s>", add_bos_token=True)),
    "Qwen's class": (bpe_files, named("Qwen2Tokenizer")),
    "Qwen's model": (whole, named("LlamaTokenizerFast") | {"config.json": {"model_type": "qwen2"}}),
    "Llama 3": (starting_tokenizer, {}),
    "Llama 2": (pieces, named("LlamaTokenizer") | {"config.json": {"model_type": "llama"}}),
    "Llama 2, legacy": (pieces, named("LlamaTokenizer", legacy=True)),
    "Llama 2, no space": (pieces, named("LlamaTokenizer", add_prefix_space=False)),
    "Mistral": (pieces, named("LlamaTokenizer") | {"config.json": {"model_type": "mistral"}}),
}


@pytest.mark.slow
def test_each_kind_of_folder_gives_the_ids_and_the_special_tokens_of_transformers(tmp_path):
    for name, (make, files) in FOLDERS.items():
        make(tmp_path / name)
        for file, content in files.items():
            write(tmp_path / name / file, json.dumps(content))
    questions = {name: {"ask": "tokenizer_of", "folder": tmp_path / name, "texts": TEXTS} for name in FOLDERS}
    for name, theirs in ask_transformers(questions).items():
        ours = load_tokenizer(str(tmp_path / name))
        assert [ours.with_start(ids).tolist() for ids in ours.encode(TEXTS)] == theirs["ids"], name
        found = ours.record.vocab_size, ours.record.special_tokens
        assert found == (theirs["size"], theirs["special_tokens_map"]), name


@pytest.mark.slow
def test_transformers_reads_a_folder_that_only_its_class_explains(tmp_path):
    write(tmp_path / "t/vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nin\nt\n##he\n")
    write(tmp_path / "t/tokenizer_config.json", json.dumps({"tokenizer_class": "BertTokenizer"}))
    words = (
        "prepare",
        write(tmp_path / "a.txt", "In the"),
        "--out",
        tmp_path / "a",
        "--tokenizer",
        tmp_path / "t",
    )
    status, _, err = run(*MEGADEEP, *words, env=transformers_environment())
    assert (status, read_pair(tmp_path / "a")) == (0, [[5, 6, 7, 3]]), err
    assert opened(tmp_path / "a", seq_len=2, valid=0, tokenizer=tmp_path / "a.tokenizer.json").vocab_size == 8


def test_without_transformers_such_a_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    trained = load_tokenizer(str(bpe_files(tmp_path))).record
    write(tmp_path / "tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}')
    assert trained_tokenizer(str(tmp_path), trained).record == trained  # but not to a run that has one
    with pytest.raises(UserError, match="only transformers can read its tokenizer"):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize("settings", [{"added_tokens_decoder": [1]}, {"extra_special_tokens": [7]}])
def test_damaged_lists_of_tokens_are_named(tmp_path, settings):
    with pytest.raises(UserError, match="are damaged"):
        load_tokenizer(str(starting_tokenizer(tmp_path, settings)))


@pytest.mark.parametrize("place", ["a list", "files"])
def test_a_chat_with_tools_gets_the_template_named_for_them(tmp_path, place):
    templates = {"default": TEMPLATE, "tool_use": "[{{ tools[0].name }}]" + TEMPLATE}
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    folder = starting_tokenizer(
        tmp_path / "t", {"chat_template": listed if place == "a list" else "replaced"}
    )
    if place == "files":
        write(folder / "chat_template.jinja", TEMPLATE)
        write(folder / "additional_chat_templates/tool_use.jinja", templates["tool_use"])
    chat = {"messages": turns("a", "b")}
    file = records(tmp_path / "a.jsonl", chat, chat | {"tools": [{"name": "sail"}]})
    prepare(file, "--out", tmp_path / "out", "--tokenizer", folder)
    data = opened(tmp_path / "out", seq_len=99, valid=0, tokenizer=tmp_path / "out.tokenizer.json")
    plain = "<user>a<|endoftext|><assistant>«b<|endoftext|>»"
    assert (examples_in(data, folder), data.tokenizer.templates) == ([plain, f"[sail]{plain}"], templates)


def test_each_document_and_prompt_has_one_start_token(tmp_path, monkeypatch):
    def prepared(file):
        prepare(file, "--out", tmp_path / "out", "--tokenizer", folder, "--overwrite")
        return read_pair(tmp_path / "out")

    folder = starting_tokenizer(tmp_path / "t")
    assert prepared(write(tmp_path / "a.jsonl", jsonl(["in", "<s>in", ""]))) == [[START, 261, END]] * 2
    assert (
        load_tokenizer(str((tmp_path / "out.tokenizer.json").rename(tmp_path / "x.json"))).record.start_id
        == START
    )
    examples = ({"prompt": prompt, "completion": "in"} for prompt in ("##", ""))
    assert prepared(records(tmp_path / "a.jsonl", *examples)) == [
        [~START, ~262, 261, END],
        [~START, 261, END],
    ]
    assert prepared(write(tmp_path / "a.jsonl", pairs_jsonl([("in", "##")]))) == [[261, END], [262, END]]
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 701), monkeypatch.setattr(jobs, "JOB_CHARACTERS", 1200)
    assert prepared(write(tmp_path / "a.txt", " the" * 999)) == [[START, *[258] * 999, END]]


def test_text_beside_prepared_data_starts_as_that_does(tmp_path):
    folder, text = starting_tokenizer(tmp_path / "t"), write(tmp_path / "a.txt", " the" * 99)
    bare = write(tmp_path / "bare.json", (folder / "tokenizer.json").read_text())
    for name, tokenizer in (("with", folder), ("without", bare)):
        prepare(
            write(tmp_path / f"{name}.txt", name * 99), "--out", tmp_path / name, "--tokenizer", tokenizer
        )
    data = opened([str(text), str(tmp_path / "without")], tokenizer=folder, valid=0)
    assert (data.tokenizer.start_id, data.tasks[0].corpus.tokens[0]) == (None, 258)
    with pytest.raises(UserError, match=r"documents start with id 264 in .* and no token in"):
        opened([str(tmp_path / "with"), str(tmp_path / "without")], tokenizer=folder, valid=0)
