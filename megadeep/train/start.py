"""From a trainer to its ranks: this process alone, a launcher's rank, or ranks of its own."""

import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol

from megadeep.config.ranks import ranks_to_start
from megadeep.config.whole import Config
from megadeep.data.user_dataset import Dataset
from megadeep.errors import MirrorUnavailable, RunError, UserError
from megadeep.runtime.launch import Launch, launch_from
from megadeep.runtime.session import Session, session
from megadeep.runtime.stopping import StopRequest
from megadeep.runtime.streams import open_closed_streams
from megadeep.runtime.supervisor import supervise
from megadeep.runtime.watchdog import watching_launchers
from megadeep.train.callback import Callback, import_callback, state_of
from megadeep.train.loop import Result
from megadeep.train.resume import plan_resume


class Startable(Protocol):
    """A trainer, as far as starting it goes."""

    callbacks: list[Callback]
    dataset: Dataset | None

    @property
    def config(self) -> Config: ...

    def fit_in(self, session: Session, stop: StopRequest) -> Result: ...


def start(make_trainer: Callable[[], Startable], stop: StopRequest, raises: bool = False) -> Result:
    """Trains here, or on ranks that it starts. Unless it `raises`, a rank's failure ends the process."""
    open_closed_streams()
    if (launch := launch_from(os.environ)) is not None:
        with watching_launchers(stop.ask):
            return run_rank(make_trainer, launch, stop, raises)
    trainer = make_trainer()
    if (ranks := ranks_to_start(trainer.config, lambda config: plan_resume(config).phases)) > 1:
        return _on_own_ranks(trainer, ranks, stop)
    return run_rank(lambda: trainer, Launch(), stop, raises)


def run_rank(
    make_trainer: Callable[[], Startable],
    launch: Launch,
    stop: StopRequest,
    raises: bool = False,
    report: Callable[[str], None] | None = None,
) -> Result:
    """Joins the job and trains. The trainer is made inside the session, so that a mistake is shown once."""
    make_trainer = functools.cache(make_trainer)
    with session(launch, lambda: make_trainer().config.run, raises, report) as joined:
        return make_trainer().fit_in(joined, stop)


def _on_own_ranks(trainer: Startable, ranks: int, stop: StopRequest) -> Result:
    """The ranks get copies of the trainer's arguments, through a folder that only this user can read."""
    config = trainer.config
    with tempfile.TemporaryDirectory(prefix="megadeep-") as scratch:
        folder = Path(scratch)
        _hand_over(trainer, ranks, folder / "arguments")
        status = supervise([scratch], ranks, config.run.device, stop, module=__name__)
        if status or not (folder / "result").exists():
            failure = folder / "failure"
            message = failure.read_text() if failure.exists() else f"a rank exited with status {status}"
            kinds = {kind.exit_status: kind for kind in (UserError, MirrorUnavailable)}
            raise kinds.get(status, RunError)(message)
        result, states = pickle.loads((folder / "result").read_bytes())
    for callback, state in zip(trainer.callbacks, states, strict=True):
        if state:
            callback.load_state_dict(state)
    return Result(*result)


class _ImportablePickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value.__module__ == "__main__":
            raise pickle.PicklingError(f"{value.__qualname__} is defined in the script or notebook itself")
        return NotImplemented


def _hand_over(trainer: Startable, ranks: int, path: Path) -> None:
    config = trainer.config
    try:
        for name in (setting.partition("=")[2] for setting in config.own_code):
            if name.startswith("__main__:"):
                raise pickle.PicklingError(f"{name} is defined in the script or notebook itself")
        with open(path, "wb") as file:
            pickle.dump(sys.path, file)
            _ImportablePickler(file).dump((type(trainer), config, trainer.callbacks, trainer.dataset))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise UserError(
            f"the layout needs {ranks} ranks, which must import the callbacks, the dataset and the "
            f"layers by name, but {error}. Move that to a module of its own, or start the script with "
            f"`torchrun --nproc-per-node {ranks} SCRIPT` or `deepspeed SCRIPT`"
        ) from None
    for name in config.train.callbacks:
        import_callback(name)


def _as_own_rank(folder: Path) -> None:
    stop, launch = StopRequest().listen(), launch_from(os.environ)
    assert launch is not None

    def report(message: str) -> None:
        with open(folder / "failure", "a", errors="backslashreplace") as file:
            file.write(("\n" if file.tell() else "") + message)

    with watching_launchers(stop.ask):
        with open(folder / "arguments", "rb") as file:
            sys.path[:] = pickle.load(file)
            kind, *arguments = pickle.load(file)
        trainer = kind(*arguments)
        result = run_rank(lambda: trainer, launch, stop, report=report)
    if launch.rank == 0:
        (folder / "result").write_bytes(pickle.dumps((tuple(result), list(map(state_of, trainer.callbacks)))))


if __name__ == "__main__":
    _as_own_rank(Path(sys.argv[-1]))
