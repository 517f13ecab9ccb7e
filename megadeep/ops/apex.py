"""Recognises NVIDIA Apex. The package named `apex` on PyPI is unrelated, and is never imported."""

import functools
import importlib
import importlib.util

import torch

_EXTENSIONS = ("amp_C", "fused_layer_norm_cuda")
_MODULES = ("apex.optimizers", "apex.normalization.fused_layer_norm")


@functools.cache
def apex_status() -> tuple[bool, str]:
    """Returns whether NVIDIA Apex can be used on this machine's GPUs, and a sentence that says why."""
    if importlib.util.find_spec("apex") is None:
        return False, "NVIDIA Apex is not installed"
    missing = [name for name in _EXTENSIONS if importlib.util.find_spec(name) is None]
    if missing:
        return False, (
            f"the installed `apex` has no {' or '.join(missing)}: it is PyPI's unrelated package, "
            "or NVIDIA Apex built without its CUDA extensions"
        )
    if not torch.cuda.is_available():
        return False, "NVIDIA Apex is installed, but needs a CUDA device"
    try:
        for name in (*_EXTENSIONS, *_MODULES):
            importlib.import_module(name)
    except Exception as error:  # a build for another PyTorch fails in many ways
        return False, f"NVIDIA Apex is installed, but cannot be imported: {error}"
    return True, "NVIDIA Apex is installed with its CUDA extensions"


def apex_runs_on(device: torch.device) -> bool:
    return device.type == "cuda" and apex_status()[0]
