"""Faults for the copies between real workers."""

import threading
from contextlib import contextmanager
from unittest import mock

from kvferry.handoff.connection import SourceConnection
from kvferry.memory import HOST
from kvferry.memory.copier import Copier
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
    hold, copy, copier, threads = Hold(), SourceConnection.copy, Copier(HOST), []

    def land_late(connection, plan, ended):
        size = sum(each.local.size_bytes for each in plan)
        checksum = 0
        for index, part in enumerate(part for each in plan for part in each.parts(size // 2)):
            if index == halfway:
                hold.reached.set()
                hold.released.wait(2 * PATIENCE_S)
            checksum += int(copier.copy_span(*part).wait()[0])
        with connection._turn:
            ended(checksum)

    def hold_the_first(connection, plan, after, ended):
        if threads:
            return copy(connection, plan, after, ended)
        threads.append(threading.Thread(target=land_late, args=(connection, plan, ended)))
        threads[0].start()
        return lambda: None

    with mock.patch.object(SourceConnection, "copy", hold_the_first):
        try:
            yield hold
        finally:
            hold.released.set()
            for thread in threads:
                thread.join()
