"""NCCL's order of sends and receives. gloo would match them in any order, and so hide a hang."""

import functools

from tests.standin.pending import Pending

_DEVICE_TAG = 1 << 30  # above the tags of CPU tensors


class Pair:
    """Two ranks' single transfers share a stream, so the nth on one side must suit the nth on the other.

    Each side posts what it does in the store. What would hang NCCL then fails at once.
    """

    def __init__(self, gloo, store, rank, peer):
        self._gloo, self._store, self._rank, self._peer = gloo, store, rank, peer
        self._posted, self._unfinished = 0, []

    def begin(self, name, tensor):
        number, self._posted = self._posted, self._posted + 1
        self._store.set(f"{self._rank}>{self._peer}/{number}", f"{name} {tensor.nbytes}")
        check = functools.partial(self._check, number, name, tensor.nbytes)
        if number == 0:  # NCCL connects a pair at its first transfer, and the host waits for that.
            check()
        earlier = [work for work in self._unfinished if not work.is_completed()]

        def check_in_turn():
            for work in earlier:
                work.finish()
            earlier.clear()
            if number:
                check()

        arguments, outputs = ([tensor], self._peer, _DEVICE_TAG), [tensor] if name == "recv" else []
        self._unfinished = [*earlier, Pending(getattr(self._gloo, name), arguments, outputs, check_in_turn)]
        return self._unfinished[-1]

    def _check(self, number, name, size):
        other_name, other_size = self._store.get(f"{self._peer}>{self._rank}/{number}").decode().split()
        if other_name == name or int(other_size) != size:
            raise RuntimeError(
                f"NCCL would hang: transfer {number} between ranks {self._rank} and {self._peer} of their "
                f"group is a {name} of {size} bytes here, and a {other_name} of {other_size} bytes there"
            )


class Batches:
    """The transfers of one `batch_isend_irecv` run together, and a group's batches one after another.

    A wrong order hangs, as it does on NCCL.
    """

    def __init__(self, gloo):
        self._gloo, self._batch, self._works = gloo, None, []

    def begin(self, name, tensor, peer, batch):
        if batch is not self._batch:
            for work in self._works:
                work.finish()
            self._batch, self._works = batch, []
        tag = _DEVICE_TAG + 1 + tensor.nbytes % (_DEVICE_TAG - 1)  # Unequal sizes never meet.
        outputs = [tensor] if name == "recv" else []
        self._works.append(Pending(getattr(self._gloo, name), ([tensor], peer, tag), outputs))
        return self._works[-1]
