"""DeepNorm for any PyTorch model, in one process and with no launcher. See docs/drop-in.md."""

from megadeep.nn.beta import apply_beta
from megadeep.nn.block import DeepNormBlock
from megadeep.nn.groups import parameter_groups
from megadeep.nn.wrapper import DeepNorm

__all__ = ["DeepNorm", "DeepNormBlock", "apply_beta", "parameter_groups"]
