"""How near a kernel must come to its formula."""

import torch
from torch import Tensor

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 2e-3, torch.bfloat16: 2e-2}


def first_difference(found: dict[str, Tensor], expected: dict[str, Tensor], least: torch.dtype) -> str:
    for name, want in expected.items():
        error = (found[name].float() - want.float()).abs().max().item()
        allowed = max(_TOLERANCES[want.dtype], _TOLERANCES[least]) * max(want.abs().max().item(), 1.0)
        if not error <= allowed:  # NaN fails too
            return f"{name} is off by {error:.3g}, where {allowed:.3g} is allowed"
    return ""
