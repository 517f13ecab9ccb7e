"""These tests run on the host's GPUs if it has some, and otherwise on the stand-in's."""

import os
import sys
from contextlib import ExitStack

import pytest
import torch

from megadeep import Callback
from megadeep.cli.main import main
from tests import standin
from tests.ranks import launches, require_gpus, start

GPU = {"run.device": "cuda"}
BF16 = {"train.precision": "bf16"}
BRIEF = {"model.layers": 3, "train.steps": 3, "train.micro_batch": 3, "data.valid_samples": 6}

_OBSTACLE = standin.build.obstacle()
standin_only = pytest.mark.skipif(bool(_OBSTACLE), reason=_OBSTACLE)


class Counted(Callback):
    """Logs under each kind what any rank has asked of its stand-in GPU in a step."""

    def __init__(self, *kinds):
        self.kinds = kinds

    def before_step(self, trainer):
        self.counting = ExitStack()
        self.counts = self.counting.enter_context(standin.counted())

    def on_step(self, trainer, metrics):
        self.counting.close()
        for kind in self.kinds:
            metrics[kind] = sorted(set().union(*trainer.world.all_gather(self.counts[kind])))


def as_launched(folder, ranks, function, *args, device="cuda"):
    """Calls the function as a launcher's ranks would. Returns their statuses, output and errors."""
    require_gpus(ranks)
    logs = [(folder / f"{rank}.out", folder / f"{rank}.err") for rank in range(ranks)]
    processes = [
        start(_rank, each, logs[each.rank], function, args, device=device) for each in launches(ranks)
    ]
    for process in processes:
        process.join(120)
        process.kill()
        process.join()
    out, err = ("".join(path.read_text() for path in paths) for paths in zip(*logs, strict=True))
    return [process.exitcode for process in processes], out, err


def command_on_gpus(folder, ranks, *words):
    return as_launched(folder, ranks, main, [str(word) for word in words])


def _rank(launch, logs, function, args):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    if launch.size > 1:
        os.environ |= {"RANK": str(launch.rank), "LOCAL_RANK": str(launch.rank)}
        os.environ |= {"WORLD_SIZE": str(launch.size), "MASTER_ADDR": launch.address}
        os.environ |= {"MASTER_PORT": str(launch.port)}
    for path, stream in zip(logs, (sys.stdout, sys.stderr), strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), stream.fileno())
    function(*args)
