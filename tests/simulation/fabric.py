"""A seeded network under the real hand-off logic. Messages are encoded, and copies move real bytes.

Its copies are the worst that a transport may make: they go on reading a dead source's memory, and
asking one to stop does nothing.
"""

from dataclasses import dataclass

import msgspec

from kvferry.handoff import Cause, Failure, Link, messages
from kvferry.handoff.ticket import Endpoint
from kvferry.memory import HOST
from kvferry.memory.copier import Copier
from kvferry.memory.host import host_array

TICK_S = 0.1


@dataclass
class Hazards:
    """The chance of each fault, per copy."""

    stall: float = 0.0
    stop_receiver: float = 0.0
    fail: float = 0.0
    corrupt: float = 0.0


class Network:
    def __init__(self, rng):
        self.rng = rng
        self.hazards = Hazards()
        self.max_delay_s = 0.01
        self.copy_s = 0.02
        self.fabrics = {}
        self.connections = []
        self.copier = Copier(HOST)

    def delay_s(self):
        return self.rng.uniform(0, self.max_delay_s)

    def happens(self, chance):
        return self.rng.random() < chance

    def cut(self, process=None):
        """Break every connection of a process, or one at random."""
        live = [each for each in self.connections if not each.is_cut]
        if process is None:
            doomed = self.rng.sample(live, min(len(live), 1))
        else:
            doomed = [each for each in live if process in each.processes]
        for connection in doomed:
            connection.close()


class SimulatedFabric:
    def __init__(self, network, process, host):
        self.network = network
        self.process = process
        self.endpoint = Endpoint(host, 1, network.rng.randbytes(16))
        self._epoch = network.rng.uniform(-3600, 3600)  # no two clocks agree
        self._summed_at = 0.0
        network.fabrics[self.endpoint] = self

    def start(self, turn, source, receiver):
        self._turn, self.source, self.receiver = turn, source, receiver
        self.process.after(self.network.rng.uniform(0, TICK_S), self._tick)

    def now(self):
        return self._epoch + self.process.clock.now

    def dial(self, endpoint):
        return _Connection(self, self.network.fabrics[endpoint])

    def take_sums(self, rows, after, ended):
        def finish():
            ended([self.network.copier.running_sums(each).wait() for each in rows])

        self._summed_at = max(self._summed_at, self.process.clock.now + self.network.delay_s())
        self.turn_at(self._summed_at, finish)

    def turn_at(self, when, event, *arguments):
        def take_turn():
            with self._turn:
                event(*arguments)

        self.process.at(when, take_turn)

    def _tick(self):
        with self._turn:
            self.source.tick()
            self.receiver.tick()
        self.process.after(TICK_S, self._tick)


class _Pipe:
    """One direction of a connection: late, but in order."""

    def __init__(self, fabric):
        self._fabric = fabric
        self._last_at = 0.0

    def deliver(self, event, *arguments):
        fabric = self._fabric
        self._last_at = max(self._last_at, fabric.process.clock.now + fabric.network.delay_s())
        fabric.turn_at(self._last_at, event, *arguments)


class _SourceEnd:
    def __init__(self, send):
        self.send = send


class _Connection:
    def __init__(self, ours, theirs):
        self.processes = (ours.process, theirs.process)
        self.is_cut = False
        self._ours, self._theirs, self._network = ours, theirs, ours.network
        self._there, self._back = _Pipe(theirs), _Pipe(ours)
        self._source_end = _SourceEnd(self._answer)
        self._network.connections.append(self)
        self._there.deliver(theirs.source.accepted, self._source_end)
        if not theirs.process.is_alive:
            self.close()

    def send(self, message):
        if not self.is_cut:
            decoded = messages.TO_SOURCE.decode(msgspec.msgpack.encode(message))
            self._there.deliver(self._theirs.source.heard, self._source_end, decoded)

    def choose_transport(self):
        self._back.deliver(self._ours.receiver.linked, self, Link("simulated", "", 1e9))

    def copy(self, plan, after, ended):
        network, process, hazards = self._network, self._ours.process, self._network.hazards
        seconds = network.rng.uniform(0, network.copy_s)
        if network.happens(hazards.stall):
            seconds += network.rng.uniform(0.5, 5)
        if network.happens(hazards.stop_receiver):
            process.stop_for(network.rng.uniform(0.5, 3))
        half = max(sum(each.local.size_bytes for each in plan) // 2, 1024)
        parts = [part for each in plan for part in each.parts(half)]
        checksums = []

        def land(local, remote):
            network.copier.copy_span(local, remote)
            if network.happens(hazards.corrupt):
                host_array(int(local.planes[0] + local.runs[0]), 1)[0] ^= 1
            checksums.append(network.copier.checksum(local))

        def finish():
            failed = network.happens(hazards.fail)
            ended(Failure(Cause.COPY_FAILED, "simulated") if failed else sum(checksums))

        for part in parts:
            process.after(network.rng.uniform(0, seconds), land, *part)
        self._ours.turn_at(process.clock.now + seconds, finish)
        return lambda: None

    def close(self):
        if not self.is_cut:
            self.is_cut = True
            self._there.deliver(self._theirs.source.lost, self._source_end)
            self._back.deliver(self._ours.receiver.lost, self, Failure(Cause.PEER_LOST, "cut"))

    def _answer(self, message):
        if not self.is_cut:
            decoded = messages.TO_RECEIVER.decode(msgspec.msgpack.encode(message))
            self._back.deliver(self._ours.receiver.heard, self, decoded)
