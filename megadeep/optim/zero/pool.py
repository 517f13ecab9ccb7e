"""The few places in device memory that the buckets take in turn.

A bucket always takes the same place, so its parameters and their gradients stay views of it for good. No step
allocates or rebinds them, and a CUDA graph may hold their addresses.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from megadeep.optim.buffers import BufferKey, FlatBuffer


def lay_out(
    dtypes: Iterable[tuple[FlatBuffer, torch.dtype]], places: Sequence[int], device: torch.device
) -> tuple[dict[BufferKey, Tensor], list[Tensor]]:
    """Returns each buffer's view of the place of its bucket, and the memory of all places."""
    spans, ends, sizes = {}, Counter[tuple[int, torch.dtype]](), Counter[tuple[int, torch.dtype]]()
    for buffer, dtype in dtypes:
        bucket = buffer.key.bucket
        assert bucket is not None
        place, start = (places[bucket], dtype), ends[bucket, dtype]
        ends[bucket, dtype] = stop = start + buffer.numel
        spans[buffer.key], sizes[place] = (place, slice(start, stop)), max(sizes[place], stop)
    memory = {place: torch.zeros(size, dtype=place[1], device=device) for place, size in sizes.items()}
    return {key: memory[place][span] for key, (place, span) in spans.items()}, list(memory.values())
