"""A rank's graphs over a run: when they are captured, checked, replayed and given up."""

import socket
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from megadeep.graphs.part import Operands, Part
from megadeep.graphs.slot import Slot
from megadeep.graphs.trial import Trial
from megadeep.model.stage import Inputs, Stage
from megadeep.rules import StackName
from megadeep.text import byte_size
from megadeep.world import World

_SPARE_FACTOR = 4  # With this many times their memory free, the graphs stay during an eager step.


class StageGraphs:
    """Replays a stage's layers in training steps. Its methods are collective."""

    def __init__(
        self,
        stage: Stage,
        sequences: int,
        in_flight: Sequence[int],
        defers_weights: bool,
        world: World,
        report: Callable[[bool, str], None],
        gradient_pool: Sequence[Tensor] = (),
    ) -> None:
        """`in_flight` counts micro-batches by chunk. `report` learns whether graphs are used, and why."""
        self.stage, self.in_flight, self.world, self.report = stage, in_flight, world, report
        self.parts = [
            Part(stage, depth.stack, chunk, sequences, defers_weights, tuple(gradient_pool))
            for chunk, plan in enumerate(stage.plans)
            for depth in plan.layers
        ]
        self.trusted: bool | None = None  # None until the first replay has been compared
        self._fit_beside_eager = False
        self._document_slots: int | None = None  # as captured
        self._slots: dict[tuple[StackName, int], list[Slot]] = {}
        self._stream = torch.cuda.Stream()

    @contextmanager
    def replaying(self, monitored: bool, await_weights: Callable[[], None]) -> Iterator[None]:
        """Encloses a step's passes. The gradients must be zero, and no pipeline transfer under way."""
        if not (self._fit_beside_eager if monitored else self._hold_the_documents()):
            self.release()
        if not monitored and not self._slots and self.trusted is not False:
            await_weights()
            self._start()
        if self._slots and not monitored:
            free = {key: deque(slots) for key, slots in self._slots.items()}
            self.stage.replay = partial(_in_a_free_slot, free)
        try:
            yield
        finally:
            self.stage.replay = None

    def release(self) -> None:
        """Gives back their memory. NCCL cannot shut down while a graph holds one of its collectives."""
        if self._slots:
            torch.cuda.synchronize()
            self.abandon()
            torch.cuda.empty_cache()

    def abandon(self) -> None:
        """Frees the graphs like `release`, but without waiting for the device, as a failed job must."""
        for graph in self._graphs():
            graph.reset()
        self._slots = {}

    def _hold_the_documents(self) -> bool:
        """Whether the captured attention has room for this step's, and takes them in the same form."""
        needed, captured = self.stage.document_slots, self._document_slots
        return needed <= captured if needed and captured else needed == captured

    def _start(self) -> None:
        """Captures the graphs and, the first time, decides whether to trust them.

        Only that decision involves all ranks. Later, one tensor group may capture anew by itself.
        """
        self._document_slots = self.stage.document_slots
        self._clear_gradients()
        with self._as_in_a_capture():
            trials = [Trial(part) for part in self.parts]
        torch.cuda.empty_cache()  # What is cached for one stream or pool is of no use to another.
        if self.trusted:
            self._capture()
        else:
            self._decide(trials)
        self._clear_gradients()

    def _decide(self, trials: list[Trial]) -> None:
        """A capture sends nothing, so it may fail on some ranks only. A replay needs them all."""
        before, problem = torch.cuda.memory_reserved(), ""
        try:
            self._capture(wary=True)
        except RuntimeError as error:
            problem = f"the capture failed: {str(error).strip().splitlines()[0]}"
        held = torch.cuda.memory_reserved() - before
        if not (problem := self._on_any_rank(problem)):
            found = [trial.mismatch(self._slots[trial.part.stack, trial.part.chunk]) for trial in trials]
            problem = self._on_any_rank(next(filter(None, found), ""))
        self.trusted = not problem
        if problem:
            self.release()
            self.report(False, problem)
            return
        tight = torch.cuda.mem_get_info()[0] < _SPARE_FACTOR * held
        count, held, any_tight = self.world.max([len(self._graphs()), held, tight])
        self._fit_beside_eager = not any_tight
        text = f"a replay matches the eager pass; a rank has up to {count:,} graphs, in {byte_size(held)}"
        self.report(True, text + ("; they make way for each monitored step" if any_tight else ""))

    def _capture(self, wary: bool = False) -> None:
        for part in self.parts:
            sample, count = part.sample(seed=1), self.in_flight[part.chunk]  # other values than the trial's
            self._slots[part.stack, part.chunk] = [Slot(part, *sample) for _ in range(count)]
        with self._as_in_a_capture(), _refusing_synchronisations(wary):
            for slots in self._slots.values():
                for slot in slots:
                    slot.capture()

    @contextmanager
    def _as_in_a_capture(self) -> Iterator[None]:
        """The warm-up needs it too: cuBLAS and cuDNN set themselves up for each stream and thread."""
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream), torch.autograd.set_multithreading_enabled(False):
            yield
        torch.cuda.synchronize()

    def _graphs(self) -> list[torch.cuda.CUDAGraph]:
        return [graph for slots in self._slots.values() for slot in slots for graph in slot.graphs]

    def _on_any_rank(self, problem: str) -> str:
        if not self.world.max([bool(problem)])[0]:
            return ""
        mine = problem and f"on rank {self.world.rank} ({socket.gethostname()}), {problem}"
        return next(filter(None, self.world.all_gather(mine)))

    def _clear_gradients(self) -> None:
        for part in self.parts:
            for gradient in part.gradients.values():
                gradient.zero_()


def _in_a_free_slot(
    free: dict[tuple[StackName, int], deque[Slot]],
    stack: StackName,
    chunk: int,
    x: Tensor,
    encoded: Tensor | None,
    inputs: Inputs,
) -> Tensor:
    slot = free[stack, chunk].popleft()
    return slot(Operands(x, encoded, inputs), when_free=partial(free[stack, chunk].append, slot))


@contextmanager
def _refusing_synchronisations(refusing: bool) -> Iterator[None]:
    """Makes PyTorch raise on a synchronising call, in all threads, before that spoils the capture."""
    if not refusing:
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
