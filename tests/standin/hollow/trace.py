"""Writes down what a rank's host asks of its GPU, as the events of megadeep/plan/events.py."""

from functools import cache
from itertools import count

from megadeep.plan.events import Launch, Mark, Synchronise, Wait


class Trace:
    def __init__(self):
        self.events, self.labels = [], [""]
        self.stream, self.streams = 0, 1
        self.capturing, self.captures = False, 0
        self.new_mark = count().__next__
        self._launch = cache(Launch)  # Of a million launches, only some hundreds differ.

    def new_stream(self):
        self.streams += 1
        return self.streams - 1

    def launch(self, kernel):
        self.events.append(self._launch(self.stream, kernel, self.labels[-1]))

    def mark(self, stream):
        self.events.append(Mark(stream, mark := self.new_mark()))
        return mark

    def wait(self, stream, mark):
        self.events.append(Wait(stream, mark))

    def synchronise(self, name, marks=None):
        """By default, with the current stream."""
        if self.capturing:
            raise RuntimeError(f"{name} synchronises, which a CUDA graph's capture does not permit")
        self.events.append(Synchronise(tuple(marks or [self.mark(self.stream)]), name))

    def take(self):
        events, self.events = self.events, []
        return events
