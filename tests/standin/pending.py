"""A transfer between GPUs that has begun, and whose result is not to be touched before `wait()`."""

import torch
import torch.distributed as dist

from tests.standin.graphs import CUDAGraph
from tests.standin.host_view import on_host
from tests.standin.library import count
from tests.standin.races import record_stream, tensors_in, use


def _bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8)


class Pending(dist.Work):
    """gloo works on copies. Until `wait()`, the outputs hold NaN, and the inputs must stay as they are."""

    def __init__(self, begin, arguments, outputs, check=lambda: None):
        super().__init__()
        written = {id(tensor) for tensor in tensors_in(outputs)}
        originals = {id(tensor): on_host(tensor) for tensor in tensors_in(arguments)}
        copies = {key: tensor.clone() for key, tensor in originals.items()}

        def copied(nested):
            if isinstance(nested, list | tuple):
                return [copied(part) for part in nested]
            return copies.get(id(nested), nested)

        self._inputs = [(originals[key], copies[key]) for key in originals.keys() - written]
        self._outputs = [(originals[key], copies[key]) for key in written]
        self._work, self._check = begin(*copied(arguments)), check
        for output, _ in self._outputs:
            _bytes(output).fill_(0xFF)

    def finish(self):
        """What the GPU does by itself: the caller has still not waited."""
        if self._work is not None:
            self._check()
            self._work.wait()
            self._work = None

    def wait(self, timeout=None):
        self.finish()
        if not all(torch.equal(_bytes(now), _bytes(then)) for now, then in self._inputs):
            raise RuntimeError("a tensor was changed while NCCL was still reading it: wait() first")
        for output, result in self._outputs:
            output.data.copy_(result)
        self._inputs = self._outputs = []
        return True

    def is_completed(self):
        return self._work is None


class Queued(dist.Work):
    """A transfer's place on one of NCCL's streams. It follows the current stream, and `wait()` joins it."""

    def __init__(self, name, stream, arguments, outputs, begin):
        super().__init__()
        self._stream, self._tensors = stream, []
        stream.wait_stream(torch.cuda.current_stream())
        use(f"NCCL's {name}", stream.cuda_stream, arguments, outputs)
        self._end, self._tensors, self._work = stream.record_event(), tensors_in(arguments), begin()

    def wait(self, timeout=None):
        self._end.wait()
        self._tensors = []
        return self._work.wait()

    def is_completed(self):
        return self._work.is_completed()

    def __del__(self):
        """If nothing waits, ProcessGroupNCCL keeps the tensors until the transfer has ended."""
        for tensor in self._tensors:
            record_stream(tensor, self._stream)


class Captured(dist.Work):
    """A transfer in a capture. It forks onto NCCL's stream, which `wait()` must join before the end."""

    def __init__(self, name, begin, arguments, outputs, sent):
        super().__init__()
        self._stream, self._works = torch.cuda.Stream(), []
        works = self._works

        def start(arguments, outputs):
            count("sent", name, sent)
            works.append(Pending(begin, arguments, outputs))

        self._stream.wait_stream(torch.cuda.current_stream())
        use(f"NCCL's {name}", self._stream.cuda_stream, arguments, outputs)
        CUDAGraph.open.add(f"nccl::{name}", self._stream.cuda_stream, start, arguments, outputs)
        CUDAGraph.with_collectives.add(CUDAGraph.open)
        self._tensors = tensors_in(arguments)  # ProcessGroupNCCL also keeps them until the wait.

    def wait(self, timeout=None):
        if self._tensors:
            stream, works, self._tensors = torch.cuda.current_stream(), self._works, []
            stream.wait_stream(self._stream)
            CUDAGraph.open.add("", stream.cuda_stream, lambda: works.pop().wait())
        return True
