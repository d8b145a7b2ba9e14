"""The owner's side of `local`: it exports its memory, and tracks which peers still map it."""

import os
import threading
from collections.abc import Callable, Iterable

from kvferry.memory import Pool, cuda
from kvferry.transport.backend import Answer, Backend, Home
from kvferry.transport.geometry import Geometry, TransferError
from kvferry.transport.link import LinkSocket, close_fds
from kvferry.transport.local.board import Board
from kvferry.transport.local.importer import LocalPeer
from kvferry.transport.messages import Adopted, Export, ExportBoard, Ok, Request


class LocalBackend(Backend):
    """Exports chunks to peers on this host, and records in each pool which chunks they may map.

    The records are updated on a worker, because that needs the pool's lock, which is held for the
    whole of a resize.
    """

    name = "local"
    peer_type = LocalPeer

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self.board = Board()
        self._exports: dict[tuple[LinkSocket, Pool], set[int]] = {}
        """For each link and pool, the ids of the chunks that the peer may have mapped."""
        self._exports_lock = threading.Lock()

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
            await self.home.loop.work(self._trim_exports, link, request.chunk_ids)
            return Ok(), ()
        if isinstance(request, ExportBoard):
            # The peer tests `process_vm_readv` on this address. Any readable one will do.
            return Ok(address=id(self)), [os.dup(self.board.fd)]
        return await super().answer(link, request)

    def lost(self, link: LinkSocket) -> None:
        if link in self._subscribers:
            self.home.loop.start(self.home.loop.work(self._trim_exports, link, ()))
        super().lost(link)

    def close(self) -> None:
        self.board.close()

    def _export(self, link: LinkSocket, request: Export) -> Answer:
        registry, ids = self.home.registry, request.chunk_ids
        for pool in registry.pools:
            if pool.base == request.base and pool.chunk_ids:
                self._add_exports(link, pool, ids)
                return Ok(), _export_each(pool.export, ids)
        for backing in registry.geometry.backings:
            addresses = [chunk.address for chunk in backing.chunks() if chunk.id in ids]
            if backing.base == request.base and len(addresses) == len(ids):
                with cuda.context(backing.device.index):
                    if backing.kind == "vmm":
                        return Ok(), _export_each(cuda.export_chunk_at, addresses)
                    return Ok(handle=cuda.make_ipc_handle(backing.base)), ()
        raise TransferError(f"address {request.base:#x} is outside registered memory")

    def _add_exports(self, link: LinkSocket, pool: Pool, chunk_ids: Iterable[int]) -> None:
        """Record that the peer may map these chunks, as well as those that it already has."""
        with self._exports_lock:
            if link.lost is not None or link not in self._subscribers:
                raise TransferError(link.lost or "it has not asked for the geometry")
            exported = self._exports.setdefault((link, pool), set())
            exported.update(set(chunk_ids).intersection(pool.chunk_ids))
            pool.record_exports(link, exported)

    def _trim_exports(self, link: LinkSocket, kept: tuple[int, ...]) -> None:
        """Record that the peer has unmapped all chunks except those in `kept`."""
        with self._exports_lock:
            for (importer, pool), exported in list(self._exports.items()):
                if importer is link:
                    exported.intersection_update(kept)
                    pool.record_exports(link, exported)
            self._exports = {key: exported for key, exported in self._exports.items() if exported}


def _export_each(export: Callable[[int], int], chunks: Iterable[int]) -> list[int]:
    fds: list[int] = []
    try:
        for chunk in chunks:
            fds.append(export(chunk))
    except (LookupError, OSError, cuda.CudaError) as error:
        close_fds(fds)
        raise TransferError(f"cannot export a chunk: {error}") from error
    return fds
