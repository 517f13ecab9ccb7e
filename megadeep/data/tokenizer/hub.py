"""Fetching files from the Hugging Face Hub."""

from pathlib import Path
from typing import Any

from megadeep.errors import UserError


def download(name: str, patterns: list[str], failure: str, with_progress: bool = False) -> Path:
    """Downloads the matching files and returns their folder. In an error, `failure` follows the name."""
    try:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils import tqdm

        class Silent(tqdm):
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        bar = None if with_progress else Silent
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=bar))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name!r} {failure}: {reason}") from None
