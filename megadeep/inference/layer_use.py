"""`eval --layers`: the loss with each layer skipped, and the angle by which each layer turns the stream.

A skipped layer loses its branches and keeps the stream's norms. Their weights and biases are the coordinates
in which the next layer reads the stream, and say nothing of this layer's work.

A micro-batch holds copies of one sequence. Copy i skips layer `first` + i, counted over both stacks, and up
to there it is the whole model. So the next micro-batch, whose `first` is higher, need not repeat the layers
below: L layers cost L² / 2 layer passes for each sequence.
"""

from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from megadeep.config.layout import BATCH
from megadeep.data.sampling.samples import ValidationSamples
from megadeep.engine.evaluation import Evaluator
from megadeep.model.context import Context
from megadeep.model.residual import Stream
from megadeep.model.stack import Block, StackPart
from megadeep.model.stage import Inputs, MicroBatch, Stage
from megadeep.parallel.mesh import Mesh
from megadeep.rules import StackName
from megadeep.train.batches import as_tensors

_LEAST_TOKENS = 1024  # in a micro-batch, so that short sequences do not leave the time to Python


class _Pass(NamedTuple):
    """One micro-batch, of which it holds one copy."""

    first: int
    inputs: Inputs
    targets: Tensor


def measure_layers(
    stage: Stage,
    samples: ValidationSamples,
    mesh: Mesh,
    shape: tuple[int, int],
    on_progress: Callable[[], None],
) -> list[dict[str, Any]]:
    """A record for each layer of the model. It is collective, and leaves `stage` fit for nothing else."""
    layers = [(depth.stack, number) for depth in stage.spec.config.stacks for number in range(depth.layers)]
    copies = min(len(layers), max(shape[0], _LEAST_TOKENS // shape[1]))
    firsts, rounds = range(0, len(layers), copies), range(0, len(samples), mesh.size(*BATCH))
    data_rank = mesh.index(*BATCH)

    def passes() -> Iterator[_Pass]:
        for start in rounds:
            inputs, targets = as_tensors(samples.batch([start + data_rank]), None)
            yield from (_Pass(first, inputs, targets) for first in firsts)

    def micro_batches() -> Iterator[MicroBatch]:
        for _, inputs, targets in passes():
            repeated = (None if rows is None else rows.repeat(copies, 1) for rows in inputs[1:])
            yield Inputs(inputs.tokens.repeat(copies, 1), *repeated), targets.repeat(copies, 1)

    meter = _Meter(stage, copies, passes())
    evaluator = Evaluator(stage, mesh, (copies, shape[1]))
    evaluator.connect()
    evaluator.summed_loss(micro_batches(), len(rounds) * len(firsts), on_progress=on_progress)
    return [
        {"stack": stack, "layer": number, "loss_skipped": loss, "angle_degrees": angle}
        for (stack, number), loss, angle in zip(layers, *meter.means(), strict=True)
    ]


class _Meter:
    """Hooks into a stage, makes each copy skip its layer, and sums what it sees."""

    def __init__(self, stage: Stage, copies: int, passes: Iterator[_Pass]) -> None:
        self.stage, self.copies, self.passes = stage, copies, passes
        stacks = stage.spec.config.stacks
        starts = [0, *accumulate(depth.layers for depth in stacks)]
        # For each layer: a sum over tokens, and their number.
        self.losses, self.angles = self.sums = torch.zeros(
            2, starts[-1], 2, dtype=torch.float64, device=stage.runtime.backend.device
        )
        self.reached: dict[StackName, tuple[int, Tensor]] = {}  # the last layer measured here, and its output
        start_of = {depth.stack: start for depth, start in zip(stacks, starts, strict=False)}
        for part in [module for module in stage.modules() if isinstance(module, StackPart)]:
            for number, block in list(part.layers.items()):
                assert isinstance(block, Block)
                part.layers[number] = _Metered(block, part.stack, start_of[part.stack] + int(number), self)
        stage.register_forward_pre_hook(self._begin)
        stage.register_forward_hook(self._end)

    def means(self) -> list[list[float]]:
        """The losses and the angles. Tensor ranks all hold the same sums, which cancels in a mean."""
        dist.all_reduce(self.sums)
        return (self.sums[..., 0] / self.sums[..., 1]).tolist()

    def run(self, block: Block, stack: StackName, layer: int, x: Stream, context: Context) -> Stream:
        copy = layer - self.first
        if copy < 0:
            reached, output = self.reached[stack]
            return Stream(torch.cat([output] * self.copies)) if layer == reached else x
        out: Stream = block(x, context)
        if copy >= self.copies:
            return out
        skipped = block.without_branches(x.exact.chunk(self.copies)[copy])
        after = out.exact.chunk(self.copies)[copy]
        self.reached[stack] = layer, after.clone()
        self.angles[layer] += _sum_and_count(_degrees(skipped, after), self.real[stack])
        after.copy_(skipped)
        return Stream(out.exact)

    def _begin(self, stage: Stage, arguments: object) -> None:
        self.first, inputs, targets = next(self.passes)
        device, pad_id = self.sums.device, stage.spec.vocabulary.pad_id
        self.targets, encoded = (
            targets[0].to(device),
            inputs.tokens if inputs.source is None else inputs.source,
        )
        unpadded = encoded[0].to(device) != (-1 if pad_id is None else pad_id)
        counted = self.targets >= 0
        self.real = {"decoder": counted, "encoder": unpadded & counted.any()}

    def _end(self, stage: Stage, arguments: object, stream: Tensor) -> None:
        if stage.plans[-1].last:
            losses = stage.head.cross_entropy(stream, self.targets.repeat(self.copies)).view(self.copies, -1)
            sums = self.losses[self.first : self.first + self.copies]
            sums += _sum_and_count(losses[: len(sums)], self.targets >= 0)


class _Metered(nn.Module):
    compiles = False  # `run_layer` asks this of a block, and its window.

    def __init__(self, block: Block, stack: StackName, layer: int, meter: _Meter) -> None:
        super().__init__()
        self.block, self.stack, self.layer, self.meter = block, stack, layer, meter
        self.window = block.window

    def forward(self, x: Stream, context: Context) -> Stream:
        return self.meter.run(self.block, self.stack, self.layer, x, context)


def _degrees(a: Tensor, b: Tensor) -> Tensor:
    """Returns the angles between the rows of a and b. An arc cosine would lose a deep model's small ones."""
    a, b = F.normalize(a.flatten(1), dim=1), F.normalize(b.flatten(1), dim=1)
    return torch.rad2deg(2 * torch.atan2((a - b).norm(dim=1), (a + b).norm(dim=1)))


def _sum_and_count(values: Tensor, counted: Tensor) -> Tensor:
    """[..., tokens] to [..., 2]."""
    total = values.where(counted, 0).sum(dim=-1, dtype=torch.float64)
    return torch.stack([total, counted.sum(dtype=torch.float64).expand_as(total)], dim=-1)
