"""Callbacks for the runs of a sweep."""

import os
import time

from megadeep import Callback


class Dawdles(Callback):
    """Leaves a test the time to interrupt the run."""

    def on_step(self, trainer, metrics):
        time.sleep(float(os.environ.get("PAUSE", 0)))


class NotesItsShare(Callback):
    def on_start(self, trainer):
        trainer.event("share", gpus=os.environ["CUDA_VISIBLE_DEVICES"], cores=sorted(os.sched_getaffinity(0)))
