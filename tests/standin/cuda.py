"""`torch.cuda`: devices, memory statistics, and the pinning of host memory."""

from types import SimpleNamespace

import torch

from tests.standin import machine
from tests.standin.library import loaded

START_FAILURE = (
    "Unexpected error from cudaGetDeviceCount(). Did you run some cuda functions before calling "
    "NumCudaDevices() that might have already set an error? Error 802: system not yet initialized"
)


def is_available():
    return machine.cuda_starts() and machine.gpu_count() > 0


def _start():
    if not machine.cuda_starts():
        raise RuntimeError(START_FAILURE)
    if not machine.gpu_count():
        raise RuntimeError("No CUDA GPUs are available")


def _current_device():
    _start()
    return loaded().standin_device()


def _exchange_device(index):
    """Returns the device that was current. A negative index changes nothing."""
    if index < 0:
        return -1
    before = _current_device()
    if index >= machine.gpu_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    loaded().standin_set_device(index)
    return before


def _properties(device=None):
    _start()
    return machine.gpu()


def _memory_info(device=None):
    total = _properties().total_memory
    return total - loaded().standin_reserved_bytes(), total


class _Error(int):
    """What a call of `torch.cuda.cudart()` returns: 0, or 1 with a message."""

    success = 0

    def __new__(cls, message):
        if isinstance(message, cls):
            return message
        error = super().__new__(cls, message is not None)
        error.message = (message or b"no error").decode()
        return error


_RUNTIME = SimpleNamespace(
    cudaError=_Error,
    cudaGetErrorString=lambda error: error.message,
    cudaHostRegister=lambda pointer, size, flags: _Error(loaded().standin_pin(pointer, size)),
    cudaHostUnregister=lambda pointer: _Error(loaded().standin_unpin(pointer)),
)


def install():
    """torch's own functions stay wherever they only build on these."""
    library = loaded()
    replaced = {
        "is_available": is_available,
        "device_count": machine.gpu_count,  # Like NVML, it counts GPUs on which CUDA does not start.
        "_lazy_init": _start,
        "_cudart": _RUNTIME,
        "current_device": _current_device,
        "_exchange_device": _exchange_device,
        "_maybe_exchange_device": lambda index: _exchange_device(index),  # Dynamo wants two functions.
        "get_device_properties": _properties,
        "is_bf16_supported": lambda including_emulation=True: including_emulation or _properties().major >= 8,
        "mem_get_info": _memory_info,
        "memory_allocated": lambda device=None: library.standin_live_bytes(),
        "memory_reserved": lambda device=None: library.standin_reserved_bytes(),
        "max_memory_allocated": lambda device=None: library.standin_peak_bytes(),
        "max_memory_reserved": lambda device=None: library.standin_peak_reserved_bytes(),
        "reset_peak_memory_stats": lambda device=None: library.standin_reset_peak(),
        # CPU kernels draw the random numbers.
        "get_rng_state": lambda device="cuda": torch.get_rng_state(),
        "set_rng_state": lambda state, device="cuda": torch.set_rng_state(state),
    }
    vars(torch.cuda).update(replaced)
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *message: 0
    torch.cuda.nccl.version = lambda: (2, 28, 0)
    torch._C._cuda_setDevice = _exchange_device
    torch._C._get_accelerator = lambda *check: torch.device("cuda")
    torch.version.cuda = "13.0"
