"""What the sampler must know of the phases to come, so that longer samples find unread text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise, takewhile

from megadeep.config.programme import PhasePlan


@dataclass(frozen=True)
class Outlook:
    """The default says that every later length can be cut from the samples of the one before it."""

    longest: int = 0
    """Of the present and the later lengths."""
    trained: int = 0
    """How many samples the run will have trained on when its data settings next change."""
    given_up: int = field(default=0, compare=False)
    """How many its rollbacks had skipped. A further rollback does not make this another outlook."""

    @classmethod
    def of(cls, phases: Sequence[PhasePlan], trained: int = 0, given_up: int = 0) -> "Outlook":
        """`phases` are the present one and all later ones, and the counts are those before them."""
        lengths = [phase.config.data.seq_len for phase in phases]
        if not any(length % following for length, following in pairwise(lengths)):
            return cls()
        alike = takewhile(lambda phase: phase.config.data == phases[0].config.data, phases)
        return cls(max(lengths), trained + sum(phase.samples for phase in alike), given_up)

    @property
    def until(self) -> int:
        """The run is sure to draw the samples before this number."""
        return self.trained + self.given_up
