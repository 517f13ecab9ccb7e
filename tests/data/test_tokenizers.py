import json
import random
from dataclasses import replace

import huggingface_hub
import pytest
import tokenizers

from megadeep.data.text import decoding, jobs
from megadeep.data.text.direct import read_direct
from megadeep.data.text.reading import ReadOptions
from megadeep.data.tokenizer.core import OLD_LIBRARY
from megadeep.data.tokenizer.formats import END_TOKEN_KEY, first_format
from megadeep.data.tokenizer.loading import load_tokenizer, restore_tokenizer
from megadeep.errors import UserError
from tests.data.support import (
    SHARED,
    bpe_files,
    jsonl,
    needs_shared,
    opened,
    prepare,
    read_pair,
    word_tokenizer,
    write,
)

WORDS = {"?": 0, "</s>": 1, "a": 2, "b": 3}


def edited(path, **components):
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    for name, component in components.items():
        setattr(tokenizer, name, component)
    return write(path, tokenizer.to_str())


def prepared(tmp_path, texts, tokenizer, *options):
    prepare(
        write(tmp_path / "a.jsonl", jsonl(texts)),
        "--out",
        tmp_path / "out",
        "--tokenizer",
        tokenizer,
        *options,
    )
    return read_pair(tmp_path / "out")


def test_a_vocab_with_merges_is_gpt2s_scheme(tmp_path):
    tokenizer = load_tokenizer(str(bpe_files(tmp_path)))
    assert tokenizer.encode(["in the##"])[0].tolist() == [261, 258, 262]
    text = "naïve 你好\u2028🙂\n"
    assert tokenizer.decode(tokenizer.encode([text])[0].tolist()) == text


@needs_shared
def test_megatrons_vocab_and_merges():
    tokenizer = load_tokenizer(str(SHARED / "megatron" / "gpt2-tiny-vocab.json"))
    assert (tokenizer.record.vocab_size, tokenizer.record.end_id) == (5000, 4999)
    assert tokenizer.encode([" the world."])[0].tolist() == [262, 995, 13]


def test_the_fingerprint_is_of_behaviour_not_of_files(tmp_path):
    record = load_tokenizer(str(bpe_files(tmp_path / "bpe"))).record
    copy = write(tmp_path / "copy.json", json.dumps(json.loads(record.definition), indent=4).encode("utf-16"))
    for path in (tmp_path / "bpe", copy):
        assert load_tokenizer(str(path)).record.fingerprint == record.fingerprint
    lowercase = edited(write(copy, record.definition), normalizer=tokenizers.normalizers.Lowercase())
    assert load_tokenizer(str(lowercase)).record.fingerprint != record.fingerprint
    assert record.fingerprint == "c586980d18c6fb652b1dadbe80e174a1", "datasets and checkpoints store this"


def test_a_record_restores_its_tokenizer_and_no_other(tmp_path):
    record = load_tokenizer(str(bpe_files(tmp_path))).record
    assert restore_tokenizer(record).decode([258]) == " the"
    with pytest.raises(UserError, match=r"not .* the one on record"):
        restore_tokenizer(replace(record, definition=word_tokenizer(tmp_path / "w.json", WORDS).read_text()))


def test_a_document_ends_in_one_end_token_whatever_the_tokenizer_file_would_add_or_cut(tmp_path):
    pieces = [{"SpecialToken": {"id": "?", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": pieces,
        "pair": [*pieces, {"Sequence": {"id": "B", "type_id": 0}}],
    }
    definition = first_format(
        {"type": "WordLevel", "vocab": WORDS, "unk_token": "?"},
        {"</s>": 1},
        pre_tokenizer={"type": "WhitespaceSplit"},
        post_processor=template | {"special_tokens": {"?": {"id": "?", "ids": [0], "tokens": ["?"]}}},
        truncation={"max_length": 3, "stride": 0, "strategy": "LongestFirst"},
        padding={
            "strategy": {"Fixed": 8},
            "direction": "Right",
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": "?",
        },
    )
    path = write(tmp_path / "words.json", json.dumps(definition))
    assert prepared(tmp_path, ["a b a b", "a</s>", "</s>", "b"], path) == [[2, 3, 2, 3, 1], [2, 1], [3, 1]]


def test_an_added_token_widens_the_type(tmp_path):
    vocab = {f"w{number}": number for number in range(65_536)}
    assert prepared(tmp_path, ["w65535"], word_tokenizer(tmp_path / "w.json", vocab, ["</s>"])) == [
        [65_535, 65_536]
    ]


def test_a_folder_names_its_end_token(tmp_path):
    word_tokenizer(tmp_path / "tokenizer.json", WORDS)
    write(tmp_path / "tokenizer_config.json", json.dumps({"eos_token": {"content": "b"}}))
    assert load_tokenizer(str(tmp_path)).record.end_id == 3


@pytest.mark.parametrize("special", ["</s>", "<|endoftext|>"])
def test_of_two_usual_end_tokens_the_special_one_wins(tmp_path, special):
    vocab = {"</s>": 0, "<|endoftext|>": 1}
    assert (
        load_tokenizer(str(word_tokenizer(tmp_path / "w.json", vocab, [special]))).record.end_id
        == vocab[special]
    )


def test_an_unusual_end_token_must_be_named(tmp_path):
    words = word_tokenizer(tmp_path / "words.json", {"a": 0, "STOP": 1})
    with pytest.raises(UserError, match="give --end-token"):
        prepared(tmp_path, ["a"], words)
    with pytest.raises(UserError, match="'END' is not in the vocabulary"):
        prepared(tmp_path, ["a"], words, "--end-token", "END")
    with pytest.raises(UserError, match="cannot encode"):
        prepared(tmp_path, ["unheard"], words, "--end-token", "STOP")
    assert prepared(tmp_path, ["a"], words, "--end-token", "STOP") == [[0, 1]]


def test_the_copy_in_a_dataset_keeps_the_end_token_wherever_it_goes(tmp_path):
    prepared(tmp_path, ["a"], word_tokenizer(tmp_path / "w.json", WORDS), "--end-token", "b")
    moved = (tmp_path / "out.tokenizer.json").rename(tmp_path / "moved.json")
    assert load_tokenizer(str(moved)).record.end_id == 3
    assert load_tokenizer(str(moved), "a").record.end_id == 2


@pytest.mark.parametrize(
    ("copy", "record"), [("x.tokenizer.json", "x.meta.json"), ("tokenizer.json", "manifest.json")]
)
def test_a_copy_that_lacks_the_end_token_takes_it_from_the_record_beside_it(tmp_path, copy, record):
    path = word_tokenizer(tmp_path / copy, WORDS)
    assert END_TOKEN_KEY not in path.read_text()
    stored = load_tokenizer(str(path), "b").record.to_json()
    for content, end_id in [
        ({"tokenizer": stored}, 3),
        ({"tokenizer": stored | {"fingerprint": "other"}}, 1),
        ({"tokenizer": "gpt2"}, 1),
        ([], 1),
    ]:
        write(tmp_path / record, json.dumps(content))
        assert load_tokenizer(str(path)).record.end_id == end_id


LETTERS = ["<unk>", "</s>", "<pad>", *"abdps<>/"]
MODELS = {
    "BPE": {"vocab": {token: n for n, token in enumerate(LETTERS)}, "merges": [], "unk_token": "<unk>"},
    "Unigram": {"vocab": [[token, -1.0] for token in LETTERS], "unk_id": 0},
}


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_special_tokens_in_text_are_counted_or_kept_as_text(tmp_path, capsys, model, name):
    definition = first_format({"type": model, **MODELS[model]}, {"<unk>": 0, "</s>": 1, "<pad>": 2})
    path, text = write(tmp_path / "t.json", json.dumps(definition)), "a</s>b<pad>?</s>"
    source = write(tmp_path / name, text if name == "a.txt" else jsonl([text]))
    expected = {"ids": [3, 1, 4, 2, 0, 1], "text": [*(LETTERS.index(c) if c != "?" else 0 for c in text), 1]}
    for mode, ids in expected.items():
        prepare(source, "--out", tmp_path / mode, "--tokenizer", path, "--special-tokens", mode)
        direct = read_direct(str(source), load_tokenizer(str(path)), ReadOptions(special_tokens=mode))
        assert read_pair(tmp_path / mode) == [direct.tokens.tolist()] == [ids]
        for said in (capsys.readouterr().out, "".join(direct.notes)):
            assert (
                ("became their ids: 3 (</s> 2, <pad> 1)" in said)
                == ("special tokens" in said)
                == (mode == "ids")
            )
    assert (tmp_path / "ids.tokenizer.json").read_text() == (tmp_path / "text.tokenizer.json").read_text()


def test_training_counts_special_tokens_in_its_log_or_keeps_them_as_text(tmp_path):
    text, vocab = write(tmp_path / "a.txt", "in<|endoftext|>the " * 9), bpe_files(tmp_path)
    assert "(<|endoftext|> 9)" in opened(text, tokenizer=vocab, valid=0).describe(1)[0]
    data = opened(text, tokenizer=vocab, valid=0, special_tokens="text")
    assert 263 not in data.train.batch(range(60)).inputs


def test_a_name_is_fetched_from_the_hub(tmp_path, monkeypatch):
    def download(name, allow_patterns, tqdm_class):
        if name != "org/model":
            raise OSError("404 Client Error\nand a page of advice")
        assert "merges.txt" in allow_patterns and not any("safetensors" in each for each in allow_patterns)
        return str(tmp_path)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    bpe_files(tmp_path)
    assert load_tokenizer("org/model").record.to_json()["vocab_size"] == 264
    with pytest.raises(UserError, match=r"'org/typo' is not a file.*404 Client Error$"):
        load_tokenizer("org/typo")


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "neither tokenizer.json nor vocab.json"),
        ({"tokenizer.json": '{\n"model": '}, "line 2: not valid JSON"),
        ({"tokenizer.json": "[" * 10**5}, "nested too deeply"),
        ({"tokenizer.json": '{"architectures": []}'}, "neither a tokenizer.json nor a vocab.json"),
        ({"tokenizer.json": '{"model": {"type": "Other"}}'}, "not a usable tokenizer"),
        ({"vocab.json": '{"a": 0}'}, "needs its merges"),
        ({"vocab.json": '{"a": 0}', "merges.txt": "a a\na a a"}, "line 2: a merge is two tokens"),
        ({"vocab.json": '{"a": 0, "aa": 1, "aaa": 2}', "merges.txt": ""}, "0 merges for the 3 tokens"),
        ({"vocab.json": '{"a": -1}', "merges.txt": ""}, "nor a vocab.json"),
    ],
)
def test_a_bad_tokenizer_is_named(tmp_path, files, message):
    for name, content in files.items():
        write(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    "normalizer", [None, tokenizers.normalizers.Prepend("#")], ids=["plain", "marks-start"]
)
def test_a_long_text_read_in_parts_gives_the_tokens_of_the_whole(tmp_path, monkeypatch, capsys, normalizer):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 701)
    monkeypatch.setattr(jobs, "JOB_CHARACTERS", 1200)
    definition = load_tokenizer(str(bpe_files(tmp_path))).record.definition
    path = edited(write(tmp_path / "whole.json", definition), normalizer=normalizer)
    words = [" the", " the", "in", "\n", "\n\n", "  ", "é", "你", "#", "<|endoftext|>"]
    text = "".join(random.Random(0).choices(words, k=20_000)) + "."
    prepare(
        write(tmp_path / "a.txt", text.replace("\n", "\r\n")), "--out", tmp_path / "out", "--tokenizer", path
    )
    library = tokenizers.Tokenizer.from_file(str(path))
    whole = (library if OLD_LIBRARY else library.compile()).encode(text).ids
    assert read_pair(tmp_path / "out") == [[*whole, 263]]
    assert f"(<|endoftext|> {text.count('<|endoftext|>'):,})" in capsys.readouterr().out
