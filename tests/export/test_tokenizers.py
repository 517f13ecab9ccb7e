"""Tokenizers of each kind, as `transformers` reads their export with its older `tokenizers`."""

import json
import sys

import pytest

from megadeep.config.model import ModelConfig
from megadeep.data.tokenizer.loading import load_tokenizer
from megadeep.data.vocabulary import trained_vocabulary
from megadeep.export.hf.tokenizer import tokenizer_files
from megadeep.model.spec import ModelSpec, VocabularySpec
from tests.commands import run
from tests.data.support import bpe_files, word_tokenizer, write
from tests.export.support import ask_transformers, transformers_environment

pytestmark = pytest.mark.slow

TEXTS = ["in the end, a b", " a  b\n\nnaïve 你好 🙂 12345 the", "b"]
LETTERS = ["<unk>", "</s>", "▁", *"abdehint", "▁the", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
UNIGRAM = {"type": "Unigram", "unk_id": 0, "vocab": [[piece, -1.0] for piece in LETTERS[:13]]}
PIECES = {"type": "BPE", "byte_fallback": True, "merges": [["▁", "a"]]}
PIECES["vocab"] = {piece: number for number, piece in enumerate(LETTERS)}
SPACES = [
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
]
WORD_PIECES = {"type": "WordPiece", "unk_token": "[UNK]", "continuing_subword_prefix": "##"}
WORD_PIECES |= {
    "max_input_chars_per_word": 99,
    "vocab": {"[UNK]": 0, "[SEP]": 1, "[PAD]": 2, "t": 3, "##he": 4},
}
DEFINITIONS = {
    "t5": {
        "model": UNIGRAM,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
        "decoder": METASPACE,
    },
    "llama": {"model": PIECES, "normalizer": {"type": "Sequence", "normalizers": SPACES}},
    "mistral": {"model": PIECES, "pre_tokenizer": METASPACE | {"prepend_scheme": "first", "split": False}},
    "bert": {"model": WORD_PIECES, "pre_tokenizer": {"type": "BertPreTokenizer"}},
}


@pytest.fixture
def files(tmp_path):
    paths = {
        name: write(tmp_path / f"{name}.json", json.dumps({"version": "1.0"} | parts))
        for name, parts in DEFINITIONS.items()
    }
    paths["words"] = word_tokenizer(tmp_path / "words.json", {"?": 0, "</s>": 1, "a": 2, "b": 3})
    paths["gpt2"] = bpe_files(tmp_path)
    spaced = json.loads(load_tokenizer(str(paths["gpt2"])).record.definition)
    if spaced["version"] == "2.0":
        paths["roberta"] = write(
            tmp_path / "r.json", json.dumps(spaced | {"piece_normalizer": {"type": "PrefixSpace"}})
        )
    return {name: str(path) for name, path in paths.items()}


def test_each_kind_gives_our_ids_and_our_markers(tmp_path, files):
    expected, questions = {}, {}
    for name, path in files.items():
        tokenizer = load_tokenizer(path)
        vocabulary = trained_vocabulary(tokenizer, tokenizer.record.vocab_size + 5, "encoder")
        config, end = ModelConfig(arch="encoder", layers=1, hidden=2, heads=1), tokenizer.record.end_id
        spec = ModelSpec(config, VocabularySpec(vocabulary.size, end, vocabulary.pad_id), 99)
        (tmp_path / name).mkdir()
        for file, content in tokenizer_files(tokenizer, spec, pytest.fail).items():
            (tmp_path / name / file).write_text(json.dumps(content))
        ids = [row.tolist() for row in tokenizer.encode(TEXTS)]
        # As in training, the mask stands for a word with its space.
        one, two, three = (row.tolist() for row in tokenizer.encode(["b", "b a", "b a the"]))
        ids.append([*one, vocabulary.mask_id, *three[len(two) :]])
        expected[name] = ids, {"eos": end, **vocabulary.special_ids}
        questions[name] = {"folder": tmp_path / name, "texts": [*TEXTS, "b <|mask|> the"]}
    found = ask_transformers(questions)
    assert {name: (answer["ids"], answer["markers"]) for name, answer in found.items()} == expected


def test_the_older_library_gives_the_same_fingerprints_and_datasets(tmp_path, files):
    code = "import sys; from megadeep.data.tokenizer.loading import load_tokenizer as load\n"
    code += "print(*(load(path).record.fingerprint for path in sys.argv[1:]))"
    older = transformers_environment()
    status, out, err = run(sys.executable, "-c", code, *files.values(), env=older)
    assert (status, out.split()) == (
        0,
        [load_tokenizer(path).record.fingerprint for path in files.values()],
    ), err
    text = write(tmp_path / "a.txt", "\n".join(TEXTS))
    for name, env in (("older", older), ("newer", None)):
        assert (
            run("megadeep", "prepare", text, "--out", tmp_path / name, "--tokenizer", files["gpt2"], env=env)[
                0
            ]
            == 0
        )
    assert (tmp_path / "older.bin").read_bytes() == (tmp_path / "newer.bin").read_bytes()
