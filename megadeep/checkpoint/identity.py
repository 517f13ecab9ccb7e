"""Which run a folder belongs to. Each checkpoint carries its run's id, and so does the run's mirror."""

import os
import uuid
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

RUN_FILE, MIRROR_FILE = "run.json", "mirror.json"


def new_id() -> str:
    return uuid.uuid4().hex


def is_same_folder(first: str | Path, second: str | Path) -> bool:
    """Also by another route, such as a link or a second mount."""
    both_exist = os.path.isdir(first) and os.path.isdir(second)
    return (
        os.path.samefile(first, second) if both_exist else os.path.realpath(first) == os.path.realpath(second)
    )


class Identity(BaseModel):
    """The content of `run.json`. A moved folder keeps its identity, and a copy becomes a run of its own."""

    model_config = ConfigDict(frozen=True)

    ids: tuple[str, ...] = Field(min_length=1)
    """Those on the checkpoints that this run wrote, and may therefore delete. New ones get the last."""
    inherited: tuple[str, ...] = ()
    """Those on the checkpoints that were put into its empty folder. It goes on from them, and leaves them."""
    places: tuple[str, ...] = Field(min_length=1)
    """Each folder that it has trained in, the present one last."""
    mirror: str | None = None
    """The mirror that it has found to be free, or its own."""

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
        """The copy's checkpoints are its own. The mirror stays the original's."""
        return type(self)(ids=(*self.ids, new_id()), inherited=self.inherited, places=(str(place),))
