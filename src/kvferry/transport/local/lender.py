"""The owner's side of `local`: it hands out its memory, and tracks who still maps it."""

import os
import threading
from collections.abc import Callable, Iterable

from kvferry.memory import Pool, cuda
from kvferry.transport.backend import Answer, Backend, Home
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.link import LinkSocket, close_fds
from kvferry.transport.local.board import Board
from kvferry.transport.local.borrower import LocalPeer
from kvferry.transport.messages import Adopted, Export, ExportBoard, Ok, Request


class LocalBackend(Backend):
    """Loans are counted on a worker, because a pool's lock is held for the whole of a resize."""

    name = "local"
    peer_type = LocalPeer

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self.board = Board()
        self._loans: dict[tuple[LinkSocket, Pool], set[int]] = {}
        """The ids of the chunks that a peer may have mapped."""
        self._loans_lock = threading.Lock()

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, backend)
        self.board.show_generation(geometry.generation)

    async def answer(self, link: LinkSocket, request: Request) -> Answer:
        if not link.is_unix:
            raise TransferError(
                "it is on another host, in another network namespace or another user's"
            )
        if isinstance(request, Export):
            return await self.home.loop.work(self._export, link, request)
        if isinstance(request, Adopted):
            await self.home.loop.work(self._settle, link, request.chunk_ids)
            return Ok(), ()
        if isinstance(request, ExportBoard):
            return Ok(address=id(self)), [os.dup(self.board.fd)]  # any address that can be read
        return await super().answer(link, request)

    def lost(self, link: LinkSocket) -> None:
        if link in self._followers:
            self.home.loop.start(self.home.loop.work(self._settle, link, ()))
        super().lost(link)

    def close(self) -> None:
        self.board.close()

    def _export(self, link: LinkSocket, request: Export) -> Answer:
        registry, ids = self.home.registry, request.chunk_ids
        for pool in registry.pools:
            if pool.base == request.base and pool.chunk_ids:
                self._lend(link, pool, ids)
                return Ok(), _export_each(pool.export, ids)
        for backing in registry.geometry.backings:
            addresses = [chunk.address for chunk in backing.chunks() if chunk.id in ids]
            if backing.base == request.base and len(addresses) == len(ids):
                with cuda.context(backing.device.index):
                    if backing.kind == "vmm":
                        return Ok(), _export_each(cuda.export_chunk_at, addresses)
                    return Ok(handle=cuda.make_ipc_handle(backing.base)), ()
        raise TransferError(f"address {request.base:#x} is outside registered memory")

    def _lend(self, link: LinkSocket, pool: Pool, chunk_ids: Iterable[int]) -> None:
        """From now on the peer may map these chunks, beside those that it had."""
        with self._loans_lock:
            if link.lost is not None or link not in self._followers:
                raise TransferError(link.lost or "it has not asked for the geometry")
            lent = self._loans.setdefault((link, pool), set())
            lent.update(set(chunk_ids).intersection(pool.chunk_ids))
            pool.record_exports(link, lent)

    def _settle(self, link: LinkSocket, kept: tuple[int, ...]) -> None:
        """The peer maps only these chunks now."""
        with self._loans_lock:
            for (borrower, pool), lent in list(self._loans.items()):
                if borrower is link:
                    lent.intersection_update(kept)
                    pool.record_exports(link, lent)
            self._loans = {key: lent for key, lent in self._loans.items() if lent}


def _export_each(export: Callable[[int], int], chunks: Iterable[int]) -> list[int]:
    fds: list[int] = []
    try:
        for chunk in chunks:
            fds.append(export(chunk))
    except (LookupError, OSError, cuda.CudaError) as error:
        close_fds(fds)
        raise TransferError(f"cannot export a chunk: {error}") from error
    return fds
