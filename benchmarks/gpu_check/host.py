"""The GPUs at hand, as the host's own torch sees them."""

import json
import subprocess
import sys
from typing import NamedTuple

_PROBE = """
import json, torch
torch.cuda.init()
gpu = torch.cuda.get_device_properties(0)
facts = [gpu.name, torch.cuda.device_count(), f"{gpu.major}.{gpu.minor}", gpu.total_memory]
print(json.dumps([*facts, torch.__version__, torch.version.cuda]))
"""
_PATIENCE_SECONDS = 90


class Host(NamedTuple):
    gpu: str
    gpus: int
    architecture: str  # such as 9.0
    gpu_memory: int
    torch: str
    cuda: str

    @property
    def is_standin(self) -> bool:
        return "stand-in" in self.gpu


def find_host() -> Host:
    """Ends the program if torch cannot use a GPU, as then no part can pass."""
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, timeout=_PATIENCE_SECONDS
        )
    except subprocess.TimeoutExpired:
        sys.exit(f"error: CUDA did not start in {_PATIENCE_SECONDS} s")
    if probe.returncode:
        cause = probe.stderr.strip().rpartition("\n")[2] or f"status {probe.returncode}"
        sys.exit(f"error: {sys.executable} cannot use a GPU: {cause}")
    return Host(*json.loads(probe.stdout.splitlines()[-1]))
