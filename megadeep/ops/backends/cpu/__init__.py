"""CPUs: besides the fused op, our own attention, GELU, narrow GEMMs and memory, where PyTorch's are slow."""

from megadeep.ops.backends.cpu.backend import CpuBackend

__all__ = ["CpuBackend"]
