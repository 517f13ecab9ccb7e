"""Building the class that `train.loss_class` names, trying it before a run, and training with it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megadeep.config.model import ModelConfig
from megadeep.config.own_code import import_class, reporting
from megadeep.config.training import TrainConfig
from megadeep.model.loss import Loss
from megadeep.model.own.checks import Checks
from megadeep.model.own.classes import OwnClass
from megadeep.model.own.losses import with_terms
from megadeep.parallel.vocabulary import VocabularyTable

# Few enough that one token of another weight moves their mean by far more than rounding does.
_TOKENS_AT_ONCE = 61


@dataclass(frozen=True)
class LossClass(OwnClass):
    """The class that `train.loss_class` names."""

    name: str

    @classmethod
    def of(cls, name: str, model: ModelConfig, vocab_size: int) -> "LossClass":
        return cls("loss_class", model.model_copy(update={"vocab_size": vocab_size}), name)

    def __str__(self) -> str:
        return f"train.loss_class={self.name}"

    def imported(self) -> type:
        return import_class(str(self), Loss, "the model's config as its one argument", arguments=1)


class OwnLoss:
    """A user's loss on the last pipeline stage. Each tensor rank computes it for all tokens."""

    def __init__(self, own: LossClass, train: TrainConfig, head: VocabularyTable) -> None:
        self.head, self.train = head, train
        self.module = own.build("loss").to(head.backend.device)

    def __call__(self, x: Tensor, targets: Tensor) -> Tensor:
        """Returns each token's loss, or 0 where its target is negative, as `head.cross_entropy` does."""
        cross_entropy, log_z = self.head.cross_entropy_and_log_z(x, targets, self.train.label_smoothing)
        # Picking out the tokens that have a label would make the host wait for their number.
        losses: Tensor = self.module(cross_entropy, log_z, targets.long().clamp(min=0))
        if self.train.z_loss:
            losses = losses + self.train.z_loss * log_z.square()
        return losses.where(targets >= 0, 0.0)


@torch.inference_mode(False)
@torch.enable_grad()
def try_loss(own: LossClass, device: torch.device) -> None:
    """Raises if the class cannot be trained with, or if its result would depend on the layout."""
    with reporting(f"{own} failed in its trial"):
        _LossTrial(own, device).run()


class _LossTrial(Checks):
    """A loss, on made-up tokens among whose labels is every id of the vocabulary."""

    def run(self) -> None:
        if type(self.module).forward is Loss.forward:
            self.refuse("must define forward(self, cross_entropy, log_z, labels)")
        for name, _ in self.module.named_parameters():
            self.refuse(f"has the parameter {name}, but a loss is not trained; make a constant a buffer")
        self.module.to(self.device)
        ids = self.own.config.vocab_size or 1
        labels = torch.arange(max(ids, 2 * _TOKENS_AT_ONCE), device=self.device) % ids
        tokens = (3 * self.noise(labels.shape)).abs() + 0.01, 8 + self.noise(labels.shape), labels

        draws, before = self._generator_state(), self._buffers()
        whole = self._call(*tokens)
        if not torch.equal(draws, self._generator_state()):
            self.refuse("draws random numbers, which would depend on the layout")
        for name, now in self._buffers().items():
            if name not in before or not torch.equal(now, before[name]):
                self.refuse(f"changes {name} in a forward pass; such state would depend on the layout")
        self.check_repeat(lambda first: self.module(first, *tokens[1:]), tokens[0], whole[0])
        if not _same(self._call(*tokens), whole):
            self.refuse("gives another result each time, so the result would depend on the layout")
        pieces = zip(*(values.split(_TOKENS_AT_ONCE) for values in tokens), strict=True)
        if not _same(torch.cat([self._call(*piece) for piece in pieces], dim=1), whole):
            self.refuse(
                "mixes tokens, so its result would depend on the micro-batch. A token's loss may depend only "
                "on its own three values; to normalise weights, divide them by a constant"
            )

    def _call(self, cross_entropy: Tensor, log_z: Tensor, labels: Tensor) -> Tensor:
        """Returns [3, tokens]: the losses, and their gradients by the cross-entropy and by log Z."""
        leaves = [values.clone().requires_grad_() for values in (cross_entropy, log_z)]
        given = [values.clone() for values in (*leaves, labels)]
        out, terms = with_terms(lambda: self.module(*given))
        if terms:
            self.refuse("calls add_loss, which is for layers; add the term to the values that it returns")
        if not isinstance(out, Tensor) or out.shape != labels.shape or not out.is_floating_point():
            self.refuse(
                f"must return one floating-point value for each token, but gave {_described(out)} for "
                f"{len(labels)} tokens; megadeep takes the mean over the whole batch"
            )
        if any(values._version for values in given):
            self.refuse("changes its arguments in place, and the backward pass still needs them")
        grads = torch.autograd.grad(out.sum(), leaves, allow_unused=True) if out.requires_grad else ()
        if all(grad is None for grad in grads):
            self.refuse("returns values with no gradient through cross_entropy or log_z")
        filled = (torch.zeros_like(log_z) if grad is None else grad for grad in grads)
        return torch.stack([out.detach().float(), *filled])

    def _buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in self.module.named_buffers()}


def _same(found: Tensor, expected: Tensor) -> bool:
    """Compares token by token, because a norm over a whole vocabulary would hide a few wrong ones."""
    rounding = 1e-5 * expected.nan_to_num(0, 0, 0).abs().mean(dim=1, keepdim=True)
    is_near = (found - expected).abs() <= 1e-4 * expected.abs() + rounding
    return bool((is_near | ~(found.isfinite() | expected.isfinite())).all())


def _described(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
