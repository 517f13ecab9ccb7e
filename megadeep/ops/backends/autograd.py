"""The backend of a model that is an ordinary module: it may be moved, cast, traced and differentiated."""

import torch

from megadeep.ops.backends.base import Backend
from megadeep.ops.fused_norm.api import checked_add_norm


class AutogradBackend(Backend):
    """Every gradient goes through autograd, and the fused op follows its tensors to their device."""

    add_norm = staticmethod(checked_add_norm)

    def fuses_accumulation(self) -> bool:
        return False


AUTOGRAD = AutogradBackend(torch.device("cpu"))
