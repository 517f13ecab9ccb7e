"""What it costs to train on one token. Runs log this figure, and `report` compares them by it."""

from megadeep.model.cuts import frozen_flops, model_flops
from megadeep.model.spec import ModelSpec


def token_flops(spec: ModelSpec) -> int:
    """Returns the forward and backward FLOPs for each token of a full sequence, without recomputation."""
    tensors = [tensor for tensor in spec.tensors() if tensor.layer is not None]
    return 3 * model_flops(spec) - frozen_flops([*tensors, spec.head or spec.token_table])
