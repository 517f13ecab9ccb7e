"""Streams, events, CUDA graphs and the profile's labels, as entries in the trace."""

import sys
from contextlib import contextmanager
from itertools import count

import torch
from torch.profiler import record_function

from megadeep.plan.events import Graph, Mark, Wait
from tests.standin.hollow.costs import place_of


def install(trace, ledger):
    class Stream:
        def __init__(self, *args, number=None, **options):
            self.cuda_stream = trace.new_stream() if number is None else number
            self.device = torch.device("cuda", 0)

        def __eq__(self, other):
            return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

        def __hash__(self):
            return self.cuda_stream

        def synchronize(self):
            wait_for("Stream.synchronize", [trace.mark(self.cuda_stream)])

        def record_event(self, event=None):
            (event := event or Event()).record(self)
            return event

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, other):
            self.wait_event(other.record_event())

    class Event:
        def __init__(self, *args, **options):
            self.mark = None

        def record(self, stream=None):
            self.mark = trace.mark((stream or current_stream()).cuda_stream)

        def wait(self, stream=None):
            if self.mark is not None:
                trace.wait((stream or current_stream()).cuda_stream, self.mark)

        def synchronize(self):
            if self.mark is not None:
                wait_for("Event.synchronize", [self.mark])

        def query(self):
            return True

        def elapsed_time(self, end):
            return 0.0

    class CUDAGraph:
        def capture_begin(self, pool=None, **options):
            self._before, self._stream, self._pool = trace.take(), trace.stream, pool or new_pool()
            trace.capturing, ledger.pool = True, self._pool
            trace.captures += 1

        def capture_end(self):
            self._events, trace.events = trace.events, self._before
            trace.capturing, ledger.pool = False, None

        def pool(self):
            return self._pool

        def replay(self):
            marks, events = {}, []
            for event in self._events:
                if type(event) is Mark:
                    marks[event.mark] = trace.new_mark()
                if type(event) in (Mark, Wait):
                    event = event._replace(mark=marks[event.mark])
                events.append(event._replace(stream=trace.stream) if event.stream == self._stream else event)
            trace.events.append(Graph(events))

        def reset(self):
            self._events = None

    def current_stream(device=None):
        return Stream(number=trace.stream)

    def set_stream(stream):
        trace.stream = stream.cuda_stream

    @contextmanager
    def on_stream(stream):
        before = current_stream()
        set_stream(stream or before)
        try:
            yield
        finally:
            set_stream(before)

    @contextmanager
    def capture(graph, pool=None, stream=None, **options):
        synchronize()
        with on_stream(stream or Stream()):
            graph.capture_begin(pool)
            yield
            graph.capture_end()

    def synchronize(device=None):
        wait_for("cuda.synchronize", [trace.mark(stream) for stream in range(trace.streams)])

    def wait_for(name, marks):
        trace.synchronise(f"{name} at {place_of(sys._getframe())}", marks)

    new_pool = count(1).__next__
    vars(torch.cuda).update(
        _lazy_init=lambda: None,  # Every allocation calls it.
        Stream=Stream,
        Event=Event,
        CUDAGraph=CUDAGraph,
        graph=capture,
        graph_pool_handle=new_pool,
        is_current_stream_capturing=lambda: trace.capturing,
        stream=on_stream,
        set_stream=set_stream,
        current_stream=current_stream,
        default_stream=lambda device=None: Stream(number=0),
        synchronize=synchronize,
    )
    torch.Tensor.record_stream = lambda tensor, stream: None
    record_function.__enter__ = lambda label: trace.labels.append(label.name)
    record_function.__exit__ = lambda label, *error: trace.labels.pop() and None
