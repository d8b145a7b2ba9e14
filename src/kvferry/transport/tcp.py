"""The agent that needs nothing installed: the owner of the memory streams it through a socket."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor

from kvferry.errors import KVFerryError
from kvferry.memory.checksum import Sums
from kvferry.memory.spans import Span
from kvferry.transport import messages
from kvferry.transport.agent import TransferAgent
from kvferry.transport.channel import Channel, ChannelError
from kvferry.transport.messages import Card, Hello, Ok, Stream
from kvferry.transport.peer import Peer
from kvferry.transport.regions import VramRegionMap
from kvferry.transport.service import Service
from kvferry.transport.streaming import SpanStream
from kvferry.transport.transfer import Copy, TransferOp, TransferStatus

_HOST_PART_BYTES = 1 << 20
"""Small enough to stay in the CPU's cache between the kernel and the socket."""
_GPU_PART_BYTES = 8 << 20
_MIN_STRIPE_BYTES = 16 << 20
_MAX_STRIPES = 4


class StreamPeer(Peer):
    """One connection moves what one core can, so a large copy is striped over several."""

    def _copy(self, op: TransferOp, copy: Copy, status: TransferStatus) -> Sums:
        self._home.registry.geometry.check(copy.local_device, copy.local, "local")
        size_bytes, num_cores = copy.local.size_bytes, len(os.sched_getaffinity(0))
        count = max(min(size_bytes // _MIN_STRIPE_BYTES, num_cores, _MAX_STRIPES), 1)
        if count > 1:  # else one stripe's refusal could come after the others' bytes
            self._refresh()
            self.geometry.check(copy.remote_device, copy.remote, "remote")
        parts = list(copy.parts(min(-(-size_bytes // count), messages.MAX_SPAN_BYTES)))
        with ThreadPoolExecutor(count, "kvferry-stripe") as threads:
            others = [
                threads.submit(self._stream, op, copy, parts[stripe::count], stripe)
                for stripe in range(1, count)
            ]
            checksum = self._stream(op, copy, parts[::count], 0)
            return Sums.of(checksum + sum(other.result() for other in others))

    def _stream(
        self, op: TransferOp, copy: Copy, parts: list[tuple[Span, Span]], stripe: int
    ) -> int:
        write, channel = op is TransferOp.WRITE, self._connected(stripe)
        has_gpu = copy.local_device.is_cuda or copy.remote_device.is_cuda
        part_bytes = _GPU_PART_BYTES if has_gpu else _HOST_PART_BYTES
        stream = SpanStream(channel, self._home, copy.local_device, part_bytes)
        checksum = 0
        for local, remote in parts:
            request = Stream(write, copy.remote_device, messages.encode_span(remote), part_bytes)
            self._ask(request, Ok, stripe)
            checksum += stream.send(local) if write else stream.receive(local)
            if write:
                self._expect(channel, Ok)
        return checksum


class StreamService(Service):
    def _answer(self, request: messages.Request, channel: Channel, hello: Hello) -> None:
        if not isinstance(request, Stream):
            super()._answer(request, channel, hello)
            return
        span = messages.decode_span(request.span)
        self._home.registry.geometry.check(request.device, span, "remote")
        channel.send(Ok())
        stream = SpanStream(channel, self._home, request.device, request.part_bytes)
        try:
            (stream.receive if request.write else stream.send)(span)
        except KVFerryError as error:  # a refusal now would be taken for data
            raise ChannelError(str(error)) from error
        if request.write:
            channel.send(Ok())


class TcpAgent(TransferAgent):
    backend = "tcp"

    def _listen(self) -> socket.socket:
        return self._address.listen(self._address.data_port)

    def _make_service(self) -> Service:
        return StreamService(self._home)

    def _make_peer(self, name: str, card: Card, regions: VramRegionMap) -> Peer:
        return StreamPeer(self._home, name, card, regions)
