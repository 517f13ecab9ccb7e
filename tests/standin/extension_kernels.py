"""megadeep's CUDA kernels, played by its CPU kernels. tests/ops/emulator runs the CUDA source itself."""

import torch

from tests.standin import graphs, hollow, machine
from tests.standin.operators import require_one_gpu

# The places of the tensors that each kernel writes: the pointers in its struct that are not const.
_WRITTEN = {
    "forward": range(6, 12),
    "backward": range(6, 13),
    "activation": (1, 3, 4, 5),
    "fp8_activation": (1, *range(3, 8)),
    "fp8_cast": (2, 3),
    "rotary": (5, 6, 7),
    "affine": (3,),
    "cross_entropy": (0, 2, 3, 4),
    "streams_forward": (7, 8, *range(12, 17)),
    "streams_backward": range(24, 33),
    "route": range(3, 9),
    "logits_gradient": (4,),
    "scatter": (2,),
    "gather": (4,),
    "gather_gradients": (4, 5),
    "add_used": (2,),
}


def _bytes(*tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor is not None)


def install(extension):
    class CudaKernels:
        def __init__(self, index):
            self._device = torch.device("cuda", index)
            self._kernels = extension.CpuKernels(extension.instruction_sets()[0])

        def workspace_floats(self, rows, width):
            return width

        def forward(self, problem, tensors, stream):
            self._launch("forward", problem, tensors, stream, traced_as="norm_forward")

        def backward(self, problem, tensors, workspace, stream):
            self._launch("backward", problem, tensors, stream, traced_as="norm_backward")

        def activation(self, numbers, tensors, stream):
            self._launch("activation", numbers, tensors, stream, moved=_bytes(*tensors[:-2], tensors[-1]))
            self._add_to_bias(*tensors[-2:], stream)

        def affine(self, numbers, tensors, stream):
            self._launch("affine", numbers, tensors, stream)

        def fp8_activation(self, numbers, tensors, stream):
            *rows, total, partials, values, scales = tensors
            moved = _bytes(*rows, partials, values, scales)
            self._launch("fp8_activation", numbers, tensors, stream, moved=moved)
            self._add_to_bias(total, partials, stream)

        def fp8_cast(self, numbers, tensors, stream):
            """It reads only its matrices, and those twice if it transposes them."""
            *_, values, scales = tensors
            moved = values.numel() * (5 if numbers[3] else 3) + scales.nbytes
            self._launch("fp8_cast", numbers, tensors, stream, moved=moved)

        def rotary(self, numbers, tensors, stream):
            """It writes as much of the packed rows as it reads of its sources."""
            q, k, v, cos, sin, _, total, partials = tensors
            self._launch(
                "rotary", numbers, tensors, stream, moved=_bytes(q, k, v, q, k, v, cos, sin, partials)
            )
            self._add_to_bias(total, partials, stream)

        def cross_entropy(self, numbers, tensors, stream):
            """Its last step reads the logits and writes them. Every row is taken to count."""
            rewritten = tensors[0] if numbers[2] == 2 else None
            self._launch("cross_entropy", numbers, tensors, stream, moved=_bytes(*tensors, rewritten))

        def streams_workspace_floats(self, rows, streams, width):
            return width

        def streams_forward(self, numbers, tensors, workspace, stream):
            self._launch("streams_forward", numbers, tensors, stream, traced_as="streams_norm_forward")

        def streams_backward(self, numbers, tensors, workspace, stream):
            self._launch("streams_backward", numbers, tensors, stream, traced_as="streams_norm_backward")

        def route(self, numbers, tensors, stream):
            *chosen_from, experts, gates, places, ends, counts = tensors
            moved = _bytes(*chosen_from, experts, gates, places, counts)
            self._launch("route", numbers, tensors, stream, moved=moved)
            self._follow_up("count_rows", (counts, counts), stream)
            self._follow_up("place_rows", (experts, counts, places, places, ends), stream)

        def logits_gradient(self, numbers, tensors, stream):
            self._launch("logits_gradient", numbers, tensors, stream)

        def scatter(self, numbers, tensors, stream):
            self._launch("scatter", numbers, tensors, stream)

        def gather(self, numbers, tensors, stream):
            self._launch("gather", numbers, tensors, stream)

        def gather_gradients(self, numbers, tensors, stream):
            self._launch("gather_gradients", numbers, tensors, stream)

        def add_used(self, numbers, tensors, stream):
            """It reads the totals and writes them. Every expert is taken to have rows."""
            self._launch("add_used", numbers, tensors, stream, moved=_bytes(*tensors, tensors[-1]))

        def _add_to_bias(self, total, partials, stream):
            if total is not None:
                self._follow_up("add_to_bias_gradient", (partials, total, total), stream)

        def _follow_up(self, name, tensors, stream):
            """A launch of its own on a GPU. The CPU's kernel has done its work already."""
            if not hollow.launched(f"megadeep::{name}", tensors):
                graphs.launch(f"megadeep::{name}", lambda: None, stream=stream)

        def _launch(self, name, numbers, tensors, stream, moved=None, traced_as=None):
            require_one_gpu(f"megadeep's {name} kernel", *tensors)
            device = next(tensor.device for tensor in tensors if tensor is not None)
            if not device == self._device == torch.device("cuda", torch.cuda.current_device()):
                raise RuntimeError(f"a kernel for {device} was launched on another device")
            if not hollow.launched(f"megadeep::{traced_as or name}", tensors, moved):
                kernel, writes = getattr(self._kernels, name), [tensors[place] for place in _WRITTEN[name]]
                graphs.launch(f"megadeep::{name}", kernel, numbers, tensors, 1, writes=writes, stream=stream)

    gpu = machine.gpu()
    extension.CudaKernels, extension.CUDA_MISSING = CudaKernels, ""
    extension.CUDA_ARCHITECTURES = f"stand-in-sm_{gpu.major}{gpu.minor}"
