"""Faults for the hand-offs between transceivers in this process."""

import threading
from contextlib import contextmanager
from unittest import mock

from kvferry.handoff.network import Network
from kvferry.memory import HOST
from kvferry.memory.copier import Copier
from kvferry.memory.route import Stretch
from kvferry.transport.link import LinkSocket
from kvferry.transport.transfer import Copy

PATIENCE_S = 60


def tamper(monkeypatch, change):
    """Have links send `change(message)` in place of each message, or nothing if that is None."""
    send = LinkSocket.send

    def send_changed(link, message, *arguments):
        if (changed := change(message)) is not None:
            send(link, changed, *arguments)

    monkeypatch.setattr(LinkSocket, "send", send_changed)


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
    a timeout or the end of its link.
    """
    hold, copy, copier, threads = Hold(), Network.copy, Copier(HOST), []

    def land_late(network, plan, ended):
        copies = [Copy(HOST, ours, HOST, theirs) for ours, theirs in map(Stretch.rows, plan)]
        size, checksum = sum(each.remote.size_bytes for each in copies), 0
        for index, part in enumerate(part for each in copies for part in each.parts(size // 2)):
            if index == halfway:
                hold.reached.set()
                hold.released.wait(2 * PATIENCE_S)
            checksum += int(copier.copy_span(part.local, part.remote).wait()[0])
        network._deliver(ended, checksum)

    def hold_the_first(network, connection, theirs, plan, ended):
        if threads:
            return copy(network, connection, theirs, plan, ended)
        threads.append(threading.Thread(target=land_late, args=(network, plan, ended)))
        threads[0].start()
        return lambda: None

    with mock.patch.object(Network, "copy", hold_the_first):
        try:
            yield hold
        finally:
            hold.released.set()
            for thread in threads:
                thread.join()
