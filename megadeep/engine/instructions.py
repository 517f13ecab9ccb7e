"""A rank's part of a pipeline schedule, as instructions for DeepSpeed's engine."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from deepspeed.runtime.pipe.schedule import OptimizerStep, PipeInstruction, PipeSchedule, ReduceGrads
from torch import Tensor

from megadeep.engine.links import Links
from megadeep.engine.stage_passes import StagePasses
from megadeep.schedules.orders import Pass
from megadeep.schedules.schedule import Schedule
from megadeep.schedules.transfers import training_program


class LoadBatches(PipeInstruction):
    pass


class RunPass(PipeInstruction):
    pass


class BeginTransfer(PipeInstruction):
    pass


class FinishTransfers(PipeInstruction):
    pass


class RankSchedule(PipeSchedule):
    """The same instructions for every step, and what carries out those that are ours."""

    def __init__(self, schedule: Schedule, micro_batches: int, passes: StagePasses, links: Links) -> None:
        super().__init__(micro_batches, schedule.ranks, links.place)
        self.passes, self.links = passes, links
        self._messages: Sequence[Tensor] = ()
        self._targets: Sequence[Tensor] = ()
        self._program = [
            RunPass(what=each) if isinstance(each, Pass) else BeginTransfer(transfer=each)
            for each in training_program(schedule, links.place, micro_batches)
        ]

    def steps(self) -> Iterator[list[PipeInstruction]]:
        yield [LoadBatches(), *self._program, FinishTransfers(), ReduceGrads(), OptimizerStep()]

    def __iter__(self) -> Iterator[list[PipeInstruction]]:
        return self.steps()

    def num_pipe_buffers(self) -> int:
        return 0

    def load(self, batches: Iterable[tuple[Tensor, Tensor]]) -> None:
        """Each micro-batch's packed inputs and targets. Only the first and the last stage need any."""
        self._messages, self._targets = self.links.load(list(batches), self.micro_batches)

    def run(self, what: Pass) -> None:
        (kind, chunk, number), passes, links = what, self.passes, self.links
        if kind == "forward":
            targets = self._targets[number] if passes.stage.plans[chunk].last else None
            links.put(what, passes.forward(chunk, number, self._messages[number], links.take(what), targets))
        elif kind == "backward":
            links.put(what, passes.backward(chunk, number, links.take(what)))
        else:
            passes.weights(chunk, number)


# Each takes an engine whose `schedule` is a `RankSchedule`.
OUR_INSTRUCTIONS: dict[type, Callable[..., None]] = {
    LoadBatches: lambda engine: engine.schedule.load(engine.data_iterator or ()),  # none on a middle rank
    RunPass: lambda engine, what: engine.schedule.run(what),
    BeginTransfer: lambda engine, transfer: engine.schedule.links.begin(transfer),
    FinishTransfers: lambda engine: engine.schedule.links.finish(),
}
