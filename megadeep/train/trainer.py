"""`megadeep.Trainer`."""

import gc
from collections.abc import Iterable

from megadeep.config.whole import Config
from megadeep.data.user_dataset import Dataset
from megadeep.ops.compat import torch_defaults
from megadeep.runtime.session import Session
from megadeep.runtime.stopping import StopRequest
from megadeep.train.callback import Callback, States
from megadeep.train.loop import Result, train
from megadeep.train.start import start
from megadeep.train.view import TrainerView


class Trainer(TrainerView):
    """Trains a model from Python, as `megadeep train` does from the command line.

    If `config.run.dir` holds a checkpoint, the run resumes from the newest complete one. A trainer has all
    members of `TrainerView`, for its callbacks to use.

    Args:
        config: The settings, from `megadeep.load_config`.
        callbacks: Instances of `Callback`. They run after those that `train.callbacks` names.
        dataset: Replaces `data.train`. It is anything with `len()` whose items are `data.seq_len` + 1 token
            ids.
    """

    def __init__(
        self, config: Config, callbacks: Iterable[Callback] = (), dataset: Dataset | None = None
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must come from megadeep.load_config, not be a {type(config).__name__}")
        super().__init__(config)
        self.callbacks, self.dataset = list(callbacks), dataset
        self._first_states: States = {}
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise TypeError(f"callbacks must be instances of megadeep.Callback, but one is {callback!r}")

    def fit(self) -> Result:
        """Trains until the run is done or stopped.

        Under a launcher, every rank calls it. Otherwise it starts the ranks that the layout needs. It raises
        `UserError` for a mistake in the input, and `RunError` if the run fails.

        The result has the last `step`, its `checkpoint` folder, its line of `metrics`, and a `stop_reason`,
        which is None if all steps are trained.
        """
        self._latest = None
        gc.collect()  # An earlier trainer is full of cycles, and may still hold the GPU's memory.
        with StopRequest().listening() as stop, torch_defaults():
            return start(lambda: self, stop, raises=True)

    def fit_in(self, session: Session, stop: StopRequest) -> Result:
        """Does the work of `fit` on a rank that has joined its job. Only megadeep itself calls it."""
        return train(self, self._given, self.callbacks, self.dataset, self._first_states, session, stop)
