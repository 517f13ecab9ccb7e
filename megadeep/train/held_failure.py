"""Delays an exception from a user's callback or dataset until all ranks have saved a checkpoint."""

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
    """Ends a hook on all ranks, because an exception that is already held has made its request fail."""


class HeldFailure:
    """Holds a job's first exception from user code, and tells the other ranks about it.

    `patience` is how many seconds a failed rank waits for the others before it ends the job.
    """

    def __init__(self, session: Session, agreement: StepAgreement, patience: float) -> None:
        self._session, self._agreement, self._patience = session, agreement, patience
        self._own: BaseException | None = None
        self._first: ReportedError | None = None  # the job's first failure, once it is shared
        self._deadline: threading.Timer | None = None

    @property
    def is_agreed(self) -> bool:
        """Whether all ranks know that user code has failed."""
        return self._first is not None

    @property
    def is_news(self) -> bool:
        """Whether this rank holds an exception that the other ranks have not heard of."""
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
            # The other ranks may be waiting for this one in a collective of the user's.
            if self._session.world.size > 1:
                self._deadline = threading.Timer(self._patience, self._session.failures.end_job, [message])
                self._deadline.daemon = True
                self._deadline.start()

    @contextmanager
    def reading(self) -> Iterator[Callable[[Exception], None]]:
        """Wraps an evaluation, and ends it on all ranks if any rank could not read its data. Collective.

        It yields a function to which this rank passes the exceptions that its reads raise.
        """
        errors: list[Exception] = []
        yield errors.append
        if errors:
            self.hold(errors[0])
        if self._session.world.max([bool(errors)])[0]:
            self.agree()
            raise CutShort

    def agree(self) -> None:
        """Asks whether any rank holds a new exception, and shares it if so. Collective.

        After a step this is not needed, because the step's own collective carries `is_news`.
        """
        if self._agreement([self.is_news], [])[0][0]:
            self.share()

    def share(self) -> None:
        """Sends the first held exception to all ranks, once they know that there is one. Collective."""
        world = self._session.world
        own = None if self._own is None else _described(self._own, world.rank)
        self._first = next(filter(None, world.all_gather(own)))
        self.close()

    def close(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()

    def raise_it(self, saved: Path | None) -> NoReturn:
        """Raises the held exception. A rank that failed raises its own, and the others raise a copy."""
        error = self._own or self._first
        assert error is not None
        if saved and isinstance(error, ReportedError):
            error.args = (f"{error}\nThe steps so far are saved in {saved}",)
        elif saved:
            error.add_note(f"The steps so far are saved in {saved}")
        error.known_to_all_ranks = True  # type: ignore[attr-defined]
        raise error


def _described(error: BaseException, rank: int) -> ReportedError:
    """Converts an exception to one that can be pickled and sent to the other ranks."""
    if isinstance(error, ReportedError):
        return (UserError if isinstance(error, UserError) else RunError)(str(error))
    trace = "".join(traceback.format_exception(error)).rstrip()
    return RunError(f"rank {rank} on {socket.gethostname()} failed:\n{trace}")
