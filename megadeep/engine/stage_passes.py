"""The passes of a training step, on one rank. They know no schedule, and send nothing to other stages."""

from typing import cast

import torch
from torch import Tensor

from megadeep.config.training import TrainConfig
from megadeep.engine import messages
from megadeep.engine.evaluation import add_losses
from megadeep.model.own.loss_class import LossClass, OwnLoss
from megadeep.model.stage import Stage
from megadeep.ops.deferral import Deferred, catch_up
from megadeep.schedules.schedule import Schedule


class StagePasses:
    """Runs one pass of a chunk and micro-batch at a time, and keeps what its later passes need."""

    def __init__(self, stage: Stage, train: TrainConfig, totals: Tensor, defers_weights: bool) -> None:
        """The last stage adds its loss and its counted tokens to `totals`."""
        self.stage, self.train, self.totals, self.defers_weights = stage, train, totals, defers_weights
        self.loss_weight = 1.0
        self._own_loss = None
        if train.loss_class and stage.plans[-1].last:
            own = LossClass.of(train.loss_class, stage.spec.config, stage.spec.vocabulary.size)
            self._own_loss = OwnLoss(own, train, stage.head)
        # The ends of each autograd graph, and the output's gradient if the forward pass has found it.
        self._ends: dict[tuple[int, int], tuple[Tensor | None, Tensor, Tensor | None]] = {}
        self._deferred: dict[tuple[int, int], Deferred] = {}

    def forward(
        self, chunk: int, micro_batch: int, message: Tensor, received: Tensor | None, targets: Tensor | None
    ) -> Tensor | None:
        """The stream for the next stage. The first stage has received none, and only the last has targets."""
        if received is not None:
            received.requires_grad_()
        output = self.stage(messages.unpack(message, self.stage.spec.seq_len, dropout=True), received, chunk)
        if targets is None:
            self._ends[chunk, micro_batch] = received, output, None
            return output
        self._ends[chunk, micro_batch] = received, *self._score(output, self.stage.held_targets(targets))
        return None

    def backward(self, chunk: int, micro_batch: int, gradient: Tensor | None) -> Tensor | None:
        """Runs a backward pass from the output's gradient, and returns the received input's, if any."""
        received, output, known = self._ends.pop((chunk, micro_batch))
        gradient = gradient if known is None else known
        if self.defers_weights:
            with self.stage.deferral.collecting() as self._deferred[chunk, micro_batch]:
                output.backward(gradient)
        else:
            output.backward(gradient)
        return None if received is None else received.grad

    def weights(self, chunk: int, micro_batch: int) -> None:
        """Adds the weights' gradients that `backward` has put off."""
        catch_up(self._deferred.pop((chunk, micro_batch)))

    def _score(self, stream: Tensor, targets: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns where the backward pass starts, with its gradient unless that is the loss.

        Where the logits come in chunks, each goes backward at once, so none is kept or computed twice.
        """
        chunks = self.stage.head.chunks(stream.detach(), targets)
        if len(chunks) == 1:
            return self._loss(stream, targets), None
        for rows, wanted in chunks:
            self._loss(rows.requires_grad_(), wanted).backward()
        return stream, torch.cat([cast(Tensor, rows.grad) for rows, _ in chunks])

    def _loss(self, stream: Tensor, targets: Tensor) -> Tensor:
        if self._own_loss is None:
            penalties = self.train.label_smoothing, self.train.z_loss
            losses = self.stage.head.cross_entropy(stream, targets, *penalties)
        else:
            losses = self._own_loss(stream, targets)
        add_losses(self.totals, self.stage, losses, targets)
        return losses.sum() * self.loss_weight


def describe_schedule(schedule: Schedule, stage: Stage, pools_gradients: bool = False) -> str:
    """Describes the schedule for the log, and says which weight gradients it cannot defer."""
    if not schedule.defers_weights:
        return str(schedule)
    if stage.runtime.compile or stage.runtime.recompute_every == 1:
        cause = "train.compile" if stage.runtime.compile else "parallel.recompute=full"
        return f"{schedule}; under {cause} it defers no weight gradient, and is no faster than interleaved"
    blocks = stage.blocks().items()
    if pools_gradients and not any(stage.defers(number, block, wholly=True) for (_, number), block in blocks):
        return (
            f"{schedule}; it defers no weight gradient of this stage, and is no faster than interleaved: "
            "under parallel.zero or parallel.offload, only built-in layers on the tuned kernels defer theirs"
        )
    kept = ["the head"]
    kept += ["recomputed layers"] if stage.runtime.recompute_every else []
    kept += ["your own classes"] if stage.spec.config.own_branches else []
    return f"{schedule}; it defers weight gradients, except those of {' and '.join(kept)}"
