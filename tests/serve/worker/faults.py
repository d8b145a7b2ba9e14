"""Faults for the copies between real workers."""

import threading
from contextlib import contextmanager
from unittest import mock

from kvferry.handoff.connection import SourceConnection
from kvferry.memory import HOST, Copier
from tests.serve.worker.harness import PATIENCE_S


class Hold:
    def __init__(self):
        self.reached = threading.Event()
        self.released = threading.Event()

    def wait(self):
        assert self.reached.wait(PATIENCE_S), "no copy began"


@contextmanager
def held_copy(halfway=False):
    """Stall the next copy until the block ends, before its first byte or halfway.

    Like a copy that a network card makes, it then lands whatever has happened meanwhile: a cancel,
    a timeout or the end of its connection. That takes both workers to be in this process.
    """
    hold, read, copier = Hold(), SourceConnection._read, Copier(HOST)

    def read_late(connection, plan, stop):
        if hold.reached.is_set():
            return read(connection, plan, stop)
        size = sum(copy.local.size_bytes for copy in plan)
        parts = [part for copy in plan for part in copy.parts(size // 2)]
        checksum = 0
        for index, (local, remote) in enumerate(parts):
            if index == halfway:
                hold.reached.set()
                hold.released.wait(2 * PATIENCE_S)
            checksum += int(copier.copy_span(local, remote).wait()[0])
        return checksum

    with mock.patch.object(SourceConnection, "_read", read_late):
        try:
            yield hold
        finally:
            hold.released.set()
