"""The tables of docs/configuration.md, from the config classes: `python -m megadeep.config.reference`."""

import json
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megadeep.config.derived import DERIVED_KEYS
from megadeep.config.experts import ExpertsConfig
from megadeep.config.loading import sections
from megadeep.config.phases import PhaseConfig
from megadeep.config.section import Section, choices


def reference() -> str:
    tables = []
    listed: list[tuple[str, type[Section]]] = [*sections().items(), ("phases", PhaseConfig)]
    listed.insert([name for name, _ in listed].index("model") + 1, ("model.experts", ExpertsConfig))
    for name, section in listed:
        rows = [
            f"| `{key}` | {_default(f'{name}.{key}', field)} | {_meaning(field)} |"
            for key, field in section.model_fields.items()
        ]
        tables.append(
            "\n".join([f"### {name}", "", "| key | default | meaning |", "|---|---|---|", *rows, ""])
        )
    return "\n".join(tables)


def _default(key: str, field: FieldInfo) -> str:
    if key in DERIVED_KEYS:
        return "[derived](#derived-defaults)"
    if key == "run.dir":
        return "`runs/NAME`, for a config `NAME.yaml`"
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return f"`{default if isinstance(default, str) else json.dumps(default)}`"


def _meaning(field: FieldInfo) -> str:
    if get_origin(field.annotation) is not Literal:
        return str(field.description)
    return f"{choices(*get_args(field.annotation))}. {field.description}"


if __name__ == "__main__":
    print(reference(), end="")
