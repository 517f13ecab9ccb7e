"""How a kernel that has cast its result to FP8 hands that to the GEMM that reads it.

The cast rides on the tensor, so it passes through autograd and the layers without their knowledge. A tensor
that was gathered, summed or sent on the way arrives without one, and the GEMM casts it to the same bits.
"""

from torch import Tensor

from megadeep.ops.fp8.formulas import Rows


def attach(x: Tensor, rows: Rows) -> Tensor:
    x.__dict__["_fp8"] = rows, _version(x)
    return x


def take(x: Tensor) -> Rows | None:
    """Removes the cast from x, so that it is not kept for as long as a backward pass needs x."""
    rows, version = x.__dict__.pop("_fp8", (None, None))
    # Autograd may have added another gradient to x in place.
    return rows if rows is not None and version == _version(x) else None


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version
