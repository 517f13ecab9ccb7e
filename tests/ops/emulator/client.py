"""Builds the CUDA sources for the CPU under the sanitizers, and stands in for the extension's kernels."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from megadeep.ops.launch import DTYPE_CODES

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
ITEM_SIZES = {code: (stream.itemsize, branch.itemsize) for (stream, branch), code in DTYPE_CODES.items()}


class EmulatorStopped(Exception):
    """Carries the report of a sanitizer or of the scheduler."""


def build_server(csrc, folder):
    if shutil.which("g++") is None:
        pytest.skip("the CUDA emulator needs g++")
    compiler = ["g++", "-std=c++17", "-fcf-protection=none", f"-I{HERE}", f"-I{csrc}"]
    scheduler, server = folder / "scheduler.o", folder / "server"
    subprocess.run([*compiler, "-O2", "-c", HERE / "scheduler.cpp", "-o", scheduler], check=True)
    # The kernels read floats through uint4, as CUDA allows.
    sources = ["-fno-strict-aliasing", HERE / "server.cpp", "-x", "c++", csrc / "cuda/kernels.cu"]
    subprocess.run([*compiler, "-D__CUDACC__", *SANITIZERS, scheduler, *sources, "-o", server], check=True)
    return server


class EmulatedKernels:
    def __init__(self, command, **environment):
        self._report = tempfile.TemporaryFile()  # noqa: SIM115 - closed by close()
        # The leak checker needs ptrace, which containers often forbid; fake stacks do not suit fibers.
        options = {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}
        self._server = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._report,
            env=os.environ | options | environment,
        )

    def close(self):
        self._server.kill()
        with contextlib.suppress(BrokenPipeError):
            self._server.communicate()
        self._report.close()

    def forward(self, problem, addresses, threads):
        stream, branch, parameter, stats = _byte_counts(problem)
        inputs, outputs = [stream, branch, parameter, parameter, parameter], [stream, branch, stream, stats]
        self._request("forward", problem, addresses, inputs, outputs)

    def backward(self, problem, addresses, threads):
        stream, branch, parameter, stats = _byte_counts(problem)
        inputs, outputs = [stream, branch, stream, stats, parameter], [stream, branch, *[parameter] * 3]
        self._request("backward", problem, addresses, inputs, outputs)

    def _request(self, direction, problem, addresses, input_sizes, output_sizes):
        rows, row_keys = problem[0], problem[7]
        roles = ["input"] * (1 + len(input_sizes)) + ["output"] * len(output_sizes)
        sizes = [8 * rows, *input_sizes, *output_sizes]
        buffers = list(zip(roles, [row_keys, *addresses], sizes, strict=True))

        send = self._server.stdin.write
        fields = (int(field) if isinstance(field, bool) else field for field in problem)
        send(f"{direction} {' '.join(map(str, fields))}\n".encode())
        for role, address, size in buffers:
            send(f"{role if address else 'absent'} {size} {address % 16}\n".encode())
            if address and role == "input":
                send(ctypes.string_at(address, size))
        self._server.stdin.flush()

        for role, address, size in buffers:
            if address and role == "output":
                ctypes.memmove(address, self._receive(size), size)

    def _receive(self, size):
        answer = self._server.stdout.read(size)
        if len(answer) < size:
            self._server.wait()
            self._report.seek(0)
            raise EmulatorStopped(self._report.read().decode())
        return answer


def _byte_counts(problem):
    rows, width, dtypes = problem[:3]
    stream, branch = ITEM_SIZES[dtypes]
    return rows * width * stream, rows * width * branch, 4 * width, 8 * rows
