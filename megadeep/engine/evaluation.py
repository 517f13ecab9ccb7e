"""A model's loss on any layout, for training and for `megadeep eval`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

import torch
import torch.distributed as dist
from torch import Tensor

from megadeep.engine import messages
from megadeep.engine.links import Links
from megadeep.model.stage import Inputs, MicroBatch, Stage
from megadeep.parallel.mesh import Mesh
from megadeep.schedules.schedule import Schedule
from megadeep.schedules.transfers import Transfer, evaluation_program

_ROUND_PER_RANK = 16  # So many micro-batches are read at once for each pipeline rank.

Observer = Callable[[Inputs, Tensor, Tensor], None]
"""It gets a micro-batch's inputs, the stream that the head reads, and the targets, [sequences, tokens]."""


class Evaluator:
    """Runs forward passes through the pipeline. Building it is collective, and makes a process group."""

    def __init__(
        self, stage: Stage, mesh: Mesh, shape: tuple[int, int], schedule: Schedule | None = None
    ) -> None:
        """`shape` is a micro-batch's: sequences, and tokens in each. By default a rank holds one stage."""
        self.stage, self.mesh, self.shape = stage, mesh, shape
        self.schedule, self.links = (
            schedule or Schedule(ranks=mesh.size("pipeline")),
            Links(stage, mesh, shape),
        )

    def connect(self) -> None:
        """On GPUs, uses each link and group of an evaluation once, as `Engine.connect` does for a step."""
        runtime, links = self.stage.runtime, self.links
        if links.device.type == "cuda":
            config, tokens = self.stage.spec.config, runtime.context_group.rows(math.prod(self.shape))
            for width in sorted({config.hidden, config.stream_width}):  # the layers', and the tables'
                runtime.group.connect(tokens, width, runtime.dtype, links.device)
            if self.stage.plans[-1].last:
                self.stage.head.connect(tokens, runtime.dtype)
            self.stage.connect_context(self.shape)
            if config.experts:
                rows = tokens * config.experts.active
                runtime.expert_group.connect(
                    config.experts.count, rows, config.hidden, runtime.dtype, links.device
                )
            links.connect(evaluation_program(self.schedule, links.place, 1))
            dist.all_reduce(self._new_totals())

    @torch.no_grad()
    def summed_loss(
        self,
        batches: Iterable[MicroBatch],
        count: int,
        dropout: bool = False,
        on_progress: Callable[[], None] = lambda: None,
        observe: Observer | None = None,
    ) -> tuple[float, int]:
        """The cross-entropy and the counted tokens of `count` micro-batches on each data rank.

        It is collective. Only the ranks of the first and the last stage read `batches`, and only those of
        the last call `observe`.
        """
        stage, links, batches = self.stage, self.links, iter(batches)
        totals = self._new_totals()
        for size in map(len, self.rounds(count)):
            read = list(islice(batches, size)) if links.place == 0 or stage.plans[-1].last else []
            shared, targets = links.load([(messages.pack(*batch), batch[1]) for batch in read], size)
            inputs = [messages.unpack(message, self.shape[1], dropout) for message in shared]
            for index, stream in self.last_streams(inputs, on_progress):
                wanted = stage.held_targets(targets[index])
                add_losses(totals, stage, stage.head.cross_entropy(stream, wanted), wanted)
                if observe:
                    observe(inputs[index], stream, targets[index])
        links.finish()
        dist.all_reduce(totals)
        loss, tokens = totals.tolist()
        return loss, int(tokens)

    def rounds(self, count: int) -> list[range]:
        """Divides `count` micro-batches into the groups that are on the device at one time."""
        at_once = _ROUND_PER_RANK * self.schedule.ranks
        return [range(first, min(first + at_once, count)) for first in range(0, count, at_once)]

    def last_streams(
        self, inputs: Sequence[Inputs], on_progress: Callable[[], None]
    ) -> Iterator[tuple[int, Tensor]]:
        """Runs this rank's forward passes and transfers for one round. Every rank must exhaust it.

        On the last stage's rank, it yields each micro-batch's index and the stream that the head reads.
        """
        stage, links = self.stage, self.links
        for each in evaluation_program(self.schedule, links.place, len(inputs)):
            if isinstance(each, Transfer):
                links.begin(each)
                continue
            stream = stage(inputs[each.micro_batch], links.take(each), each.chunk)
            if stage.plans[each.chunk].last:
                yield each.micro_batch, stream
            else:
                links.put(each, stream)
            on_progress()

    def _new_totals(self) -> Tensor:
        return torch.zeros(2, dtype=torch.float64, device=self.links.device)


def add_losses(totals: Tensor, stage: Stage, losses: Tensor, targets: Tensor) -> None:
    """Adds a micro-batch to `totals`, [loss, counted tokens], on one of the tensor ranks that all have it."""
    if stage.runtime.group.rank == 0:
        totals += torch.stack([losses.detach().sum(dtype=torch.float64), (targets >= 0).sum()])
