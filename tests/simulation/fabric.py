"""A seeded network under the real hand-off logic. Messages are encoded, and copies move real bytes.

Its copies are the worst that a transport may make: they go on reading a dead source's memory, and
asking one to stop does nothing.
"""

import itertools
from collections import Counter
from dataclasses import dataclass

import msgspec

from kvferry.errors import KVFerryError
from kvferry.handoff import Link
from kvferry.handoff.messages import Probe, Standing
from kvferry.handoff.ticket import Endpoint
from kvferry.memory import HOST
from kvferry.memory.copier import Copier
from kvferry.memory.host import host_array
from kvferry.memory.route import Stretch
from kvferry.transport.transfer import Copy
from tests.simulation.links import End

TICK_S = 0.1

_STANDINGS = msgspec.msgpack.Decoder(Standing)


@dataclass
class Hazards:
    """The chance of each fault, per copy."""

    stall: float = 0.0
    stop_receiver: float = 0.0
    fail: float = 0.0
    corrupt: float = 0.0


class LateEvent:
    """An engine's event. The work that it stands for is done at the moment when it ends."""

    def __init__(self, clock, delay_s, work=lambda: None):
        self.ends_at = clock.now + delay_s
        self._has_ended = False
        clock.at(self.ends_at, self._end, work)

    def query(self):
        return self._has_ended

    def synchronize(self):
        """Only the store waits like this, and only for events whose work is already done."""

    def _end(self, work):
        work()
        self._has_ended = True


class Network:
    def __init__(self, rng):
        self.rng = rng
        self.hazards = Hazards()
        self.max_delay_s = 0.01
        self.copy_s = 0.02
        self.event_s = 0.0
        """The longest that an engine's event takes."""
        self.datagram_loss = 0.0
        self.loses_runs = False
        """Whether two datagrams in a row can be lost, of those that one rank sends another."""
        self.fabrics = {}
        self.dialled = []
        """The dialler's end of every link that there has been."""
        self.copied = set()
        """Each pair of fabrics of which one has read from the other."""
        self.tap = lambda kind, sender, receiver, message: None
        """Sees each message when it is "sent" and "heard", and each datagram that is "lost"."""
        self.counts = Counter()
        self.copier = Copier(HOST)
        self._just_lost = set()

    def delay_s(self):
        return self.rng.random() * self.max_delay_s

    def happens(self, chance):
        return self.rng.random() < chance

    def links(self):
        return [end for end in self.dialled if end.is_open and end.peer.is_open]

    def cut(self, process=None):
        """Break every link of a process, or one at random."""
        live = [end for end in self.dialled if end.is_open or end.peer.is_open]
        if process is None:
            doomed = self.rng.sample(live, min(len(live), 1))
        else:
            doomed = [end for end in live if process in (end.process, end.peer.process)]
        for end in doomed:
            end.cut()

    def carry(self, sender, receiver, standing):
        """A datagram may be lost or doubled, and may overtake others."""
        clock, stream = sender.process.clock, (sender, receiver, standing.ticket)
        may_be_lost = self.loses_runs or stream not in self._just_lost
        is_cut_off = clock.now < max(sender.cut_off_until, receiver.cut_off_until)
        self.tap("sent", sender, receiver, standing)
        if is_cut_off or (may_be_lost and self.happens(self.datagram_loss)):
            self._just_lost.add(stream)
            self.counts["lost_datagrams"] += 1
            self.tap("lost", sender, receiver, standing)
            return
        self._just_lost.discard(stream)
        decoded = _STANDINGS.decode(msgspec.msgpack.encode(standing))
        receiver.turn_after(self.delay_s(), receiver.events.heard_standing, decoded)
        if self.happens(0.1):
            self.counts["doubled_datagrams"] += 1
            receiver.turn_after(self.rng.uniform(0, 1), receiver.events.heard_standing, decoded)


class SimulatedFabric:
    def __init__(self, network, process, name):
        self.network = network
        self.process = process
        self.endpoint = Endpoint(name, 1, network.rng.randbytes(16))
        self.host = network.rng.choice([0, 0, 0, 1, None])
        """Fabrics on one host see each other's leases. With None, it has no shared memory."""
        self.leases = set()
        self.ends = []
        self.cut_off_until = 0.0
        self._serials = itertools.count(1)
        self._epoch = network.rng.uniform(-3600, 3600)  # no two clocks agree
        network.fabrics[self.endpoint] = self

    def start(self, lock, events):
        self.lock, self.events = lock, events
        self.process.after(self.network.rng.uniform(0, TICK_S), self._tick)
        return self.endpoint, Probe(0, 4, 0)

    def now(self):
        return self._epoch + self.process.clock.now

    def catch_up(self):
        for end in tuple(self.ends):
            end.read()

    def dial(self, endpoint):
        self.network.dialled.append(end := End.dial(self, self.network.fabrics[endpoint]))
        return end

    def send_standing(self, endpoint, standing):
        self.network.carry(self, self.network.fabrics[endpoint], standing)

    def choose_transport(self, connection, peer, chosen):
        def choose():
            if connection.is_open:
                connection.has_transport = True
                chosen(Link("local" if connection.is_local else "remote", "", 1e9))

        self.turn_after(2 * self.network.delay_s(), choose)

    def watch(self, event, ended):
        def look():
            if waiting:
                assert event.query()
                ended(None)

        waiting = [event]
        self.network.counts["late_events"] += 1
        self.turn_after(event.ends_at - self.process.clock.now + self.network.delay_s(), look)
        return waiting.clear

    def compute_checksums(self, rows, ended):
        def finish():
            ended([self.network.copier.run_sums(each).wait() for each in rows])

        self.turn_after(self.network.delay_s(), finish)

    def prepare_to_copy(self):
        pass

    def copy(self, connection, theirs, plan, ended):
        network, process, hazards = self.network, self.process, self.network.hazards
        assert connection.has_transport, "a copy began before a transport was chosen"
        network.copied.add(frozenset((self, connection.peer.fabric)))
        seconds = network.rng.uniform(0, network.copy_s)
        seconds += max(connection.mended_at - process.clock.now, 0)
        if network.happens(hazards.stall):
            seconds += network.rng.uniform(0.5, 5)
        if network.happens(hazards.stop_receiver):
            process.stop_for(network.rng.uniform(0.5, 3))
        copies = [Copy(HOST, ours, HOST, theirs) for ours, theirs in map(Stretch.rows, plan)]
        half = max(sum(each.remote.size_bytes for each in copies) // 2, 1024)
        parts = [part for each in copies for part in each.parts(half)]
        checksums = []

        def land(local, remote):
            checksum = int(network.copier.copy_span(local, remote).wait()[0])
            if local is None:
                network.counts["sum_only_copies"] += 1
            elif network.happens(hazards.corrupt):
                host_array(int(local.planes[0] + local.runs[0]), 1)[0] ^= 1
                checksum = network.copier.checksum(local)
            checksums.append(checksum)

        def finish():
            ended(KVFerryError("simulated") if network.happens(hazards.fail) else sum(checksums))

        for part in parts:
            process.after(network.rng.uniform(0, seconds), land, part.local, part.remote)
        self.turn_after(seconds, finish)
        return lambda: None

    def show_lease(self):
        if self.host is None:
            return 0
        self.leases.add(lease := next(self._serials))
        return lease

    def end_lease(self, lease):
        self.leases.remove(lease)

    def has_lease(self, connection, lease):
        """A dead process's leases still show, and its pages no longer change."""
        is_shown = connection.is_local and lease in connection.peer.fabric.leases
        self.network.counts["seen_leases"] += is_shown
        return is_shown

    def cut_off(self, seconds):
        """Datagrams to and from this process are lost for a while, and its links carry nothing."""
        self.cut_off_until = max(self.cut_off_until, self.process.clock.now + seconds)

    def turn_after(self, delay_s, event, *arguments):
        self.process.after(delay_s, self._take_turn, event, arguments)

    def _take_turn(self, event, arguments):
        with self.lock:
            event(*arguments)

    def _tick(self):
        with self.lock:
            self.events.tick()
        self.process.after(TICK_S, self._tick)
