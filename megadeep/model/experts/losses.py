"""The terms that a router adds to the loss. Each belongs to one sequence, so none depends on the layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.config.experts import ExpertsConfig
from megadeep.model.own.losses import Terms


def router_losses(logits: Tensor, experts: Tensor, counted: Tensor, config: ExpertsConfig) -> Terms:
    """`counted` is [sequences, length], and false for padding. The others have a row for each token."""
    weights = (counted / counted.sum(dim=1, keepdim=True).clamp(min=1))[..., None]

    def mean(of_tokens: Tensor) -> Tensor:
        return (of_tokens.unflatten(0, counted.shape) * weights).sum(dim=1)

    terms = []
    if config.balance == "sequence":
        chosen = (experts[..., None] == torch.arange(config.count, device=experts.device)).any(dim=1)
        loads = mean(chosen) * (config.count / config.active)
        scores = mean((F.logsigmoid(logits) if config.scores == "sigmoid" else logits).softmax(dim=1))
        terms.append(("balance", config.balance_weight * (loads * scores).sum(dim=1)))
    if config.z_loss:
        squares = logits.logsumexp(dim=1, keepdim=True).square()
        terms.append(("router_z", config.z_loss * mean(squares)[:, 0]))
    return terms
