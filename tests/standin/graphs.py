"""CUDA graphs. csrc/graphs.h records torch's operators, and `launch` the kernels that Python plays."""

import itertools
import warnings
import weakref
from typing import ClassVar

import torch
from torch.utils._pytree import tree_map_only

from tests.standin.host_view import on_host
from tests.standin.library import Launch, checked, count, loaded
from tests.standin.races import use

_POOLS = itertools.count(1)


class CUDAGraph:
    open = None  # the one that is being captured
    with_collectives: ClassVar = weakref.WeakSet()

    def __init__(self, keep_graph=False):
        self._handle, self._launches, self._errors = loaded().standin_new_graph(), [], []
        self._delete = weakref.finalize(self, loaded().standin_delete_graph, self._handle)

    def capture_begin(self, pool=None, capture_error_mode="global", **options):
        self._pool = pool or graph_pool_handle()
        checked(loaded().standin_begin_capture(self._handle, self._pool[1], capture_error_mode == "global"))
        CUDAGraph.open = self

    def capture_end(self):
        CUDAGraph.open = None
        checked(loaded().standin_end_capture(self._handle))
        if not loaded().standin_graph_size(self._handle):
            warnings.warn("The CUDA Graph is empty.", stacklevel=2)

    def replay(self):
        error = loaded().standin_replay(self._handle)
        if self._errors:
            raise self._errors.pop()
        checked(error)

    def pool(self):
        return self._pool

    def reset(self):
        self._delete()
        CUDAGraph.with_collectives.discard(self)
        self.__init__()

    def add(self, name, stream, function, *args):
        """Each replay calls the function, on the memory that the tensors in `args` have now."""
        args, errors = addresses(args), self._errors

        @Launch
        def failed():
            try:
                function(*args)
            except Exception as error:
                errors.append(error)
            return len(errors)

        self._launches.append(failed)
        loaded().standin_add_launch(name.encode(), stream, failed)


def addresses(nested):
    """CPU tensors that keep nothing alive. A tensor that is there twice stays one."""
    views = {}

    def view(tensor):
        loaded().standin_touch(tensor.untyped_storage()._cdata)
        return views.setdefault(id(tensor), on_host(tensor, owning=False))

    return tree_map_only(torch.Tensor, view, nested)


def graph_pool_handle():
    return 0, next(_POOLS)


def is_capturing(stream=None):
    return bool(loaded().standin_is_capturing(loaded().standin_stream() if stream is None else stream))


def launch(name, function, *args, writes=(), stream=None):
    """A kernel on a stream, by default the current one. It `writes` some of the tensors among `args`."""
    stream = loaded().standin_stream() if stream is None else stream
    use(name, stream, args, writes)
    if is_capturing(stream):
        CUDAGraph.open.add(name, stream, function, *args)
    else:
        count("launch", name)
        function(*args)


def install():
    """`torch.cuda.graph` and `make_graphed_callables` stay torch's own."""
    for module in (torch.cuda, torch.cuda.graphs):
        module.CUDAGraph, module.graph_pool_handle = CUDAGraph, graph_pool_handle
        module.is_current_stream_capturing = is_capturing
    torch._C._host_emptyCache = lambda: None
