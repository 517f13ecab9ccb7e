"""The tables of docs/migrating.md. `python -m megadeep.migrate.reference` prints them."""

from collections.abc import Iterable

from megadeep.migrate.ds_config import table as deepspeed
from megadeep.migrate.megatron import table as megatron


def reference() -> str:
    flags = [
        _table(
            [group, "default", "megadeep"],
            ([_names(row.names), _default(row), _meaning(row)] for row in rows),
        )
        for group, rows in megatron.TRANSLATED.items()
    ]
    refused = ([_names(row.names), _default(row), row.text] for row in megatron.REFUSED)
    parts = [
        "## Megatron-LM's flags",
        "The defaults are Megatron-LM's. Flags that only Megatron-DeepSpeed has are included.",
        *flags,
        "### Flags that are refused",
        _table(["flag", "default", "what megadeep does"], refused),
        "### Flags that have no effect",
        _table(["why", "flags"], ([reason, _names(names)] for reason, names in megatron.NO_EFFECT.items())),
        "## DeepSpeed's keys",
        _table(["key", "megadeep"], ([_names(names), text] for names, text in deepspeed.TRANSLATED.items())),
        "### Keys that are refused",
        "They pass if they are false, or in a section whose `enabled` is false.",
        _table(
            ["key", "what megadeep does"],
            ([_names(names), text] for names, text in deepspeed.REFUSED.items()),
        ),
        "### Keys that have no effect",
        _table(["why", "keys"], ([reason, _names(names)] for reason, names in deepspeed.NO_EFFECT.items())),
    ]
    return "\n\n".join(parts) + "\n"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _names(names: str) -> str:
    return ", ".join(f"`{name.removesuffix('=')}`" for name in names.split())


def _default(row: megatron.Flag) -> str:
    return "" if row.default is None else f"`{row.default}`"


def _meaning(row: megatron.Flag) -> str:
    return row.text or f"`{row.key}`"


if __name__ == "__main__":
    print(reference(), end="")
