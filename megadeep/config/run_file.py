"""The `config.yaml` that a run writes into its folder."""

import os

HEADER = "# The settings of this run's latest start. `megadeep train` accepts this file as it is.\n"


def own_folder(path: str, text: str) -> str | None:
    """The run folder whose own config is the file at `path`, which holds `text`; None for any other file."""
    folder, name = os.path.split(os.path.abspath(path))
    is_own = name == "config.yaml" and text.startswith(HEADER.rstrip())
    return folder if is_own and os.path.exists(os.path.join(folder, "events.jsonl")) else None
