"""`Inputs` as the one integer tensor that the first stage hands to the others."""

import torch
from torch import Tensor

from megadeep.model.stage import Inputs


def pack(inputs: Inputs) -> Tensor:
    """Packs the inputs into one tensor, whose shape never changes.

    Its columns are the sample's key, its tokens, and its source if it has one.
    """
    tokens, source, keys = inputs
    key_column = torch.zeros_like(tokens[:, :1]) if keys is None else keys.unsqueeze(1)
    return torch.cat([key_column, tokens] if source is None else [key_column, tokens, source], dim=1)


def unpack(message: Tensor, seq_len: int, dropout: bool) -> Inputs:
    keys, tokens, source = message.tensor_split([1, 1 + seq_len], dim=1)
    return Inputs(tokens, source if source.shape[1] else None, keys.squeeze(1) if dropout else None)
