"""Builds the CUDA sources for the CPU under the sanitizers, and stands in for the extension's kernels."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
INPUT_COUNT = 6  # in either direction; the outputs follow


class EmulatorStopped(Exception):
    """Carries the report of a sanitizer or of the scheduler."""


def build_server(csrc, folder):
    if shutil.which("g++") is None:
        pytest.skip("the CUDA emulator needs g++")
    compiler = ["g++", "-std=c++17", "-fcf-protection=none", f"-I{HERE}", f"-I{csrc}"]
    scheduler, server = folder / "scheduler.o", folder / "server"
    subprocess.run([*compiler, "-O2", "-c", HERE / "scheduler.cpp", "-o", scheduler], check=True)
    # The kernels read floats through uint4, as CUDA allows.
    sources = ["-fno-strict-aliasing", HERE / "server.cpp", "-x", "c++", *(csrc / "cuda").glob("*.cu")]
    subprocess.run([*compiler, "-D__CUDACC__", *SANITIZERS, scheduler, *sources, "-o", server], check=True)
    return server


def _end_of(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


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

    def forward(self, problem, tensors, threads):
        self._request("forward", problem, tensors[:INPUT_COUNT], tensors[INPUT_COUNT:])

    def backward(self, problem, tensors, threads):
        self._request("backward", problem, tensors[:INPUT_COUNT], tensors[INPUT_COUNT:])

    def activation(self, numbers, tensors, threads):
        self._request_shared("activation", numbers, tensors, "ioioao")

    def affine(self, numbers, tensors, threads):
        self._request_shared("affine", numbers, tensors, "iiio")

    def fp8_activation(self, numbers, tensors, threads):
        self._request_shared("fp8_activation", numbers, tensors, "ioioaooo")

    def fp8_cast(self, numbers, tensors, threads):
        self._request_shared("fp8_cast", numbers, tensors, "iioo")

    def rotary(self, numbers, tensors, threads):
        self._request_shared("rotary", numbers, tensors, "iiiiioao")

    def cross_entropy(self, numbers, tensors, threads):
        self._request_shared("cross_entropy", numbers, tensors, ["iio--", "-iioo", "ai-ii"][numbers[2]])

    def streams_forward(self, numbers, tensors, threads):
        self._request_shared("streams_forward", numbers, tensors, "iiii" + 2 * "iiioo" + "ooo")

    def streams_backward(self, numbers, tensors, threads):
        self._request_shared("streams_backward", numbers, tensors, 24 * "i" + "oo" + 7 * "a")

    def route(self, numbers, tensors, threads):
        self._request_shared("route", numbers, tensors, "iiiaooooo")

    def logits_gradient(self, numbers, tensors, threads):
        self._request_shared("logits_gradient", numbers, tensors, "iiiio")

    def scatter(self, numbers, tensors, threads):
        self._request_shared("scatter", numbers, tensors, "iio")

    def gather(self, numbers, tensors, threads):
        self._request_shared("gather", numbers, tensors, "iiiio")

    def gather_gradients(self, numbers, tensors, threads):
        self._request_shared("gather_gradients", numbers, tensors, "iiiioo")

    def add_used(self, numbers, tensors, threads):
        self._request_shared("add_used", numbers, tensors, "iia")

    def _request_shared(self, kernel, numbers, tensors, uses):
        """Each tensor is an input, an output or added to. Those in one storage share a buffer."""
        sharing, tensors = {}, [each if each is not None and each.numel() else None for each in tensors]
        for tensor, use in zip(tensors, uses, strict=True):
            if tensor is not None:
                sharing.setdefault(tensor.untyped_storage().data_ptr(), []).append((tensor, use))
        self._write(kernel, *numbers, len(sharing))
        starts, written = {}, []
        for storage, members in sharing.items():
            start = starts[storage] = min(tensor.data_ptr() for tensor, _ in members)
            size = max(_end_of(tensor) for tensor, _ in members) - start
            role = {"i": "input", "o": "output"}.get("".join({use for _, use in members}), "both")
            self._send_bytes(role, start, size)
            written += [(start, size)] * (role != "input")
        for tensor in tensors:
            storage = tensor is not None and tensor.untyped_storage().data_ptr()
            self._write(
                *(list(starts).index(storage), tensor.data_ptr() - starts[storage]) if storage else (-1, 0)
            )
        self._server.stdin.flush()
        for start, size in written:
            ctypes.memmove(start, self._receive(size), size)

    def _write(self, *words):
        line = " ".join(str(int(word) if isinstance(word, bool) else word) for word in words)
        self._server.stdin.write(f"{line}\n".encode())

    def _request(self, direction, problem, inputs, outputs):
        self._write(direction, *problem)
        roles = ["input"] * len(inputs) + ["output"] * len(outputs)
        if direction == "backward" and problem[-1]:
            roles[-5:-2] = ["both"] * 3  # the parameters' gradients
        for role, tensor in zip(roles, (*inputs, *outputs), strict=True):
            self._send(role, tensor)
        self._server.stdin.flush()
        for tensor in outputs:
            if tensor is not None:
                ctypes.memmove(tensor.data_ptr(), self._receive(tensor.nbytes), tensor.nbytes)

    def _send(self, role, tensor):
        if tensor is None:
            self._write("absent", 0, 0)
        else:
            self._send_bytes(role, tensor.data_ptr(), tensor.nbytes)

    def _send_bytes(self, role, start, size):
        self._write(role, size, start % 16)
        if role != "output":
            self._server.stdin.write(ctypes.string_at(start, size))

    def _receive(self, size):
        answer = self._server.stdout.read(size)
        if len(answer) < size:
            self._server.wait()
            self._report.seek(0)
            raise EmulatorStopped(self._report.read().decode())
        return answer
