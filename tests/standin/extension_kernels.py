"""megadeep's CUDA kernels, played by its CPU kernels. tests/ops/emulator runs the CUDA source itself."""

import torch

from tests.standin import hollow, machine
from tests.standin.library import count
from tests.standin.operators import require_one_gpu


def install(extension):
    class CudaKernels:
        def __init__(self, index):
            self._device = torch.device("cuda", index)
            self._kernels = extension.CpuKernels(extension.instruction_sets()[0])

        def workspace_floats(self, rows, width):
            return width

        def forward(self, problem, tensors, stream):
            self._launch("forward", problem, tensors)

        def backward(self, problem, tensors, workspace, stream):
            self._launch("backward", problem, tensors)

        def _launch(self, name, problem, tensors):
            require_one_gpu(f"the fused op's {name} kernel", *tensors)
            if not tensors[1].device == self._device == torch.device("cuda", torch.cuda.current_device()):
                raise RuntimeError(f"a kernel for {tensors[1].device} was launched on another device")
            if hollow.launched(f"megadeep::norm_{name}", tensors):
                return
            count("launch", f"megadeep::{name}")
            getattr(self._kernels, name)(problem, tensors, 1)

    gpu = machine.gpu()
    extension.CudaKernels, extension.CUDA_MISSING = CudaKernels, ""
    extension.CUDA_ARCHITECTURES = f"stand-in-sm_{gpu.major}{gpu.minor}"
