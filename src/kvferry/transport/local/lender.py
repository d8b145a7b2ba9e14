"""The owner's side of the local agent: it hands out its memory, and tracks who still maps it."""

import mmap
import os
from contextlib import ExitStack

import numpy as np

from kvferry.memory import HOST, Pool, cuda, make_pool
from kvferry.memory.host import host_array
from kvferry.memory.pool import find_pool
from kvferry.transport import messages
from kvferry.transport.channel import Channel
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.messages import Adopted, Export, ExportCounter, Hello, Ok
from kvferry.transport.peer import Home
from kvferry.transport.tcp import StreamService


class LocalService(StreamService):
    """The geometry's generation lies in a page that peers map.

    So a peer knows that its mappings are current without asking, and a transfer needs nothing
    from this process, however busy it is.
    """

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self._page = make_pool(HOST, mmap.PAGESIZE, mmap.PAGESIZE)
        self._page.resize(1)
        self._loans: dict[str, dict[Pool, set[int]]] = {}

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, backend)
        if self._page.num_chunks:
            host_array(self._page.base, 8).view(np.int64)[0] = geometry.generation

    def close(self) -> None:
        self._page.close()

    def _answer(self, request: messages.Request, channel: Channel, hello: Hello) -> None:
        if isinstance(request, ExportCounter):
            _send_chunks(channel, self._page, self._page.chunk_ids)
        elif isinstance(request, Export):
            self._export(request, channel)
        elif isinstance(request, Adopted):
            self._settle(hello, request.chunk_ids)
            channel.send(Ok())
        else:
            super()._answer(request, channel, hello)

    def _export(self, request: Export, channel: Channel) -> None:
        registry = self._home.registry
        if (pool := find_pool(request.base)) in registry.pools and pool is not None:
            _send_chunks(channel, pool, request.chunk_ids)
            return
        for backing in registry.geometry.backings:
            if (backing.base, backing.chunk_ids) == (request.base, request.chunk_ids):
                with cuda.context(backing.device.index):
                    channel.send(Ok(handle=cuda.make_ipc_handle(backing.base)))
                return
        raise TransferError(f"address {request.base:#x} is outside registered memory")

    def _lend(self, geometry: Geometry, hello: Hello) -> None:
        """From now on the peer may map these chunks, beside those that it had."""
        described = {backing.base: backing.chunk_ids for backing in geometry.backings}
        with self._lock:
            loans = self._loans.get(hello.borrower)
            if loans is None:
                raise TransferError("only a peer that watches this agent may map its memory")
            for pool in self._home.registry.pools:
                loans.setdefault(pool, set()).update(described.get(pool.base, ()))
                pool.lend(hello.borrower, loans[pool])

    def _settle(self, hello: Hello, kept: tuple[int, ...]) -> None:
        with self._lock:
            loans = self._loans.get(hello.borrower, {})
            for pool, chunk_ids in list(loans.items()):
                chunk_ids.intersection_update(kept)
                pool.lend(hello.borrower, chunk_ids)
                if not chunk_ids:
                    del loans[pool]

    def _welcome(self, hello: Hello) -> None:
        self._loans[hello.borrower] = {}

    def _forget(self, hello: Hello) -> None:
        with self._lock:
            for pool in self._loans.pop(hello.borrower, {}):
                pool.lend(hello.borrower, ())


def _send_chunks(channel: Channel, pool: Pool, chunk_ids: tuple[int, ...]) -> None:
    with ExitStack() as stack:
        fds = []
        for chunk_id in chunk_ids:
            try:
                fds.append(pool.export(chunk_id))
            except (LookupError, OSError) as error:
                raise TransferError(f"cannot export a chunk: {error}") from error
            stack.callback(os.close, fds[-1])
        channel.send(Ok(address=pool.base))
        channel.send_fds(fds)
