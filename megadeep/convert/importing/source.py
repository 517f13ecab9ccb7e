"""The files of a model to import. Only JSON and safetensors are read, so none of its code runs."""

import glob
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megadeep.data.text.decoding import read_object
from megadeep.data.tokenizer import folder, hub
from megadeep.errors import UserError

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SETTINGS = ["config.json", "megadeep.json"]
_HEAD = "lm_head.weight"


class Source:
    def __init__(self, name: str) -> None:
        """Opens a folder or a Hub model. It fetches only the settings, since those may be refused."""
        self.name, path = name, Path(name).expanduser()
        self.on_hub = not (os.path.lexists(path) or name.startswith(("/", ".", "~")))
        self.folder = path.absolute()
        self._fetch(_SETTINGS)
        if not any((self.folder / file).is_file() for file in _SETTINGS):
            raise UserError(f"{name} is not a folder with a model's config.json, or with megadeep.json")
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.unread: set[str] = set()
        self._files: dict[str, Path] = {}
        self._aliases: dict[str, str] = {}

    def json(self, name: str) -> dict[str, Any]:
        """Reads one of the model's JSON files. A missing file gives an empty dict."""
        return read_object(path) if (path := self.folder / name).is_file() else {}

    def open_tensors(self) -> None:
        self._fetch([*folder.FILES, "generation_config.json"])
        for name in self._weight_files():
            with _opened(self.folder / name) as file:
                for tensor in file.keys():  # noqa: SIM118
                    self.shapes[tensor] = tuple(file.get_slice(tensor).get_shape())
                    self._files[tensor] = self.folder / name
        self.unread = set(self.shapes)

    def tie(self, table: str) -> bool:
        """Whether the head is the token embedding. `transformers` unties two that differ."""
        if self.find(table) is None and self.find(_HEAD):  # Either name may be the one that was saved.
            self._aliases[table] = _HEAD
        elif self.find(_HEAD):
            return torch.equal(self.tensor(table), self.tensor(_HEAD))
        return True

    def find(self, name: str) -> str | None:
        """A model that was saved without its head has no prefix on its names."""
        names = name, name.partition(".")[2], self._aliases.get(name)
        return next((each for each in names if each in self.shapes), None)

    def tensor(self, name: str, expert: int | None = None) -> Tensor:
        """Reads a tensor in fp32, or only one `expert`'s part of a tensor that holds all of a layer's."""
        if (found := self.find(name)) is None:
            raise UserError(f"{self.name} lacks the tensor {name}, which its config calls for")
        self.unread.discard(found)
        if expert is not None and (len(shape := self.shapes[found]) != 3 or expert >= shape[0]):
            raise UserError(
                f"{found} of {self.name} is {list(shape)}, which has no matrix of expert {expert}"
            )
        with _opened(self._files[found]) as file:
            values: Tensor = file.get_tensor(found) if expert is None else file.get_slice(found)[expert]
        if values.dtype not in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            raise UserError(f"{found} of {self.name} is {values.dtype}; a quantised model cannot be imported")
        if not values.isfinite().all():
            raise UserError(f"{found} of {self.name} holds values that are not finite")
        return values.float()

    def _weight_files(self) -> list[str]:
        """Returns the names of the weight files, chosen as `transformers` would.

        The file that the config names comes first, then a single file, then an index of several.
        """
        named = self.json("config.json").get("transformers_weights")
        for first in [str(named)] if named else [_WHOLE, _INDEX]:
            if not self._lacking([first]):
                break
        else:
            raise self._missing(str(named or _WHOLE))
        if not first.endswith(".index.json"):
            return [first]
        if not isinstance(places := self.json(first).get("weight_map"), dict):
            raise UserError(f"{self.folder / first} is damaged: its weight_map is not a JSON object")
        if lacking := self._lacking(shards := sorted(set(map(str, places.values())))):
            raise self._missing(lacking[0])
        return shards

    def _lacking(self, names: list[str]) -> list[str]:
        """Fetches these files, and returns the names of those that are still missing."""
        if outside := [name for name in names if os.path.isabs(name) or ".." in Path(name).parts]:
            raise UserError(f"{self.name} names {outside[0]} for its weights, which is outside its folder")
        self._fetch(list(map(glob.escape, names)), with_progress=True)
        return [name for name in names if not (self.folder / name).is_file()]

    def _missing(self, name: str) -> UserError:
        return UserError(
            f"{self.name} lacks {name}. Only safetensors are read; `save_pretrained` of transformers "
            "converts other weights"
        )

    def _fetch(self, patterns: list[str], with_progress: bool = False) -> None:
        if self.on_hub:
            failure = "is not a folder, and did not come from Hugging Face"
            self.folder = hub.download(self.name, [*_SETTINGS, *patterns], failure, with_progress)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a readable safetensors file: {error}") from None
