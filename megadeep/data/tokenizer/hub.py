"""Fetching files from the Hugging Face Hub."""

from pathlib import Path

from megadeep.errors import UserError


def download(name: str, patterns: list[str], failure: str) -> Path:
    """The cache's folder with the repository's files that match. `failure` follows the name in an error."""
    try:
        from huggingface_hub import snapshot_download

        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client raises its HTTP library's errors as well as its own.
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{name!r} {failure}: {reason}") from None
