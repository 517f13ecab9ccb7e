"""Device memory that is only counted."""

import math
import warnings
import weakref
from collections import Counter

import torch

from megadeep.config.experts import MAX_EXPERTS

SMALL = 1024  # bytes; up to here a tensor has values
SMALL_COUNTS = 2 * 4 * MAX_EXPERTS  # the same for int32: the rows that a rank's experts send and get
_GRANULE = 512  # as in PyTorch's caching allocator
_NOWHERE = 1 << 60  # No process can map it, so a stray read crashes at once.
_ATEN = torch.library.Library("aten", "IMPL")
_registered = {}  # the sizes of the ranges that cudaHostRegister has pinned, by their addresses


def replace_kernel(name, kernel):
    with warnings.catch_warnings(action="ignore"):
        _ATEN.impl(name, kernel, "CUDA", allow_override=True)


def is_hollow(tensor):
    return tensor.is_cuda and tensor.data_ptr() >= _NOWHERE


def is_registered(tensor):
    """Such host memory holds offloaded state, which is too large to be touched."""
    address = tensor.data_ptr()
    return any(start <= address < start + size for start, size in _registered.items())


def _note_registrations():
    runtime = torch.cuda.cudart()
    register, unregister = runtime.cudaHostRegister, runtime.cudaHostUnregister

    def noted(address, size, flags):
        _registered[address] = size
        return register(address, size, flags)

    def forgotten(address):
        _registered.pop(address, None)
        return unregister(address)

    runtime.cudaHostRegister, runtime.cudaHostUnregister = noted, forgotten


class Ledger:
    """A CUDA graph's pool never gives back what it has once held."""

    def __init__(self):
        self.pool, self.peak = None, 0
        self._live, self._pools = Counter(), Counter()
        self._address, self._device = _NOWHERE, torch.device("cuda", 0)
        dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
        with warnings.catch_warnings(action="ignore"):
            self._blanks = {
                d: torch.empty(0, dtype=d, device=self._device) for d in dtypes if "q" not in str(d)
            }

    @property
    def held(self):
        return self._live[None] + self._pools.total()

    def reset_peak(self):
        self.peak = self.held

    def install(self):
        replace_kernel("empty.memory_format", self._empty)
        replace_kernel("empty_strided", self._empty_strided)
        _note_registrations()

    def _empty(self, size, dtype=None, **options):
        return self._allocate(math.prod(size), dtype, size)

    def _empty_strided(self, size, stride, dtype=None, **options):
        span = 0 if 0 in size else 1 + sum((n - 1) * step for n, step in zip(size, stride, strict=True))
        return self._allocate(span, dtype, size, stride)

    def _allocate(self, elements, dtype, *geometry):
        blank = self._blanks[dtype or torch.get_default_dtype()]
        size = elements * blank.element_size()
        taken, values = size + -size % _GRANULE, None
        if size <= (SMALL_COUNTS if blank.dtype == torch.int32 else SMALL):
            address = (values := torch.zeros(max(size, SMALL), dtype=torch.uint8)).data_ptr()
        else:
            address, self._address = self._address, self._address + taken
        storage = torch._C._construct_storage_from_data_pointer(address, self._device, size)
        weakref.finalize(storage, self._free, self.pool, taken, values)
        self._live[self.pool] += taken
        if self.pool is not None:
            self._pools[self.pool] = max(self._pools[self.pool], self._live[self.pool])
        self.peak = max(self.peak, self.held)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return blank.data.set_(storage, 0, *geometry)

    def _free(self, pool, taken, values):
        self._live[pool] -= taken
