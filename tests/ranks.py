"""Real ranks for tests. They start fast, as forks of a server that has imported torch and DeepSpeed."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import pytest
import torch

from benchmarks.ports import free_port
from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world
from tests import standin

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])
_STANDIN_SERVER = forkserver.ForkServer()  # a second one, as torch and DeepSpeed choose devices when imported
_STANDIN_SERVER.set_forkserver_preload(["tests.standin.preload"])


def launches(count):
    port = free_port()
    return [Launch(rank, count, rank, count, "127.0.0.1", port) for rank in range(count)]


def has_real_gpus():
    return torch.cuda.is_available() and not standin.is_active()


def require_gpus(count):
    """Skips the test unless there are that many, real or stand-in."""
    if has_real_gpus():
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} GPUs, and this host has {torch.cuda.device_count()}")
    elif reason := standin.build.obstacle():
        pytest.skip(reason)


def start(function, *args, device="cpu"):
    """A process that runs the function. With "cuda", it has the real GPUs, or else the stand-in's."""
    if device == "cpu":
        return _started(_CONTEXT, function, args)
    if has_real_gpus():  # CUDA does not survive a fork.
        return _started(multiprocessing.get_context("spawn"), function, args)
    require_gpus(1)
    standin.build.built()
    with mock.patch.object(forkserver, "connect_to_new_process", _STANDIN_SERVER.connect_to_new_process):
        return _started(_CONTEXT, _on_standin, (_standin_variables(), function, args))


def on_ranks(count, function, *args, device="cpu", timeout=240):
    """Each rank's result of `function(world, *args)`. The first exception on a rank is raised here."""
    if device == "cuda":
        require_gpus(count)
    with tempfile.TemporaryDirectory() as folder:
        work = device, Path(folder), function, args
        processes = [start(_rank, launch, *work, device=device) for launch in launches(count)]
        deadline, running = time.monotonic() + timeout, processes
        try:
            while running and not any(process.exitcode for process in processes):
                assert wait([p.sentinel for p in running], deadline - time.monotonic()), "the ranks hang"
                running = [process for process in processes if process.is_alive()]
        finally:
            for process in processes:
                process.kill()
                process.join()
        if (failure := Path(folder, "failure")).exists():
            error, trace = pickle.loads(failure.read_bytes())
            error.add_note(trace)
            raise error
        assert [process.exitcode for process in processes] == [0] * count
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


def _started(context, function, args):
    process = context.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def _standin_variables():
    return {name: value for name, value in os.environ.items() if name.startswith("STANDIN_")}


def _on_standin(variables, function, args):
    """A fork has its server's environment, which is that of some earlier test."""
    assert standin.is_active(), "tests.standin.preload failed to import"
    for name in _standin_variables():
        del os.environ[name]
    os.environ.update(variables)
    function(*args)


def _rank(launch, device, folder, function, args):
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    try:
        world = join_world(launch, torch.device(device, launch.rank if device == "cuda" else None))
        (folder / str(launch.rank)).write_bytes(pickle.dumps(function(world, *args)))
        world.barrier()
    except BaseException as error:
        scratch = folder / f"failure-{launch.rank}"
        scratch.write_bytes(pickle.dumps((error, traceback.format_exc())))
        if not (folder / "failure").exists():
            scratch.rename(folder / "failure")
        os._exit(1)
    os._exit(0)
