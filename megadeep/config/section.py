"""What all config sections share: unknown keys are errors, and paths follow one rule."""

import os
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def resolve_path(path: str) -> str:
    """`~` is the home folder; a relative path starts at the folder the command was run in."""
    return os.path.abspath(os.path.expanduser(path))


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


Integer = Annotated[int, BeforeValidator(_refuse_bool), Field(lt=2**63)]
Number = Annotated[float, BeforeValidator(_refuse_bool)]
Positive = Annotated[Integer, Field(gt=0)]
NonNegative = Annotated[Integer, Field(ge=0)]
UserPath = Annotated[str, Field(min_length=1, coerce_numbers_to_str=True), AfterValidator(resolve_path)]
