"""What a model costs outside its layers: the token lookup, the head, and the encoder's output."""

from collections.abc import Iterable

from megadeep.description.kernels import column_parallel, linear, moving, plain_norm, summed_into_stream
from megadeep.description.tensors import TensorSpec, padded_rows
from megadeep.description.work import Passes, Workload
from megadeep.rules import Depth

# Of one rank. At 128,256 ids, that is 4,096 tokens on a GPU, whose GEMMs then run at their full rate.
_MOST_GPU_LOGITS, _MOST_CPU_LOGITS = 1 << 29, 1 << 27


def table_rows(load: Workload, table: TensorSpec) -> int:
    """The rows of the token table or the head that one tensor rank holds."""
    return padded_rows(load.share(table.shape[0]))


def head_chunks(tokens: int, columns: int, sequence_ranks: int, on_gpu: bool) -> list[int]:
    """The tokens in each chunk whose logits exist at one time. Each sequence-parallel rank has a share."""
    held = tokens // sequence_ranks
    most = max(1, (_MOST_GPU_LOGITS if on_gpu else _MOST_CPU_LOGITS) // (columns * sequence_ranks))
    size = -(-held // -(-held // most))
    return [min(size, held - start) * sequence_ranks for start in range(0, held, size)]


def lookup_passes(load: Workload, table: TensorSpec) -> Passes:
    """Backward adds to the rows that were read, and touches no others."""
    stream = 4 * table.shape[1] * load.tokens
    backward = moving("lookup", 5 * stream, 4) if table.trains else ()
    return Passes(moving("lookup", 6 * stream, 4, False), backward) + summed_into_stream(load, stream)


def norm_passes(load: Workload, norm: str, tensors: Iterable[TensorSpec]) -> Passes:
    """The norms among the `tensors` that open and close a stack."""
    widths = (tensor.numel for tensor in tensors if tensor.kind == "gain")
    return sum((plain_norm(norm, load.held_tokens * width) for width in widths), Passes())


def head_passes(load: Workload, head: TensorSpec) -> Passes:
    """The logits and the loss. `head` is the token table, if that serves as the head.

    Where the logits come in chunks, each goes backward at once, within the forward pass.
    """
    chunks = [_chunk_passes(load.of_tokens(tokens), head) for tokens in _chunks(load, head)]
    if len(chunks) == 1:
        return chunks[0]
    joining = moving("join", 2 * load.gemm_bytes * load.held_tokens * head.shape[1])
    return Passes((*(each for chunk in chunks for each in chunk.forward + chunk.backward), *joining))


def _chunks(load: Workload, head: TensorSpec) -> list[int]:
    return head_chunks(load.tokens, table_rows(load, head), load.tokens // load.held_tokens, load.on_gpu)


def _chunk_passes(load: Workload, head: TensorSpec) -> Passes:
    rows, hidden = table_rows(load, head), head.shape[1]
    logits = load.tokens * rows * load.gemm_bytes
    loss = Passes(moving("loss", logits), moving("loss", 2 * logits)) * (1 if load.native else 12)
    rounding = moving("round", 6 * rows * hidden, load.bf16 and not head.low_precision, False)
    by_token = Passes(moving("loss", 0, 25) + rounding, moving("loss", 0, 15))
    return column_parallel(load, linear(load, hidden, rows, [rows] * head.trains), hidden) + loss + by_token


def head_temporaries(load: Workload, head: TensorSpec) -> int:
    """The bytes of one chunk's logits. A CPU's GEMM may make them in fp32 first."""
    widened = 4 * (load.bf16 and not load.on_gpu)
    return _chunks(load, head)[0] * table_rows(load, head) * (load.gemm_bytes + widened)


def table_temporaries(load: Workload, table: TensorSpec) -> int:
    """The bytes of the lookup's gradient, or of a tied head's rounded copy.

    With our kernels on a GPU only the copy can exist, as the lookup adds to the summed gradient in place.
    """
    return (load.gemm_bytes if load.on_gpu and load.native else 4) * table_rows(load, table) * table.shape[1]


def saved_by_stack(load: Workload, depth: Depth, hidden: int) -> int:
    """The bytes that a stack's layers on one stage share: the encoder's output, and its rounded copy.

    Under selective recomputation, the first of them also keeps its input, as no norm comes before it.
    """
    first_input = load.gemm_bytes * load.held_tokens * hidden * load.selective
    return load.tokens * hidden * (4 + 2 * load.bf16) * depth.has_cross_attention + first_input
