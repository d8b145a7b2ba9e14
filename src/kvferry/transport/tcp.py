"""The agent that needs nothing installed: the owner of the memory streams it through a socket."""

import socket

from kvferry.errors import KVFerryError
from kvferry.memory.copier import Sums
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


class StreamPeer(Peer):
    def _copy(self, op: TransferOp, copy: Copy, status: TransferStatus) -> Sums:
        self._home.registry.geometry.check(copy.local_device, copy.local, "local")
        write = op is TransferOp.WRITE
        has_gpu = copy.local_device.is_cuda or copy.remote_device.is_cuda
        part_bytes = _GPU_PART_BYTES if has_gpu else _HOST_PART_BYTES
        channel = self._connected()
        stream = SpanStream(channel, self._home, copy.local_device, part_bytes)
        checksum = 0
        for local, remote in copy.parts(messages.MAX_SPAN_BYTES):
            self._ask(
                Stream(write, copy.remote_device, messages.encode_span(remote), part_bytes), Ok
            )
            checksum += stream.send(local) if write else stream.receive(local)
            if write:
                self._expect(channel, Ok)
        return Sums.of(checksum)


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
