"""NVIDIA GPUs: our kernels for the fused op, and PyTorch's for everything else."""

import torch

from megadeep.ops.backends.base import NativeBackend
from megadeep.ops.fused_norm.launch import Problem, Tensors


class CudaBackend(NativeBackend):
    """Each launch selects its device and stream, since a backward pass runs on a thread of its own."""

    def launch_norm(self, problem: Problem, tensors: Tensors) -> None:
        with torch.cuda.device(self.device):
            self.kernels.forward(problem, tensors, torch.cuda.current_stream(self.device).cuda_stream)

    def launch_norm_backward(self, problem: Problem, tensors: Tensors) -> None:
        floats = self.kernels.workspace_floats(problem.rows, problem.width)
        workspace = torch.empty(floats, dtype=torch.float32, device=self.device)
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream(self.device).cuda_stream
            self.kernels.backward(problem, tensors, workspace.data_ptr(), stream)
