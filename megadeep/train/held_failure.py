"""An exception in a user's callback or dataset. It is held until all ranks have saved the trained steps."""

import socket
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

from megadeep.errors import ReportedError, RunError, UserError
from megadeep.runtime.session import Session
from megadeep.runtime.step_agreement import StepAgreement


class CutShort(Exception):
    """Ends a hook on all ranks, since a failure that is already held has spoilt what it asked for."""


class HeldFailure:
    """The first such exception of a job. `patience` is how long a failed rank waits for the others."""

    def __init__(self, session: Session, agreement: StepAgreement, patience: float) -> None:
        self._session, self._agreement, self._patience = session, agreement, patience
        self._own: BaseException | None = None
        self._first: ReportedError | None = None  # of any rank
        self._deadline: threading.Timer | None = None

    @property
    def is_agreed(self) -> bool:
        """Whether all ranks know of one."""
        return self._first is not None

    @property
    def is_news(self) -> bool:
        """Whether this rank has one to tell the others of."""
        return self._own is not None and self._first is None

    @contextmanager
    def holding(self) -> Iterator[None]:
        try:
            yield
        except CutShort:
            pass
        except (Exception, SystemExit) as error:
            if getattr(error, "known_to_all_ranks", False):
                raise
            self.hold(error)

    def hold(self, error: BaseException) -> None:
        self._session.console.log(message := str(_described(error, self._session.world.rank)))
        if self._own is None and self._first is None:
            self._own = error
            if (
                self._session.world.size > 1
            ):  # The others may be waiting for it in a collective of the user's.
                self._deadline = threading.Timer(self._patience, self._session.failures.end_job, [message])
                self._deadline.daemon = True
                self._deadline.start()

    @contextmanager
    def reading(self) -> Iterator[Callable[[Exception], None]]:
        """Collective, around an evaluation. It yields what takes the exceptions of this rank's reads."""
        errors: list[Exception] = []
        yield errors.append
        if errors:
            self.hold(errors[0])
        if self._session.world.max([bool(errors)])[0]:
            self.agree()
            raise CutShort

    def agree(self) -> None:
        """Collective, for when no other collective is at hand to carry `is_news`."""
        if self._agreement([self.is_news], [])[0][0]:
            self.share()

    def share(self) -> None:
        """Collective, once all ranks have heard that one of them has news."""
        world = self._session.world
        own = None if self._own is None else _described(self._own, world.rank)
        self._first = next(filter(None, world.all_gather(own)))
        self.close()

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()

    def raise_it(self, saved: Path | None) -> NoReturn:
        """On all ranks. One that had an exception of its own raises that."""
        error = self._own or self._first
        assert error is not None
        if saved and isinstance(error, ReportedError):
            error.args = (f"{error}\nThe steps so far are saved in {saved}",)
        elif saved:
            error.add_note(f"The steps so far are saved in {saved}")
        error.known_to_all_ranks = True  # type: ignore[attr-defined]
        raise error


def _described(error: BaseException, rank: int) -> ReportedError:
    """In a form that can travel to the other ranks."""
    if isinstance(error, ReportedError):
        return (UserError if isinstance(error, UserError) else RunError)(str(error))
    trace = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"rank {rank} on {socket.gethostname()} failed:\n{trace}")
