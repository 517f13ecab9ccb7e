"""Streams, events and the host's waits. Work runs at once, and csrc/order.h tracks what is in order."""

import itertools
import time
import weakref
from contextlib import contextmanager

import torch

from tests.standin.library import checked, loaded

_NUMBERS = itertools.count(1)


class Stream:
    def __init__(self, device=None, priority=0, number=None):
        self.cuda_stream = self.stream_id = next(_NUMBERS) if number is None else number

    def __eq__(self, other):
        return isinstance(other, Stream) and self.cuda_stream == other.cuda_stream

    def __hash__(self):
        return self.cuda_stream

    def synchronize(self):
        synchronise("Stream.synchronize", self.record_event())

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    def __init__(self, *args, **options):
        self._seconds, self._handle = None, loaded().standin_new_event()
        weakref.finalize(self, loaded().standin_delete_event, self._handle).atexit = False

    def record(self, stream=None):
        self._seconds = time.perf_counter()
        loaded().standin_record(self._handle, (stream or current_stream()).cuda_stream)

    def elapsed_time(self, end):
        return 1e3 * (end._seconds - self._seconds)

    def synchronize(self):
        synchronise("Event.synchronize", self)

    def query(self):
        checked(loaded().standin_query(self._handle))
        return True

    def wait(self, stream=None):
        if self._seconds is not None:
            checked(loaded().standin_wait(self._handle, (stream or current_stream()).cuda_stream))


def synchronise(name, event=None):
    checked(loaded().standin_synchronise(name.encode(), event and event._handle))


def current_stream(device=None):
    return Stream(number=loaded().standin_stream())


def _set_stream(stream):
    if stream is not None:
        loaded().standin_set_stream(stream.cuda_stream)


@contextmanager
def _on(stream):
    before = current_stream()
    _set_stream(stream)
    try:
        yield
    finally:
        _set_stream(before)


def install():
    replaced = {
        "Stream": Stream,
        "Event": Event,
        "stream": _on,
        "current_stream": current_stream,
        "default_stream": lambda device=None: Stream(number=0),
        "set_stream": _set_stream,
        "synchronize": lambda device=None: synchronise("cuda.synchronize"),
    }
    vars(torch.cuda).update(replaced)
    torch._C._cuda_getCurrentRawStream = lambda index: loaded().standin_stream()
    torch._C._cuda_get_sync_debug_mode = lambda: loaded().standin_sync_debug_mode()
    torch._C._cuda_set_sync_debug_mode = lambda mode: loaded().standin_set_sync_debug_mode(mode)
