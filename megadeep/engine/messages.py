"""`Inputs` as the one integer tensor that the first stage hands to the others."""

import torch
from torch import Tensor

from megadeep.model.documents import labelled_lengths
from megadeep.model.stage import Inputs

FRONT_COLUMNS = 2  # before the tokens


def pack(inputs: Inputs, targets: Tensor) -> Tensor:
    """Packs the inputs into one tensor, whose shape never changes.

    Its columns are the sample's key, its length, its tokens, and its source if it has one.
    """
    tokens, source, keys, _ = inputs
    lengths = labelled_lengths(targets)
    front = torch.stack([torch.zeros_like(lengths) if keys is None else keys, lengths], dim=1)
    return torch.cat([front, tokens] if source is None else [front, tokens, source], dim=1)


def unpack(message: Tensor, seq_len: int, dropout: bool) -> Inputs:
    front, tokens, source = message.tensor_split([FRONT_COLUMNS, FRONT_COLUMNS + seq_len], dim=1)
    keys, lengths = front.unbind(dim=1)
    return Inputs(tokens, source if source.shape[1] else None, keys if dropout else None, lengths)
