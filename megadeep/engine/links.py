"""The transfers between pipeline ranks. They run beside the passes, and every shape is known beforehand."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from megadeep.engine.messages import FRONT_COLUMNS
from megadeep.model.cuts import streams_crossing
from megadeep.model.stage import Stage
from megadeep.monitor.time_shares import PIPELINE_WAIT
from megadeep.ops import compat
from megadeep.parallel.mesh import Mesh
from megadeep.schedules.orders import Kind, Pass
from megadeep.schedules.transfers import TRANSFER_CTAS, Program, Transfer

# An older send is waited for, to free its tensor. By then it has ended, unless its receiver is far behind.
_OPEN_SENDS = 4


class Links:
    """Carries the result of a pass to the pass that reads it. Building it is collective."""

    def __init__(self, stage: Stage, mesh: Mesh, shape: tuple[int, int]) -> None:
        """`shape` is a micro-batch's: its sequences, and the tokens in each."""
        self.stage, self.shape, self.device = stage, shape, stage.runtime.backend.device
        self.group, self.place, self.ranks = (
            stage.runtime.group,
            mesh.index("pipeline"),
            mesh.members("pipeline"),
        )
        # NCCL runs a pair's transfers in one group one by one. With a group for each direction, a receive
        # that has begun early holds up no send.
        ctas = TRANSFER_CTAS if self.device.type == "cuda" else None
        self._to_earlier, self._to_later = (
            mesh.new_group("pipeline", max_ctas=ctas) if self.ranks[1:] else None for _ in range(2)
        )
        # Tensor ranks that all hold the whole stream send a part each, and gather it over their faster links.
        self._parts = 1 if self.group.sequence else self.group.size
        self._results: dict[Pass, Tensor] = {}
        self._inputs: dict[Pass, tuple[Tensor, Any]] = {}
        self._sends: deque[tuple[Tensor, Any]] = deque()

    def load(
        self, batches: Sequence[tuple[Tensor, Tensor]], count: int
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Returns `count` micro-batches' packed inputs and targets, on the device.

        Only the last stage's rank gets targets, and only the first and the last stage's ranks need `batches`.
        The inputs are passed on to the next pipeline rank at once.
        """
        if self.place == 0:
            inputs = self.on_device([message for message, _ in batches])
        else:
            (sequences, length), stacks = self.shape, len(self.stage.spec.config.stacks)
            columns = FRONT_COLUMNS + length * stacks
            inputs = torch.empty(count, sequences, columns, dtype=torch.int64, device=self.device)
            _wait(self._receive(inputs, self.place - 1))
        if self.place + 1 < len(self.ranks):
            self._send(inputs, self.place + 1)
        if not self.stage.plans[-1].last:
            return inputs.unbind(), ()
        return inputs.unbind(), self.on_device([targets for _, targets in batches]).unbind()

    def put(self, source: Pass, result: Tensor | None) -> None:
        """Keeps a pass's result, if it has one, for its transfer."""
        if result is not None:
            self._results[source] = result.detach().contiguous()

    def begin(self, transfer: Transfer) -> None:
        sender, source, receiver, target = transfer
        if sender == receiver:
            self._inputs[target] = self._results.pop(source), None
        elif sender == self.place:
            self._send(self._own_part(self._results.pop(source)), receiver)
        else:
            stream = self._empty_input(target)
            self._inputs[target] = stream, self._receive(self._own_part(stream), sender)

    def take(self, target: Pass) -> Tensor | None:
        """A pass's input, if another stage gives it one. On a GPU, the device waits and the host does not."""
        stream, work = self._inputs.pop(target, (None, None))
        if stream is not None and work is not None:
            _wait(work)
            if self._parts > 1:
                compat.all_gather(stream.view(-1), self._own_part(stream), self.group.process_group)
        return stream

    def connect(self, program: Program) -> None:
        """Makes the transfers of a program's first micro-batch, on zeros. They use every link that it has."""
        for each in program:
            if isinstance(each, Transfer) and each.source.micro_batch == 0:
                if each.sender == self.place:  # A pass gives what the opposite pass of its chunk takes.
                    opposite: Kind = "backward" if each.source.kind == "forward" else "forward"
                    self.put(each.source, self._empty_input(each.source._replace(kind=opposite)).zero_())
                self.begin(each)
                if each.receiver == self.place:
                    self.take(each.target)
        self.finish()

    def finish(self) -> None:
        """Waits for the last sends."""
        while self._sends:
            _wait(self._sends.popleft()[1])

    def on_device(self, parts: list[Tensor]) -> Tensor:
        """Stacks and copies the parts from pinned memory, so that the host need not wait for the GPU."""
        stacked = torch.stack(parts)
        return (
            stacked.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else stacked
        )

    def _send(self, tensor: Tensor, receiver: int) -> None:
        if len(self._sends) == _OPEN_SENDS:
            _wait(self._sends.popleft()[1])
        group = self._to_earlier if receiver < self.place else self._to_later
        self._sends.append((tensor, dist.isend(tensor, self.ranks[receiver], group)))

    def _receive(self, tensor: Tensor, sender: int) -> Any:
        group = self._to_earlier if sender > self.place else self._to_later
        return dist.irecv(tensor, self.ranks[sender], group)

    def _own_part(self, stream: Tensor) -> Tensor:
        return stream.view(self._parts, -1)[self.group.rank % self._parts]

    def _empty_input(self, target: Pass) -> Tensor:
        entering, leaving = streams_crossing(self.stage.spec, self.stage.plans[target.chunk])
        streams = entering if target.kind == "forward" else leaving
        tokens = self.stage.runtime.context_group.rows(self.shape[0] * self.shape[1])
        rows = tokens * self._parts // self.group.size
        hidden = self.stage.spec.config.hidden
        return torch.empty(streams * rows, hidden, dtype=torch.float32, device=self.device)


def _wait(work: Any) -> None:
    with record_function(PIPELINE_WAIT):
        work.wait()
