"""The `data` section, and the vocabulary's size."""

import os
import re
from typing import Any

from megadeep.config.data import PYTHON_DOCS
from megadeep.errors import UserError
from megadeep.migrate.megatron.flags import Flags
from megadeep.migrate.translation import Translation
from megadeep.migrate.unknown import is_unknown, reasons, shown

_READABLE = (
    "GPT2BPETokenizer",
    "HuggingFaceTokenizer",
    "HFTokenizer",
    "PretrainedFromHF",
    "TokenizerFromFile",
)
_GPT2_IDS = 50_257
_WEIGHT = re.compile(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def translate_data(flags: Flags, batch: int, result: Translation) -> None:
    keys = result.settings
    if "--data-path" not in flags and flags["--mock-data"]:
        keys["data.train"] = PYTHON_DOCS
        result.remark("--mock-data", f"the run trains on the bytes of {PYTHON_DOCS}")
    else:
        keys["data.train"] = _blend(flags.required("--data-path"))
    keys["data.valid"] = _valid(flags, result)
    if keys["data.valid"] and flags["--eval-iters"]:
        keys |= {
            "data.valid_samples": flags["--eval-iters"] * batch,
            "train.eval_every": flags["--eval-interval"],
        }
    ids = _tokenizer(flags, result)
    if "model.vocab_size" in keys:
        return
    multiple = max(1, flags["--make-vocab-size-divisible-by"] * flags["--tensor-model-parallel-size"])
    if ids is None:
        result.refuse(
            "the vocabulary",
            f"its size is not known here, so it is not padded to a multiple of {multiple}; give the "
            "tokenizer's size as `-- --vocab-size N`",
        )
    else:
        keys["model.vocab_size"] = -(-(ids + flags["--vocab-extra-ids"]) // multiple) * multiple


def _blend(words: list[str]) -> str | list[Any]:
    words = [part.strip("'\"") for word in words for part in (word.split() if _is_blend(word) else [word])]
    if len(words) % 2 or not all(map(_WEIGHT.fullmatch, words[::2])):
        return words[0] if len(words) == 1 else words
    pairs = zip(words[::2], words[1::2], strict=True)
    blend = [{"path": path, "weight": float(weight)} for weight, path in pairs if float(weight)]
    if not blend:
        raise UserError("--data-path names no data; give it after --, as `-- --data-path PREFIX`")
    return blend


def _is_blend(word: str) -> bool:
    """Whether one quoted word holds weights and paths."""
    return bool(word.split() and _WEIGHT.fullmatch(word.split()[0]))


def _valid(flags: Flags, result: Translation) -> Any:
    if words := flags["--valid-data-path"]:
        if isinstance(blend := _blend(words), str):
            return blend
        paths = [each if isinstance(each, str) else each["path"] for each in blend]
        if len(paths) == 1:
            return paths[0]
        result.remark("--valid-data-path", "each set gets a loss of its own, so their weights are not used")
        return {"sets": {f"{number}-{os.path.basename(path)}": path for number, path in enumerate(paths, 1)}}
    if flags.spelling("--data-path") == "--train-data-path" and "--split" not in flags:
        return 0
    shares = [float(found[0]) for found in _WEIGHT.finditer(flags["--split"])]
    if not shares or not shares[0] or len(shares) > 3:
        raise UserError(
            f"--split must be up to three shares, such as 98,2,0, not {shown(flags['--split'])!r}"
        )
    return float(f"{sum(shares[1:]) / sum(shares):.12g}")


def _tokenizer(flags: Flags, result: Translation) -> int | None:
    """Sets `data.tokenizer` if megadeep can read it, and returns its number of ids if that is known."""
    kind = flags["--tokenizer-type"] or "GPT2BPETokenizer"
    if kind == "NullTokenizer":
        return flags.required("--vocab-size") + 1  # It adds an id for a document's end.
    flag = "--vocab-file" if kind.startswith(("GPT2", "Bert")) else "--tokenizer-model"
    if not (name := flags[flag]):
        if "--tokenizer-type" in flags:
            result.remark("--tokenizer-type", f"there is no {flag}, so data.tokenizer is not set")
        return flags["--vocab-size"]
    if is_unknown(name):
        result.remark(flag, f"it depends on {reasons(name)}, so data.tokenizer is not set")
    elif kind not in _READABLE:
        result.remark(shown(kind), "megadeep cannot read its file; set data.tokenizer to a tokenizer.json")
    else:
        if "--data-path" in flags:
            result.settings["data.tokenizer"] = name
        else:
            result.remark(flag, "it gives only the vocabulary's size, as mock data is read as bytes")
        if os.path.exists(name):
            from megadeep.data.tokenizer.loading import load_tokenizer

            return load_tokenizer(os.path.abspath(name)).record.vocab_size
    if not flags["--vocab-size"] and re.search(r"(^|/)gpt2(-vocab\.json)?$", name):
        result.remark(shown(name), f"it is not here, and is taken to have GPT-2's {_GPT2_IDS:,} ids")
        return _GPT2_IDS
    return flags["--vocab-size"]
