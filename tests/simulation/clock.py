"""Simulated time, and processes that can be stopped and killed in it."""

import heapq
import itertools
from collections import deque


class Clock:
    def __init__(self):
        self.now = 0.0
        self.num_events = 0
        self._events = []
        self._order = itertools.count()

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def after(self, delay_s, action, *arguments):
        self.at(self.now + delay_s, action, *arguments)

    def run(self, until, limit_s):
        """Whether `until` came true in time."""
        deadline, events = self.now + limit_s, self._events
        while not until():
            if not events or events[0][0] > deadline:
                return False
            self.now, _, action, arguments = heapq.heappop(events)
            self.num_events += 1
            action(*arguments)
        return True


class Process:
    """What is due while it is stopped happens, in order, when it goes on."""

    def __init__(self, clock):
        self.clock = clock
        self.is_alive = True
        self._stops = 0
        self._backlog = deque()

    @property
    def is_running(self):
        return self.is_alive and not self._stops

    def at(self, when, action, *arguments):
        self.clock.at(when, self._due, action, arguments)

    def after(self, delay_s, action, *arguments):
        self.clock.at(self.clock.now + delay_s, self._due, action, arguments)

    def stop_for(self, seconds):
        self._stops += 1
        self.clock.after(seconds, self._go_on)

    def _due(self, action, arguments):
        if self._stops:
            self._backlog.append((action, arguments))
        elif self.is_alive:
            action(*arguments)

    def _go_on(self):
        self._stops -= 1
        while self._backlog and self.is_alive and not self._stops:
            action, arguments = self._backlog.popleft()
            action(*arguments)


class Executor:
    """Stands in for the thread that copies pages between tiers: jobs end later, and in order."""

    def __init__(self, process, delay_s):
        self._process = process
        self._delay_s = delay_s
        self._jobs = deque()

    def submit(self, function, *arguments):
        self._jobs.append(job := _Job(self._jobs, function, arguments))
        self._process.after(self._delay_s(), job.result)
        return job

    def shutdown(self, **_):
        self._jobs.clear()


class _Job:
    def __init__(self, queue, function, arguments):
        self._queue, self._function, self._arguments = queue, function, arguments
        self._results = []

    def done(self):
        return bool(self._results)

    def result(self):
        while not self._results:
            first = self._queue.popleft()
            first._results.append(first._function(*first._arguments))
        return self._results[0]
