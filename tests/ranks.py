"""Real ranks for tests. They start fast, as forks of a server that has imported torch and DeepSpeed."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch

from megadeep.runtime.launch import Launch
from megadeep.runtime.process_group import join_world
from megadeep.runtime.supervisor import free_port

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["tests.preload"])


def launches(count):
    port = free_port()
    return [Launch(rank, count, rank, count, "127.0.0.1", port) for rank in range(count)]


def start(function, *args):
    process = _CONTEXT.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def on_ranks(count, function, *args, device="cpu", timeout=240):
    """Each rank's result of `function(world, *args)`. The first exception on a rank is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        begin = start if device == "cpu" else _start_fresh
        processes = [begin(_rank, launch, device, Path(folder), function, args) for launch in launches(count)]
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


def _start_fresh(function, *args):
    """The fork server's DeepSpeed has chosen the CPU."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=args, daemon=True)
    process.start()
    return process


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
