"""The files of a model to import. Only JSON and safetensors are read, so none of its code runs."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megadeep.data.text.decoding import read_text
from megadeep.errors import UserError

_MAX_JSON_BYTES = 2**26
_INDEX = "model.safetensors.index.json"
_SETTINGS = ["config.json", "megadeep.json"]
_THE_REST = [
    "model.safetensors",
    "model-*.safetensors",
    _INDEX,
    "generation_config.json",
    "chat_template.jinja",
]
_THE_REST += [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
]


class Source:
    def __init__(self, name: str) -> None:
        """Of a model on the Hub, it fetches only the settings, which may be refused."""
        self.name, path = name, Path(name).expanduser()
        self._on_hub = not (os.path.lexists(path) or name.startswith(("/", ".", "~")))
        self.folder = self._download(_SETTINGS) if self._on_hub else path.absolute()
        if not any((self.folder / file).is_file() for file in _SETTINGS):
            raise UserError(f"{name} is not a folder with a model's config.json, or with megadeep.json")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.unread: set[str] = set()
        self._files: dict[str, Path] = {}

    def json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        if not (path := self.folder / name).is_file():
            return {}
        try:
            content = json.loads(read_text(str(path), _MAX_JSON_BYTES))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise UserError(f"{path} does not hold a JSON object")
        return content

    def open_tensors(self) -> None:
        self.folder = self._download(_SETTINGS + _THE_REST) if self._on_hub else self.folder
        if not isinstance(places := self.json(_INDEX).get("weight_map", {}), dict):
            raise UserError(f"{self.folder / _INDEX} is damaged: its weight_map is not a JSON object")
        names = set(map(str, places.values())) or {"model.safetensors"}
        for name in sorted(names):
            if os.path.basename(name) != name or not (self.folder / name).is_file():
                raise UserError(
                    f"{self.name} lacks {name}. Only safetensors are read; `save_pretrained` of transformers "
                    "converts other weights"
                )
            with _opened(self.folder / name) as file:
                for tensor in file.keys():  # noqa: SIM118
                    self.shapes[tensor] = tuple(file.get_slice(tensor).get_shape())
                    self._files[tensor] = self.folder / name
        self.unread = set(self.shapes)

    def find(self, name: str) -> str | None:
        """A model that was saved without its head has no prefix on its names."""
        return next((each for each in (name, name.partition(".")[2]) if each in self.shapes), None)

    def tensor(self, name: str) -> Tensor:
        if (found := self.find(name)) is None:
            raise UserError(f"{self.name} lacks the tensor {name}, which its config calls for")
        self.unread.discard(found)
        with _opened(self._files[found]) as file:
            values: Tensor = file.get_tensor(found)
        if values.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise UserError(f"{found} of {self.name} is {values.dtype}; a quantised model cannot be imported")
        if not values.isfinite().all():
            raise UserError(f"{found} of {self.name} holds values that are not finite")
        return values.float()

    def _download(self, patterns: list[str]) -> Path:
        try:
            from huggingface_hub import snapshot_download

            return Path(snapshot_download(self.name, allow_patterns=patterns))
        except Exception as error:  # The client raises its HTTP library's errors as well as its own.
            reason = str(error).strip().partition("\n")[0]
            raise UserError(
                f"{self.name!r} is not a folder, and did not come from Hugging Face: {reason}"
            ) from None


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from None
