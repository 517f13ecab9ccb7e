"""The kernels and collectives of the operations that parts are made of, such as a split linear layer."""

from collections.abc import Sequence

from megadeep.description.sublayer import Site
from megadeep.description.tensors import TensorSpec
from megadeep.description.work import Exchange, Kernel, Passes, Workload

ATTENTION_BACKWARD = 2.5  # its FLOPs over the forward pass's, as it computes the scores again
# For one direction's FP8 copies of a bucket's weights: the bytes moved for each weight, which are 3 without a
# transpose and 5 with one, and a launch for each of a layer's shapes.
FP8_COPY_BYTES, FP8_COPY_LAUNCHES = 4, 4


def moving(name: str, moved: int, launches: int = 1, vectorised: bool = True) -> tuple[Kernel, ...]:
    """Kernels that only read and write, `moved` bytes in all."""
    return (Kernel(name, "", "other", moved // max(launches, 1), vectorised=vectorised),) * launches


def elementwise(name: str, load: Workload, forward: int, backward: int) -> Passes:
    """A fused kernel that reads and writes so many values for each token. PyTorch would take several."""
    size = load.tokens * load.gemm_bytes
    fused = Passes(*(moving(name, size * values, bool(values)) for values in (forward, backward)))
    return fused * (1 if load.native else 3)


def plain_norm(norm: str, elements: int) -> Passes:
    """Returns the kernels of an unfused norm, which runs in fp32 between two casts.

    A LayerNorm is one operator, and an RMSNorm is a formula of many.
    """
    if norm == "layernorm":
        return Passes(moving("norm", 14 * elements, 2, False), moving("norm", 18 * elements, 4, False))
    return Passes(moving("norm", 36 * elements, 8, False), moving("norm", 95 * elements, 18, False))


def attention(load: Workload, flops: float, values: int, head_width: int) -> Passes:
    """A fused attention whose forward pass reads and writes `values` for each token."""
    moved = load.gemm_bytes * load.tokens * values
    forward = Kernel("attention", "", "attention", moved, flops, head_width, load.bf16)
    return Passes((forward,), (forward._replace(moved=2 * moved, flops=ATTENTION_BACKWARD * flops),))


def gemm(rows: int, inputs: int, outputs: int, bf16: bool, weight_bytes: int | None = None) -> Kernel:
    """Describes a GEMM from [rows, inputs] to [rows, outputs]. Each weight element moves `weight_bytes`."""
    size = 2 if bf16 else 4
    moved = size * rows * (inputs + outputs) + (weight_bytes or size) * inputs * outputs
    return Kernel("gemm", "", "gemm", moved, 2 * rows * inputs * outputs, min(rows, inputs, outputs), bf16)


def fp8_gemm(rows: int, inputs: int, outputs: int) -> Kernel:
    """The same with FP8 operands and their scales, and a bf16 result."""
    moved = (rows + outputs) * (inputs + 4) + 2 * rows * outputs
    return gemm(rows, inputs, outputs, True)._replace(moved=moved, fp8=True)


def fp8_cast(load: Workload, elements: int) -> tuple[Kernel, ...]:
    """A cast to FP8 that no other kernel makes. In other precisions there is none."""
    if not load.fp8:
        return ()
    return moving("FP8 cast", 3 * elements) if load.native else moving("FP8 cast", 39 * elements, 18, False)


def fp8_stream_casts(load: Workload, site: Site) -> Passes:
    """The casts of a branch's input and of its output's gradient, unless the fused op makes them."""
    cast = fp8_cast(load, load.tokens * site.config.hidden)
    return Passes(*(() if is_fused else cast for is_fused in site.casts_in_norm(load)))


def linear(load: Workload, inputs: int, outputs: int, trained: Sequence[int], fp8: bool = False) -> Passes:
    """`trained` has the outputs of each part of the weight that needs a gradient."""
    product = of_input = gemm(load.tokens, inputs, outputs, load.bf16)
    if fp8:
        product, of_input = fp8_gemm(load.tokens, inputs, outputs), fp8_gemm(load.tokens, outputs, inputs)
    # These read and write the fp32 gradient.
    of_weights = (gemm(load.tokens, inputs, part, load.bf16, 8)._replace(deferrable=True) for part in trained)
    return Passes((product,), (of_input, *of_weights))


def packed_linear(load: Workload, tensors: Sequence[TensorSpec]) -> Passes:
    """The projections of one input, of whose outputs each tensor rank computes a share."""
    weights = [tensor for tensor in tensors if tensor.kind == "matrix"]
    inputs, outputs = weights[0].shape[1], sum(load.share(weight.shape[0]) for weight in weights)
    trained = [load.share(weight.shape[0]) for weight in weights if load.trains(weight)]
    if len(trained) in (0, len(weights)):
        return linear(load, inputs, outputs, [outputs] * bool(trained), load.fp8)
    # Frozen weights lie apart from the others, so each pass joins them.
    joining = moving("join", 2 * load.gemm_bytes * inputs * outputs) + fp8_cast(load, inputs * outputs)
    return linear(load, inputs, outputs, trained, load.fp8) + Passes(joining, joining)


def column_parallel(load: Workload, gemms: Passes, inputs: int) -> Passes:
    """Adds a column-parallel layer's collectives to its GEMMs, behind which the backward pass hides them."""
    size = load.gemm_bytes * load.tokens * inputs
    backward = [each for each in gemms.backward if isinstance(each, Kernel)]
    of_input = tuple(kernel for kernel in backward if not kernel.deferrable)
    of_weight = tuple(kernel for kernel in backward if kernel.deferrable)
    if not load.splits_tokens:
        return Passes(gemms.forward, (*of_input, Exchange("all-reduce", ("tensor",), size, of_weight)))
    gather = Exchange("all-gather", ("tensor",), size)
    # Only the weight's gradient needs the other ranks' tokens again.
    first = (gather._replace(beside=of_input),) if of_weight else of_input
    return Passes(
        (gather, *gemms.forward), (*first, Exchange("reduce-scatter", ("tensor",), size, of_weight))
    )


def from_stream(load: Workload, tensors: Sequence[TensorSpec]) -> Passes:
    """The passes of the projections that `Site.from_stream` describes, packed into one GEMM."""
    sums_bias = any(tensor.kind == "bias" and load.trains(tensor) for tensor in tensors)
    passes = column_parallel(load, packed_linear(load, tensors), tensors[0].shape[1])
    return passes + Passes(backward=moving("bias", 0, sums_bias))


def to_stream(load: Workload, tensors: Sequence[TensorSpec]) -> Passes:
    """The passes of the projection that `Site.to_stream` describes."""
    outputs, inputs = (weight := tensors[0]).shape
    gemms = linear(load, load.share(inputs), outputs, [outputs] * load.trains(weight), load.fp8)
    return gemms + summed_into_stream(load, load.gemm_bytes * load.tokens * outputs)


def summed_into_stream(load: Workload, size: int) -> Passes:
    """The collectives that add up the tensor ranks' terms, of `size` bytes each, for the tokens they hold."""
    if not load.splits_tokens:
        return Passes((Exchange("all-reduce", ("tensor",), size),))
    scatter, gather = (Exchange(name, ("tensor",), size) for name in ("reduce-scatter", "all-gather"))
    return Passes((scatter,), (gather,))


def needs_input(load: Workload, tensors: Sequence[TensorSpec]) -> bool:
    """Whether these projections' backward pass reads their input. Only their weights' gradients do."""
    return any(load.trains(tensor) for tensor in tensors if tensor.kind == "matrix")


def saved_input(load: Workload, site: Site) -> int:
    """The bytes that a branch keeps to have its input in the backward pass."""
    return 0 if site.input_source(load) else load.gemm_bytes * load.held_tokens * site.config.hidden


def recomputed_input(load: Workload, site: Site) -> tuple[Kernel, ...]:
    """The kernel that gives a branch its input again, under selective recomputation."""
    source, elements = site.input_source(load), load.held_tokens * site.config.hidden
    if source == "cast":
        return moving("cast", 6 * elements, vectorised=False)
    return moving("affine", 2 * load.gemm_bytes * elements + 8 * site.config.hidden, source == "affine")


def deferred_operands(load: Workload, *linears: Sequence[TensorSpec]) -> int:
    """The bytes of each linear layer's input and of its output's gradient, for all tokens."""
    values = 0
    for tensors in linears:
        weights = [tensor for tensor in tensors if tensor.kind == "matrix"]
        if any(map(load.trains, weights)):
            values += sum(load.share(weight.stored_shape[0]) for weight in weights)
            values += weights[0].stored_shape[1]
    return load.gemm_bytes * load.tokens * values
