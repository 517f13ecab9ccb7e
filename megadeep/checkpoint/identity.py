"""Identifies the run that a folder belongs to. Each checkpoint and mirror carries its run's id."""

import os
import uuid
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

RUN_FILE, MIRROR_FILE = "run.json", "mirror.json"


def new_id() -> str:
    return uuid.uuid4().hex


def is_same_folder(first: str | Path, second: str | Path) -> bool:
    """Whether two paths lead to the same folder, even through a link or a second mount."""
    both_exist = os.path.isdir(first) and os.path.isdir(second)
    return (
        os.path.samefile(first, second) if both_exist else os.path.realpath(first) == os.path.realpath(second)
    )


class Identity(BaseModel):
    """The content of `run.json`. A moved folder keeps its identity, and a copy becomes a run of its own."""

    model_config = ConfigDict(frozen=True)

    ids: tuple[str, ...] = Field(min_length=1)
    """The run ids of the checkpoints that this run wrote, and may delete. New checkpoints get the last id."""
    inherited: tuple[str, ...] = ()
    """The run ids of checkpoints copied into its new folder. It may resume from them, but not delete them."""
    places: tuple[str, ...] = Field(min_length=1)
    """Every folder that the run has trained in, with the current one last."""
    mirror: str | None = None
    """The URL of the mirror that the run has found to be unused or its own."""

    @classmethod
    def new(cls, place: str | Path, inherited: tuple[str, ...] = ()) -> Self:
        return cls(ids=(new_id(),), inherited=inherited, places=(str(place),))

    @property
    def id(self) -> str:
        return self.ids[-1]

    @property
    def place(self) -> str:
        return self.places[-1]

    def descends_from(self, run_id: str) -> bool:
        return run_id in self.ids or run_id in self.inherited

    def moved_to(self, place: str | Path) -> Self:
        if is_same_folder(place, self.place):
            return self
        return self.model_copy(update={"places": (*self.places, str(place))})

    def copied_to(self, place: str | Path) -> Self:
        """Returns a copied folder's identity. It owns the copied checkpoints, not the original's mirror."""
        return type(self)(ids=(*self.ids, new_id()), inherited=self.inherited, places=(str(place),))
