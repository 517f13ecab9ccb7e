"""Makes docs/api.md from the docstrings: `python -m megadeep.cli.api_reference > docs/api.md`."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

_PACKAGES = ("megadeep", "megadeep.nn", "megadeep.ops")
_INTERNAL = ("extra_repr", "fit_in")
_OPENING = """# API reference

This page lists the names that a program may rely on. It is made from the docstrings, which `help` shows too:

```sh
python -c "import megadeep; help(megadeep.Rule)"
```

[Trying an idea](ideas.md) and [Training from Python](python.md) show them in use.
"""


def public_objects() -> Iterator[tuple[str, Any]]:
    """Each exported class and function by its whole name, and after a class the members that it defines."""
    for package in map(import_module, _PACKAGES):
        for name in package.__all__:
            if callable(found := getattr(package, name)):
                yield f"{package.__name__}.{name}", found
                members = vars(found).items() if inspect.isclass(found) else ()
                for member, value in members:
                    is_described = inspect.isroutine(value) or isinstance(value, property)
                    if is_described and not member.startswith("_") and member not in _INTERNAL:
                        yield f"{name}.{member}", getattr(found, member)


def reference() -> str:
    parts = [_OPENING]
    for name, found in public_objects():
        level = "##" if name.startswith(_PACKAGES) else "###"
        parts.append(f"{level} `{name}{_arguments(found)}`\n\n{_markdown(found.__doc__)}\n")
    return "\n".join(parts)


def _arguments(found: Any) -> str:
    """Their names and defaults. Annotations would make the headings too long."""
    function = vars(found).get("__init__") or vars(found).get("__new__") if inspect.isclass(found) else found
    if not inspect.isroutine(function):
        return ""
    parameters = list(inspect.signature(function).parameters.values())
    kept = [each.replace(annotation=each.empty) for each in parameters if each.name not in ("self", "_cls")]
    return str(inspect.Signature(kept))


def _markdown(docstring: str) -> str:
    """A docstring's list of attributes or arguments becomes a Markdown list."""
    text, _, attributes = (
        inspect.cleandoc(docstring).replace("\nArgs:\n", "\nAttributes:\n").partition("\nAttributes:\n")
    )
    items = re.sub(r"(?m)^ {8}", "  ", re.sub(r"(?m)^ {4}(\w+):", r"- `\1`:", attributes))
    return f"{text}\n{items}".strip()


if __name__ == "__main__":
    print(reference(), end="")
