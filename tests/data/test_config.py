import subprocess
import sys

import pytest
from pydantic import ValidationError

from megadeep.config.data import DataConfig, Source


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "keys",
    [
        {"train": "builtin:python-docs", "valid": 0, "valid_samples": None},
        {"train": "a.txt", "valid": "b.txt", "tokenizer": "tokenizer.json"},
        {"train": [{"path": "a", "weight": 2}, {"path": "b", "weight": 0.5}], "tokenizer": "org/name"},
        {"train": ["a", {"path": "b"}]},
        {"train": {"source": "a", "target": "b"}, "valid": {"source": "c", "target": "d"}},
        {"train": [{"source": "a", "target": "b", "weight": 2}, {"path": "c", "weight": 1}]},
    ],
)
def test_a_dumped_config_reads_back_equal_from_another_folder(keys, tmp_path, monkeypatch):
    config = DataConfig(seq_len=8, **keys)
    monkeypatch.chdir(tmp_path)
    assert DataConfig(**config.model_dump(mode="json")) == config


def test_paths_become_absolute_and_names_stay(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/someone")
    (tmp_path / "local").mkdir()
    config = DataConfig(train=["a", "builtin:python-docs"], valid="~/v.txt", tokenizer="local", seq_len=8)
    assert [source.path for source in config.sources] == [str(tmp_path / "a"), "builtin:python-docs"]
    assert (config.valid, config.tokenizer) == ("/home/someone/v.txt", str(tmp_path / "local"))
    for name in ("bytes", "gpt2", "openai-community/gpt2"):
        assert DataConfig(train="a", tokenizer=name, seq_len=8).tokenizer == name


@pytest.mark.parametrize(
    ("keys", "place", "words"),
    [
        ({"train": 5}, ("train",), "must be a path"),
        ({"train": []}, ("train",), "must be a path"),
        ({"train": ""}, ("train",), "must be a path"),
        ({"train": "builtin:wiki"}, ("train",), "builtin:python-docs"),
        ({"train": [{"path": "a", "weight": 0}]}, ("train", 0, "weight"), "greater than 0"),
        ({"train": [{"path": "a", "weight": True}]}, ("train", 0, "weight"), "number"),
        ({"train": [{"path": "a", "wieght": 1}]}, ("train", 0, "wieght"), "not permitted"),
        ({"train": [{"path": "a", "weight": 1}, "b"]}, ("train",), "every source"),
        ({"train": {"source": "a"}}, ("train",), "target: FILE"),
        ({"train": {"path": "a", "weight": 1}}, ("train",), "a blend as a list"),
        ({"train": [{"source": "a", "traget": "b"}]}, ("train", 0, "path"), "target: FILE"),
        ({"train": "s3://bucket/web"}, ("train",), "is a URL"),
        ({"train": [{"path": "hf://datasets/a/b"}]}, ("train", 0, "path"), "is a URL"),
        ({"valid": {"source": "a", "target": "https://example.org/b"}}, ("valid", "target"), "is a URL"),
        ({"tokenizer": "gs://bucket/tokenizer.json"}, ("tokenizer",), "is a URL"),
        ({"mask_rate": 0}, ("mask_rate",), "greater than 0"),
        ({"mask_rate": 15}, ("mask_rate",), "less than or equal to 1"),
        ({"valid": 1}, ("valid",), "share"),
        ({"valid": float("nan")}, ("valid",), "share"),
        ({"valid": False}, ("valid",), "share"),
        ({"valid_samples": 0}, ("valid_samples",), "greater than 0"),
        ({"tokenizer": ""}, ("tokenizer",), "Hugging Face"),
    ],
)
def test_a_wrong_value_gives_one_error(keys, place, words):
    with pytest.raises(ValidationError) as caught:
        DataConfig(**{"train": "a", "seq_len": 8, **keys})
    [error] = caught.value.errors()
    assert error["loc"] == place
    assert words in error["msg"]


def test_every_key_is_described():
    assert all(field.description for model in (DataConfig, Source) for field in model.model_fields.values())


def test_neither_the_config_nor_the_commands_import_what_they_do_not_need():
    script = """
import sys
import megadeep.config.data, megadeep.cli.prepare, megadeep.cli.inspect_dataset
assert "numpy" not in sys.modules
import megadeep.data.prepare, megadeep.data.indexed.summary
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
