"""YAML as people mean it: `1e-3` is a number, `no` and dates are text, a duplicate key is an error."""

import re
from collections.abc import Callable
from typing import Any, ClassVar

import yaml

from megadeep.errors import UserError

MAX_BYTES = 256 * 1024
MAX_VALUES = 50_000  # with every alias expanded
MAX_NESTING = 20

_MERGE = "tag:yaml.org,2002:merge"
_WHOLE_NUMBER = r"(0|[1-9](_?[0-9])*)"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": rf"[-+]?{_WHOLE_NUMBER}",
    "float": rf"[-+]?(({_WHOLE_NUMBER}(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)|\.nan",
    "merge": r"<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(rf"(?:{form})\Z")) for tag, form in _SCALARS.items()]
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self.nesting = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        self.nesting += 1
        if self.nesting > MAX_NESTING:
            raise _problem(f"values are nested more than {MAX_NESTING} deep", self.get_mark())
        node = super().compose_node(parent, index)
        self.nesting -= 1
        return node

    def fetch_flow_collection_start(self, token_class: Any) -> None:
        # The scanner looks ahead through all open brackets, in quadratic time, before a node is composed.
        if self.flow_level > MAX_NESTING:
            raise _problem(f"values are nested more than {MAX_NESTING} deep", self.get_mark())
        super().fetch_flow_collection_start(token_class)


def _spelt(kind: type, construct: Callable[[Any, Any], Any]) -> Callable[[_Loader, yaml.ScalarNode], Any]:
    """A number that remembers its spelling, for when it turns out to name a folder: `1.10` is not `1.1`."""
    spelt_kind = type(kind.__name__, (kind,), {})

    def construct_spelt(loader: _Loader, node: yaml.ScalarNode) -> Any:
        number = spelt_kind(construct(loader, node))
        number.spelling = node.value
        return number

    return construct_spelt


_Loader.add_constructor("tag:yaml.org,2002:int", _spelt(int, _Loader.construct_yaml_int))
_Loader.add_constructor("tag:yaml.org,2002:float", _spelt(float, _Loader.construct_yaml_float))


def _problem(text: str, mark: yaml.Mark) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)


def _survey(root: yaml.Node) -> dict[str, int]:
    """Each dotted key's line. Refuses duplicate keys, and aliases that expand without bound."""
    lines: dict[str, int] = {}
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    values = 1
    while pending:
        path, node = pending.pop()
        children: list[tuple[str, yaml.Node]] = []
        if isinstance(node, yaml.SequenceNode):
            children = [(str(index), item) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            seen: dict[str, int] = {}
            for key, value in node.value:
                if not isinstance(key, yaml.ScalarNode):
                    raise _problem("a key must be plain text", key.start_mark)
                dotted = ".".join((*path, key.value))
                if key.value in seen and key.tag != _MERGE:
                    raise _problem(
                        f"duplicate key {dotted}, first set on line {seen[key.value]}", key.start_mark
                    )
                seen[key.value] = lines[dotted] = key.start_mark.line + 1
                children.append((key.value, value))
        values += len(children)
        if values > MAX_VALUES or len(path) > MAX_NESTING:
            limits = f"{MAX_VALUES:,} values or {MAX_NESTING} levels"
            raise _problem(f"with its aliases expanded, the config exceeds {limits}", node.start_mark)
        pending.extend(((*path, name), child) for name, child in children)
    return lines


def parse(text: str, source: str) -> tuple[Any, dict[str, int]]:
    """The document's value and each dotted key's line. `source` names the text in errors."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = _survey(root)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = error.problem or error.context or "not valid YAML"
        if "'\\t'" in problem:
            problem = "YAML is indented with spaces, not tabs"
        raise UserError(f"{source}, line {mark.line + 1 if mark else 1}: {problem}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise UserError(f"{source}, line {line}: character U+{error.character:04X} is not allowed") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # Such as `!!int ""`.
        raise UserError(f"{source}: a value cannot be read: {str(error)[:200]}") from None


def parse_value(text: str, source: str) -> Any:
    """A value from the command line. Only lists, mappings and quotes are syntax, so `a #1` stays whole."""
    plain_text = not any(re.fullmatch(form, text) for tag, form in _SCALARS.items() if tag != "merge")
    if plain_text and not text.startswith(("[", "{", '"', "'")):
        return text
    return parse(text, source)[0]


def read(path: str) -> tuple[Any, dict[str, int]]:
    """Parse a file in UTF-8, or in UTF-16 with a byte-order mark."""
    try:
        with open(path, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read the config {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise UserError(f"{path} is larger than {MAX_BYTES // 1024} KiB, the limit for a config")
    encoding = "utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
    try:
        return parse(raw.decode(encoding), path)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not valid text; save the file as UTF-8") from None


class _Dumper(yaml.SafeDumper):
    # Quote every text that `parse` would read as something else.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        **yaml.SafeDumper.yaml_implicit_resolvers,
        **_Loader.yaml_implicit_resolvers,
    }


def dump(value: Any) -> str:
    return yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
