"""The terms that a router adds to the loss. Each belongs to one sequence, so none depends on the layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megadeep.config.experts import ExpertsConfig
from megadeep.model.own.losses import Terms
from megadeep.parallel.context.group import ContextGroup


def router_losses(
    logits: Tensor, experts: Tensor, counted: Tensor, config: ExpertsConfig, group: ContextGroup
) -> Terms:
    """`counted` is [sequences, length], and false for padding. The others have a row for each held token.

    The context ranks' terms add up to the sequences'.
    """
    weights = counted / counted.sum(dim=1, keepdim=True).clamp(min=1)
    if group.size > 1:
        numbers = torch.arange(len(counted), device=counted.device)
        sequences = group.held(numbers[:, None].expand_as(counted).flatten())
        weights = (sequences == numbers[:, None]) * group.held(weights.flatten())

    def mean(of_tokens: Tensor) -> Tensor:
        if group.size > 1:
            return weights @ of_tokens.to(weights.dtype)
        return (of_tokens.unflatten(0, counted.shape) * weights[..., None]).sum(dim=1)

    terms = []
    if config.balance == "sequence":
        chosen = (experts[..., None] == torch.arange(config.count, device=experts.device)).any(dim=1)
        loads = group.sum(mean(chosen)) * (config.count / config.active)
        scores = mean((F.logsigmoid(logits) if config.scores == "sigmoid" else logits).softmax(dim=1))
        terms.append(("balance", config.balance_weight * (loads * scores).sum(dim=1)))
    if config.z_loss:
        squares = logits.logsumexp(dim=1, keepdim=True).square()
        terms.append(("router_z", config.z_loss * mean(squares)[:, 0]))
    return terms
