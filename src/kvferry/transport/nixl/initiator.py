"""The side of the nixl agent that starts transfers: directly, or through staging lanes."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import msgspec
import numpy as np
from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.memory.checksum import Sums
from kvferry.memory.spans import Pieces, Span, as_pieces
from kvferry.transport import messages
from kvferry.transport.channel import Channel, FrameError
from kvferry.transport.cutting import Table, cut_pairs
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.messages import Borrow, Card, Describe, Described, Ok, Return, Stage
from kvferry.transport.nixl.lanes import Lanes, slot_bytes
from kvferry.transport.nixl.library import Metadata, Nixl, host_id
from kvferry.transport.peer import Home, Peer
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.transfer import Copy, TransferOp, TransferStatus, poll_until

# Below these average sizes, NIXL's cost per piece is more than gathering and scattering cost.
_MIN_DIRECT_HOST_BYTES = 32 << 10
_MIN_DIRECT_GPU_BYTES = 1 << 20


class _Loan(Struct):
    """Our lane, and the one that the peer has lent us over a channel."""

    ours: int
    theirs: int
    channel: Channel
    is_returned: bool = False

    def give_back(self) -> None:
        """Once NIXL has done with their lane. The peer's answer is left to be read."""
        if not self.is_returned:
            self.is_returned = True
            self.channel.send(Return())


class _Part(Struct, frozen=True):
    """What goes through one slot of each side's lane."""

    local: Span
    our_slot: int
    their_slot: int
    request: Stage


class NixlPeer(Peer):
    _metadata: Metadata | None = None

    def __init__(
        self,
        home: Home,
        name: str,
        card: Card,
        regions: VramRegionMap,
        nixl: Nixl,
        lanes: Lanes,
        staging: str,
    ) -> None:
        super().__init__(home, name, card, regions)
        self._nixl = nixl
        self._lanes = lanes
        self._staging = staging
        self._is_on_this_host = False

    def _adopt(self, geometry: Geometry, backend: bytes) -> None:
        try:
            self._metadata = msgspec.msgpack.decode(backend, type=Metadata)
        except (ValueError, RecursionError, msgspec.MsgspecError) as error:
            raise FrameError(f"malformed NIXL metadata: {error}") from error
        self._is_on_this_host = self._metadata.host_id == host_id()

    def _drop(self) -> None:
        if self._metadata is not None:
            self._nixl.disconnect(self._metadata.agent, self)

    def _copy(self, op: TransferOp, copy: Copy, status: TransferStatus) -> Sums:
        self._home.registry.geometry.check(copy.local_device, copy.local, "local")
        write, descs = op is TransferOp.WRITE, None
        if not self._must_stage(copy):
            self._refresh()  # only asking can tell whether the geometry has changed
            self.geometry.check(copy.remote_device, copy.remote, "remote")
            descs = self._direct_descs(copy)
        if descs is None:
            with self._borrowed_lanes(write, copy) as lanes:
                self.geometry.check(copy.remote_device, copy.remote, "remote")
                with self._loaded():
                    return Sums.of((self._write if write else self._read)(copy, lanes, status))
        with self._loaded():
            handle = self._post(write, copy, *descs)
            # No deadline: nothing stops these bytes, so only their end frees the caller's memory.
            poll_until(lambda: self._nixl.has_ended(handle), time.monotonic(), None)
        with self._home.registry.using(copy.local_device, copy.local, "local"):
            return Sums.of(self._home.copier(copy.local_device).checksum(copy.local))

    def _must_stage(self, copy: Copy) -> bool:
        if self._staging != "auto":
            return self._staging == "always"
        # Within a host UCX cannot share VMM memory, and falls back to a path 300 times slower.
        return self._is_on_this_host and (
            _is_vmm(copy.local_device, copy.local, self._home.registry.geometry)
            or _is_vmm(copy.remote_device, copy.remote, self.geometry)
        )

    def _direct_descs(self, copy: Copy) -> tuple[Table, Table] | None:
        """The copy, coalesced and cut by both sides' chunks, unless staging would be faster."""
        if self._must_stage(copy):  # a newer geometry may show VMM memory
            return None
        ours = self._home.registry.geometry.regions_on(copy.local_device)
        theirs = self.geometry.regions_on(copy.remote_device)
        has_gpu = copy.local_device.is_cuda or copy.remote_device.is_cuda
        min_bytes = _MIN_DIRECT_GPU_BYTES if has_gpu else _MIN_DIRECT_HOST_BYTES
        if self._staging == "never":
            min_bytes = 0
        # Rows are judged before they are spelled out; flat pieces may yet coalesce.
        pieces = as_pieces(
            copy.local, copy.remote, 0 if isinstance(copy.local, Pieces) else min_bytes
        )
        if pieces is None:
            return None
        local, remote = _descs(pieces[0], copy.local_device), _descs(pieces[1], copy.remote_device)
        local, remote = cut_pairs(local, remote, ours.table, theirs.table, coalesce=True)
        is_worth_staging = len(local) > 1 and copy.local.size_bytes < min_bytes * len(local)
        return None if is_worth_staging else (local, remote)

    def _read(self, copy: Copy, lanes: _Loan, status: TransferStatus) -> int:
        """While one part travels, the peer gathers the next and we scatter the last."""
        channel, parts = lanes.channel, _staged_parts(copy, lanes)
        asked: deque[_Part] = deque()
        for part in itertools.islice(parts, 2):
            channel.send(part.request)
            asked.append(part)
        checksum, scattering, arrived = 0, Sums.of(0), None
        while asked:
            part = asked.popleft()
            self._expect(channel, Ok)
            checksum += int(scattering.wait()[0])  # two parts back, so it reads this one's slot
            with self._moving(False, copy, part, status):
                if arrived is not None:
                    scattering = self._stage(False, copy, arrived)
                following = next(parts, None)
            if following is not None:
                channel.send(following.request)
                asked.append(following)
            arrived = part
        assert arrived is not None
        lanes.give_back()
        last = self._stage(False, copy, arrived)
        self._expect(channel, Ok)  # fails if they gave up on us, and the lane to another
        return checksum + int(scattering.wait()[0]) + int(last.wait()[0])

    def _write(self, copy: Copy, lanes: _Loan, status: TransferStatus) -> int:
        """While one part travels, we gather the next and the peer scatters the last."""
        channel = lanes.channel
        gathered = ((part, self._stage(True, copy, part)) for part in _staged_parts(copy, lanes))
        checksum, num_unanswered, following = 0, 0, next(gathered, None)
        while following is not None:
            part, gathering = following
            checksum += int(gathering.wait()[0])
            if num_unanswered == 2:  # the older still holds the peer's slot
                self._expect(channel, Ok)
                num_unanswered -= 1
            with self._moving(True, copy, part, status):
                following = next(gathered, None)
            channel.send(part.request)
            num_unanswered += 1
        lanes.give_back()
        for _ in range(num_unanswered + 1):
            self._expect(channel, Ok)
        return checksum

    def _stage(self, write: bool, copy: Copy, part: _Part) -> Sums:
        """Gather a part into our slot, or scatter it from there."""
        slot = part.local.packed(part.our_slot)
        dst, src = (slot, part.local) if write else (part.local, slot)
        with self._home.registry.using(copy.local_device, part.local, "local"):
            return self._home.copier(copy.local_device).copy_span(dst, src)

    @contextmanager
    def _moving(
        self, write: bool, copy: Copy, part: _Part, status: TransferStatus
    ) -> Iterator[None]:
        """The part travels between the two slots during the body, and has arrived after it."""
        size = part.local.size_bytes
        ours = np.array([[part.our_slot, size, copy.local_device.index]], np.uint64)
        theirs = np.array([[part.their_slot, size, copy.remote_device.index]], np.uint64)
        handle, started = self._post(write, copy, ours, theirs), time.monotonic()
        try:
            yield
        finally:
            while not poll_until(lambda: self._nixl.has_ended(handle), time.monotonic(), 0.05):
                is_late = time.monotonic() - started > self._home.timeout_s
                if is_late or status.is_cancelled:
                    # Only our lane is still at risk, so the caller need not wait with us.
                    self._home.copier(copy.local_device).synchronize()
                    error = "the peer made no progress" if is_late else "the transfer was cancelled"
                    status.finish(error=error)
                    poll_until(lambda: self._nixl.has_ended(handle), started, None)
                    raise TransferError(error)

    def _post(self, write: bool, copy: Copy, local: Table, remote: Table) -> int:
        assert self._metadata is not None
        sides = (copy.local_device, local), (copy.remote_device, remote)
        return self._nixl.post(write, *sides, self._metadata.agent)

    @contextmanager
    def _loaded(self) -> Iterator[None]:
        assert self._metadata is not None
        with self._nixl.connected(self._metadata, self, self._home.timeout_s):
            yield

    @contextmanager
    def _borrowed_lanes(self, write: bool, copy: Copy) -> Iterator[_Loan]:
        """A user that succeeds gives the peer's lane back itself, as early as it can."""
        ours = self._lanes.take(copy.local_device, self._home.timeout_s)
        try:
            channel = self._connected()
            channel.send(Borrow(write, copy.remote_device))
            channel.send(Describe(self.geometry.generation))  # second, as their lane may be new
            lanes = _Loan(ours, self._expect(channel, Ok).address, channel)
            self._learn(self._expect(channel, Described))
            try:
                yield lanes
            except TransferError:
                with suppress(KVFerryError):
                    lanes.give_back()
                raise
        finally:
            self._home.copier(copy.local_device).synchronize()
            self._lanes.give_back(copy.local_device, ours)


def _staged_parts(copy: Copy, lanes: _Loan) -> Iterator[_Part]:
    our_size, their_size = slot_bytes(copy.local_device), slot_bytes(copy.remote_device)
    for index, (local, remote) in enumerate(copy.parts(min(our_size, their_size))):
        slot = index % 2
        request = Stage(slot, messages.encode_span(remote))
        yield _Part(local, lanes.ours + slot * our_size, lanes.theirs + slot * their_size, request)


def _descs(pieces: Pieces, device: Device) -> Table:
    columns = pieces.addresses, pieces.lengths, np.full(len(pieces.lengths), device.index)
    return np.column_stack(columns).view(np.uint64)


def _is_vmm(device: Device, span: Span, geometry: Geometry) -> bool:
    if not device.is_cuda:
        return False
    region = geometry.vram_regions.lookup(int(span.extents().addresses[0]))
    return region is not None and region.chunk_size > 0
