"""The kernels and collectives of the operations that parts are made of, such as a split linear layer."""

from collections.abc import Sequence

from megadeep.config.model import ModelConfig
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Exchange, Kernel, Passes, Workload

ATTENTION_BACKWARD = 2.5  # its FLOPs over the forward pass's, as it computes the scores again


def moving(name: str, moved: int, launches: int = 1, vectorised: bool = True) -> tuple[Kernel, ...]:
    """Kernels that only read and write, `moved` bytes in all."""
    return (Kernel(name, "", "other", moved // max(launches, 1), vectorised=vectorised),) * launches


def elementwise(name: str, load: Workload, forward: int, backward: int) -> Passes:
    """A fused kernel that reads and writes so many values for each token. PyTorch would take several."""
    size = load.tokens * load.gemm_bytes
    fused = Passes(*(moving(name, size * values, bool(values)) for values in (forward, backward)))
    return fused * (1 if load.native else 3)


def plain_norm(config: ModelConfig, elements: int) -> Passes:
    """In fp32, between two casts. A LayerNorm is one operator, and an RMSNorm is a formula of many."""
    if config.norm == "layernorm":
        return Passes(moving("norm", 14 * elements, 2, False), moving("norm", 18 * elements, 4, False))
    return Passes(moving("norm", 36 * elements, 8, False), moving("norm", 95 * elements, 18, False))


def attention(load: Workload, flops: float, values: int, head_width: int) -> Passes:
    """A fused attention whose forward pass reads and writes `values` for each token."""
    moved = load.gemm_bytes * load.tokens * values
    forward = Kernel("attention", "", "attention", moved, flops, head_width, load.bf16)
    return Passes((forward,), (forward._replace(moved=2 * moved, flops=ATTENTION_BACKWARD * flops),))


def gemm(rows: int, inputs: int, outputs: int, bf16: bool, weight_bytes: int | None = None) -> Kernel:
    """Between [rows, inputs] and [rows, outputs]. Each element of the weight moves `weight_bytes`."""
    size = 2 if bf16 else 4
    moved = size * rows * (inputs + outputs) + (weight_bytes or size) * inputs * outputs
    return Kernel("gemm", "", "gemm", moved, 2 * rows * inputs * outputs, min(rows, inputs, outputs), bf16)


def linear(load: Workload, inputs: int, outputs: int, trained_outputs: int) -> Passes:
    """The backward pass has the input's gradient and then, if any of the weight trains, the weight's."""
    product = gemm(load.tokens, inputs, outputs, load.bf16)
    # It reads and writes the fp32 gradient.
    of_weight = gemm(load.tokens, inputs, trained_outputs, load.bf16, 8)._replace(deferrable=True)
    return Passes((product,), (product, of_weight) if trained_outputs else (product,))


def packed_linear(load: Workload, tensors: Sequence[TensorSpec]) -> Passes:
    """The projections of one input, of whose outputs each tensor rank computes a share."""
    weights = [tensor for tensor in tensors if tensor.kind == "matrix"]
    outputs = sum(load.share(weight.shape[0]) for weight in weights)
    trained = sum(load.share(weight.shape[0]) for weight in weights if load.trains(weight))
    return linear(load, weights[0].shape[1], outputs, trained)


def column_parallel(load: Workload, gemms: Passes, inputs: int) -> Passes:
    """Adds a column-parallel layer's collectives to its GEMMs, behind which the backward pass hides them."""
    size = load.gemm_bytes * load.tokens * inputs
    of_input, *of_weight = (each for each in gemms.backward if isinstance(each, Kernel))
    if not load.splits_tokens:
        return Passes(gemms.forward, (of_input, Exchange("all-reduce", ("tensor",), size, (*of_weight,))))
    gather = Exchange("all-gather", ("tensor",), size)
    scatter = Exchange("reduce-scatter", ("tensor",), size, (*of_weight,))
    # Only the weight's gradient needs the other ranks' tokens again.
    first = gather._replace(beside=(of_input,)) if of_weight else of_input
    return Passes((gather, *gemms.forward), (first, scatter))


def from_stream(load: Workload, tensors: Sequence[TensorSpec]) -> Passes:
    """The passes of the projections that `Site.from_stream` describes, packed into one GEMM."""
    sums_bias = any(tensor.kind == "bias" and load.trains(tensor) for tensor in tensors)
    passes = column_parallel(load, packed_linear(load, tensors), tensors[0].shape[1])
    return passes + Passes(backward=moving("bias", 0, sums_bias))


def to_stream(load: Workload, tensors: Sequence[TensorSpec]) -> Passes:
    """The passes of the projection that `Site.to_stream` describes."""
    outputs, inputs = (weight := tensors[0]).shape
    gemms = linear(load, load.share(inputs), outputs, outputs * load.trains(weight))
    size = load.gemm_bytes * load.tokens * outputs
    if not load.splits_tokens:
        return gemms + Passes((Exchange("all-reduce", ("tensor",), size),))
    scatter, gather = (Exchange(name, ("tensor",), size) for name in ("reduce-scatter", "all-gather"))
    return gemms + Passes((scatter,), (gather,))


def deferred_operands(load: Workload, *linears: Sequence[TensorSpec]) -> int:
    """The bytes of each linear layer's input and of its output's gradient, for all tokens."""
    values = 0
    for tensors in linears:
        weights = [tensor for tensor in tensors if tensor.kind == "matrix"]
        if any(map(load.trains, weights)):
            values += sum(load.share(weight.stored_shape[0]) for weight in weights)
            values += weights[0].stored_shape[1]
    return load.gemm_bytes * load.tokens * values
