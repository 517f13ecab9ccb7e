"""Passes an imported model's settings on to its export, except for those that the run decides."""

import re
from typing import Any

from megadeep.checkpoint.manifest import Imported
from megadeep.model.spec import ModelSpec

Json = dict[str, Any]

_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# Other spellings of what an export writes itself, and the names of files and code that it does not have.
_OUTDATED = re.compile(
    r"_.*|.*_(file|files|path)|auto_map|megadeep|transformers_(version|weights)|torch_dtype|rope_(scaling|parameters)"
    r"|original_max_position_embeddings|layer_types|max_window_layers|(use_)?sliding_window"
    r"|num_(local_)?experts"
    r"|added_tokens_decoder|chat_template|is_local|local_files_only|.*_token(?<!add_bos_token)(?<!add_eos_token)"
)
_LOCAL_PATH = re.compile(r"(/[\w.-]+/|~/|\.\.?/|[A-Za-z]:\\)[\w.]")


def carried_files(config: Json, generation_config: Json, tokenizer_config: Json) -> Imported:
    """Selects the source's settings that checkpoints keep.

    If there is no generation_config.json, `transformers` generates with the token ids in config.json.
    """
    generation = generation_config or {key: config[key] for key in _TOKEN_IDS if key in config}
    return Imported(
        config=_kept(config), generation_config=_kept(generation), tokenizer_config=_kept(tokenizer_config)
    )


def carried_config(ours: Json, imported: Imported, spec: ModelSpec) -> Json:
    theirs = imported.config
    was, now = (
        "mistral" if each.get("model_type") == "ministral" else each.get("model_type")
        for each in (theirs, ours)
    )
    # A run has this key only if it was imported without its window, and with a context no longer than that.
    window = theirs.get("sliding_window")
    if (
        (was, now) == ("mistral", "llama")
        and not spec.config.bias
        and spec.context <= (window or spec.context)
    ):
        ours = {key: value for key, value in ours.items() if not key.endswith("_bias")}
        longest = max(spec.context, theirs.get("max_position_embeddings", 0))
        ours |= {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}
        ours |= {"max_position_embeddings": longest, "sliding_window": window}
        now = "mistral"
    same_class = theirs if was == now else {}
    return same_class | ours | {key: theirs[key] for key in _TOKEN_IDS if key in theirs}


def carried_generation(imported: Imported, stop_ids: list[int], spec: ModelSpec) -> Json:
    theirs = dict(imported.generation_config)
    if theirs.get("max_length", -1) == imported.config.get("max_position_embeddings"):  # It may have grown.
        theirs["max_length"] = max(theirs["max_length"], spec.context)
    return theirs | {"eos_token_id": stop_ids[0] if len(stop_ids) == 1 else stop_ids or None}


def carried_tokenizer(ours: Json, imported: Imported) -> Json:
    """Merges our tokenizer settings into the source's.

    The source's class has defaults of its own, so only our settings that affected training are added.
    """
    theirs = imported.tokenizer_config
    of_training = "_token", "chat_template", "split_special_tokens"
    own = {key: value for key, value in ours.items() if key.endswith(of_training)}
    if isinstance(longest := theirs.get("model_max_length"), int):
        own["model_max_length"] = max(longest, ours["model_max_length"])
    return (theirs if "tokenizer_class" in theirs else ours | theirs) | own


def _kept(settings: Json) -> Json:
    return {
        key: value for key, value in settings.items() if not (_OUTDATED.fullmatch(key) or _has_path(value))
    }


def _has_path(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_path, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_LOCAL_PATH.match(value))
