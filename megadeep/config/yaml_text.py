"""YAML 1.2 within fixed limits, with each key's line. Dates and numbers with a leading zero stay text."""

import io
import re
from typing import Any

from ruamel.yaml import YAML, MappingNode, SafeConstructor, SafeRepresenter, ScalarNode, SequenceNode
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from megadeep.errors import UserError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # with every alias expanded
MAX_NESTING = 20
_TAG = "tag:yaml.org,2002:"
_SPELT = {kind: type(kind.__name__, (kind,), {}) for kind in (int, float)}


def _number(constructor: SafeConstructor, node: ScalarNode) -> Any:
    """Parses a number and keeps its spelling, in case it names a folder: `1.10` is not `1.1`."""
    if re.match(r"[-+]?(0[0-9box]|0?_)", node.value):
        return node.value
    value = SafeConstructor.yaml_constructors[node.tag](constructor, node)
    number = _SPELT[type(value)](value)
    number.spelling = node.value
    return number


class _Constructor(SafeConstructor):
    yaml_constructors = SafeConstructor.yaml_constructors | {
        **dict.fromkeys((f"{_TAG}int", f"{_TAG}float"), _number),
        **dict.fromkeys((f"{_TAG}timestamp", f"{_TAG}value"), SafeConstructor.construct_yaml_str),
    }


class _Representer(SafeRepresenter):
    yaml_representers = SafeRepresenter.yaml_representers | {  # YAML 1.1 readers take `1e-08` for text.
        float: lambda self, x: self.represent_scalar(f"{_TAG}float", re.sub(r"^(-?\d)e", r"\1.0e", repr(x)))
    }


def _yaml() -> Any:
    yaml: Any = YAML(typ="safe", pure=True)
    yaml.Constructor, yaml.Representer = _Constructor, _Representer
    yaml.default_flow_style, yaml.sort_base_mapping_type_on_output, yaml.width = False, False, MAX_BYTES
    return yaml


def _lines(root: Any) -> dict[str, int]:
    """Each dotted key's line. Refuses duplicate keys, and aliases that expand without bound."""
    lines: dict[str, int] = {}
    found: list[tuple[tuple[str, ...], Any]] = [((), root)]
    for path, node in found:
        if len(found) > MAX_VALUES or len(path) > MAX_NESTING:
            limits = f"has over {MAX_VALUES:,} values or is nested more than {MAX_NESTING} deep"
            raise MarkedYAMLError(f"with its aliases expanded, the config {limits}", node.start_mark)
        if isinstance(node, SequenceNode):
            found += [((*path, str(index)), item) for index, item in enumerate(node.value)]
        seen: dict[str, int] = {}
        for key, value in node.value if isinstance(node, MappingNode) else ():
            if not isinstance(key, ScalarNode):
                raise MarkedYAMLError("a key must be plain text", key.start_mark)
            dotted = ".".join((*path, key.value))
            if first := seen.get(key.value):
                raise MarkedYAMLError(f"duplicate key {dotted}, first set on line {first}", key.start_mark)
            seen[key.value] = lines[dotted] = key.start_mark.line + 1
            found.append(((*path, key.value), value))
    return lines


def parse(text: str, source: str) -> tuple[Any, dict[str, int]]:
    """The document's value and each dotted key's line. `source` names the text in errors."""
    yaml = _yaml()
    try:
        lines = _lines(root := yaml.compose(text))
        return root and yaml.constructor.construct_document(root), lines
    except MarkedYAMLError as error:
        mark, problem = error.problem_mark or error.context_mark, error.problem or error.context
        problem = "YAML is indented with spaces, not tabs" if "'\\t'" in problem else problem
        raise UserError(f"{source}, line {mark.line + 1}: {problem}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: character U+{error.character:04X} is not allowed") from None
    except RecursionError:
        raise UserError(f"{source}: values are nested more than {MAX_NESTING} deep") from None
    except (ValueError, LookupError, TypeError, OverflowError, AssertionError) as error:  # As from `!!int x`.
        raise UserError(f"{source}: a value cannot be read: {str(error)[:200]}") from None


def parse_value(text: str, source: str) -> Any:
    """A value from the command line. Only lists, mappings and quotes are syntax, so `a #1` stays whole."""
    kind = str(_yaml().resolver.resolve(ScalarNode, text, (True, False))).removeprefix(_TAG)
    is_yaml = kind in ("null", "bool", "int", "float") or text.startswith(("[", "{", '"', "'"))
    return parse(text, source)[0] if is_yaml else text


def dump(value: Any) -> str:
    _yaml().dump(value, text := io.StringIO())
    return text.getvalue()
