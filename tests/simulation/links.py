"""A simulated link. Like a socket it keeps messages in order, and can lose only the last ones."""

from collections import deque

import msgspec

from kvferry.handoff.messages import OnLink

_DECODER = msgspec.msgpack.Decoder(OnLink)
_OPENED, _HUNG_UP = object(), object()


class End:
    """Implements `Connection`. What has arrived waits for the fabric's loop, or for `catch_up`."""

    def __init__(self, fabric):
        self.fabric, self.process = fabric, fabric.process
        self.peer = None
        self.is_open = True
        self.has_transport = False
        self._network, self._clock = fabric.network, fabric.process.clock
        self._inbox = deque()
        self.is_broken = False
        self._up_at = self._last_at = 0.0
        fabric.ends.append(self)

    @classmethod
    def dial(cls, ours, theirs):
        end, peer = cls(ours), cls(theirs)
        end.peer, peer.peer = peer, end
        end._up_at = max(end._clock.now, end.mended_at) + ours.network.delay_s()
        peer._last_at = end._up_at
        peer._put(_OPENED)
        if not theirs.process.is_alive:
            end.cut()
        return end

    @property
    def is_local(self):
        return self.fabric.host is not None and self.fabric.host == self.peer.fabric.host

    @property
    def mended_at(self):
        return max(self.fabric.cut_off_until, self.peer.fabric.cut_off_until)

    def send(self, message):
        data = msgspec.msgpack.encode(message)
        self._network.tap("sent", self.fabric, self.peer.fabric, message)
        if self.is_open and not self.is_broken:
            self.peer._put(data)

    def close(self, reason):
        """The peer still hears what was sent, unless the link had yet to come up."""
        if self.is_open:
            self.is_open = False
            self.fabric.ends.remove(self)
            self.fabric.turn_after(0, self.fabric.events.lost, self, reason)
            if self._clock.now < self._up_at:
                self.peer._inbox.clear()
            self.peer._put(_HUNG_UP)

    def cut(self):
        """Some of the last messages are lost, as are those that a dying process had yet to send."""
        for end in () if self.is_broken else (self, self.peer):
            end.is_broken = True
            while end._inbox and end._inbox[-1][0] >= self._clock.now:
                if self._network.happens(0.3):
                    break
                end._inbox.pop()
            end._put(_HUNG_UP)

    def read(self):
        inbox, events = self._inbox, self.fabric.events
        while inbox and self.is_open and inbox[0][0] <= self._clock.now:
            _, data = inbox.popleft()
            with self.fabric.lock:
                if data is _OPENED:
                    events.opened(self)
                elif data is _HUNG_UP:
                    self.close("the peer closed the connection")
                else:
                    message = _DECODER.decode(data)
                    self._network.tap("heard", self.peer.fabric, self.fabric, message)
                    events.heard(self, message)

    def _put(self, data):
        """Within a host a message mostly arrives at once, and it is the reader that is late."""
        network, sent_at = self._network, max(self._clock.now, self.mended_at)
        read_at = max(self._last_at, sent_at + network.delay_s())
        is_instant = self.is_local and network.happens(0.9)
        self._last_at = max(self._last_at, sent_at) if is_instant else read_at
        self._inbox.append((self._last_at, data))
        self.process.at(read_at, self.read)
