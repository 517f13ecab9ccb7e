"""A stand-in GPU without values, which writes down what it is asked to do. `benchmarks.dry_run` uses it.

Large tensors have an address and no memory, and kernels give only their results' shapes. Tensors of up to
1 KiB do hold values, so that flags, counts and shapes still steer the program. So do a mixture's counts,
and attention's offsets. Host memory that cudaHostRegister has pinned is neither read nor written, and its
copies are events in the trace.
"""

from megadeep.description.work import Kernel
from tests.standin.hollow.trace import Trace

_trace = None


def install():
    """For good, in a stand-in process that has no device tensor yet. Returns the trace and the ledger."""
    from tests.standin.hollow import group, memory, operators, streams

    global _trace
    _trace, ledger = Trace(), memory.Ledger()
    ledger.install()
    operators.install(_trace)
    streams.install(_trace, ledger)
    group.install(_trace)
    return _trace, ledger


def launched(name, tensors, moved=None):
    """For the extension's kernels: whether this GPU is hollow, and has then noted the launch."""
    if _trace is None:
        return False
    tensors = [tensor for tensor in tensors if tensor is not None]
    moved = sum(tensor.nbytes for tensor in tensors) if moved is None else moved
    row = max(tensors, key=lambda tensor: tensor.numel()).shape[-1] if tensors else 0
    _trace.launch(Kernel(name, "", "norm" if "norm" in name else "other", moved, row_length=row))
    return True
