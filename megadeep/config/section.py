"""What all config sections share: unknown keys are errors, and paths follow one rule."""

import os
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, TypeAdapter

from megadeep.text import without_credentials


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def is_url(location: str) -> bool:
    """Whether this is a URL. An fsspec chain, such as `simplecache::s3://bucket`, counts as one."""
    return re.match(r"([A-Za-z][\w+.-]*::)*[A-Za-z][\w+.-]*://", location) is not None


def resolve_url(url: str) -> str:
    """A URL is logged and saved, so it must hold no secret."""
    if without_credentials(url) != url:
        raise ValueError("a URL must hold no password and no query; give credentials in the environment")
    if "::" in url.partition("://")[0] or re.search(r"::\w+://", url):
        raise ValueError("a chain of fsspec URLs is not supported; give the store's own URL")
    if not (name := url.rstrip("/")).partition("://")[2]:
        raise ValueError("names no bucket or folder")
    return name


def resolve_path(path: str) -> str:
    """`~` is the home folder; a relative path starts at the folder the command was run in."""
    if "\0" in path:
        raise ValueError("a path cannot hold a zero character")
    if is_url(path):
        raise ValueError("is a URL; mount that storage, or copy it to a disk, and give the path")
    return os.path.abspath(os.path.expanduser(path))


def as_spelt(value: Any) -> Any:
    """A name that YAML took for a number, as the user wrote it."""
    return getattr(value, "spelling", value)


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


def _check_class_name(name: str) -> str:
    if not re.fullmatch(r"(?!\d)\w+(\.(?!\d)\w+)*:(?!\d)\w+(\.(?!\d)\w+)*", name):
        raise ValueError("must be written package.module:Class")
    return name


def one_of_or_own(*built_in: str) -> Callable[[str], str]:
    """A validator for a key that takes a built-in name, or names the user's own code."""

    def check(name: str) -> str:
        if name not in built_in and ":" not in name:
            raise ValueError(f"must be {', '.join(map(repr, built_in))}, or your own as package.module:Name")
        return name if name in built_in else _check_class_name(name)

    return check


def choices(*names: str) -> str:
    """Lists the values that a key accepts, for its description."""
    return " / ".join(f"`{name}`" for name in names)


Integer = Annotated[int, BeforeValidator(_refuse_bool), Field(lt=2**63)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
Decay = Annotated[Number, Field(ge=0, lt=1)]
Positive = Annotated[Integer, Field(gt=0)]
NonNegative = Annotated[Integer, Field(ge=0)]
Text = Annotated[str, BeforeValidator(as_spelt)]
# Any JSON values. They are typed as `Any`, so that a user's class needs no casts.
Options = dict[Text, Annotated[Any, AfterValidator(TypeAdapter(JsonValue).validate_python)]]
ClassName = Annotated[str, AfterValidator(_check_class_name)]
UserPath = Annotated[Text, Field(min_length=1), AfterValidator(resolve_path)]
PathOrUrl = Annotated[
    Text,
    Field(min_length=1),
    AfterValidator(lambda name: (resolve_url if is_url(name) else resolve_path)(name)),
]
