"""megadeep's CUDA kernels, played by its CPU kernels. tests/ops/emulator runs the CUDA source itself."""

import torch

from tests.standin import graphs, hollow, machine
from tests.standin.operators import require_one_gpu


def install(extension):
    class CudaKernels:
        def __init__(self, index):
            self._device = torch.device("cuda", index)
            self._kernels = extension.CpuKernels(extension.instruction_sets()[0])

        def workspace_floats(self, rows, width):
            return width

        def forward(self, problem, tensors, stream):
            self._launch("forward", problem, tensors, stream)

        def backward(self, problem, tensors, workspace, stream):
            self._launch("backward", problem, tensors, stream)

        def _launch(self, name, problem, tensors, stream):
            require_one_gpu(f"the fused op's {name} kernel", *tensors)
            if not tensors[1].device == self._device == torch.device("cuda", torch.cuda.current_device()):
                raise RuntimeError(f"a kernel for {tensors[1].device} was launched on another device")
            if hollow.launched(f"megadeep::norm_{name}", tensors):
                return
            kernel = getattr(self._kernels, name)
            graphs.launch(f"megadeep::{name}", kernel, problem, tensors, 1, stream=stream)

    gpu = machine.gpu()
    extension.CudaKernels, extension.CUDA_MISSING = CudaKernels, ""
    extension.CUDA_ARCHITECTURES = f"stand-in-sm_{gpu.major}{gpu.minor}"
