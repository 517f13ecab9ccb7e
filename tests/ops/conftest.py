import pytest
import torch

from megadeep.ops import native
from megadeep.ops.backends import native_backend


@pytest.fixture
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture
def use_kernels(monkeypatch):
    """Makes the op call the given object in place of the extension's kernels."""

    def use(kernels):
        monkeypatch.setattr(native, "kernels_for", lambda device: kernels)
        monkeypatch.setattr(native, "why_unavailable", lambda device: "")
        native_backend.cache_clear()

    yield use
    native_backend.cache_clear()


def _instruction_sets():
    try:
        return native.extension().instruction_sets()
    except native.KernelsUnavailable:
        return ["unbuilt"]  # the fixture then fails with the reason


@pytest.fixture(params=_instruction_sets())
def instruction_set(request, use_kernels):
    """Runs the test on each of the C++ op's builds that this processor can run."""
    use_kernels(native.extension().CpuKernels(request.param))
