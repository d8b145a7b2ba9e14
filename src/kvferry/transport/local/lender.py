"""The owner's side of `local`: it hands out its memory, and tracks who still maps it."""

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from kvferry.memory import Pool, cuda
from kvferry.transport.backend import Backend, Home
from kvferry.transport.geometry import Backing, Geometry, TransferError
from kvferry.transport.link import LinkSocket, close_fds
from kvferry.transport.local.board import Board
from kvferry.transport.local.borrower import LocalPeer
from kvferry.transport.messages import (
    Adopted,
    Describe,
    Described,
    Export,
    ExportBoard,
    Ok,
    Request,
)


class LocalBackend(Backend):
    """Loans are counted on a worker, because a pool's lock is held for the whole of a resize."""

    name = "local"
    peer_type = LocalPeer
    answers = (ExportBoard, Export, Adopted)

    def __init__(self, home: Home) -> None:
        super().__init__(home)
        self.board = Board()
        self._loans: dict[LinkSocket, dict[Pool, set[int]]] = {}
        self._loans_lock = threading.Lock()

    def changed(self, geometry: Geometry, backend: bytes = b"") -> None:
        super().changed(geometry, backend)
        self.board.show_generation(geometry.generation)

    async def describe(self, link: LinkSocket, request: Describe) -> Described:
        _require_unix(link)
        return await super().describe(link, request)

    async def answer(self, link: LinkSocket, request: Request) -> tuple[Ok, Sequence[int]]:
        _require_unix(link)
        if isinstance(request, Export):
            return await self.home.loop.work(self._export, link, request)
        if isinstance(request, Adopted):
            await self.home.loop.work(self._settle, link, request.chunk_ids)
            return Ok(), ()
        pool = self.board.pool
        return Ok(address=pool.base), _export_each(pool.export, pool.chunk_ids)

    def lost(self, link: LinkSocket) -> None:
        if link in self._followers or link in self._loans:
            self.home.loop.start(self.home.loop.work(self._settle, link, ()))
        super().lost(link)

    def close(self) -> None:
        self.board.close()

    def _export(self, link: LinkSocket, request: Export) -> tuple[Ok, Sequence[int]]:
        registry = self.home.registry
        for pool in registry.pools:
            if pool.base == request.base and pool.chunk_ids:
                self._lend(link, pool, request.chunk_ids)
                return Ok(), _export_each(pool.export, request.chunk_ids)
        for backing in registry.geometry.backings:
            if backing.base == request.base and backing.kind != "pool":
                with cuda.context(backing.device.index):
                    if backing.kind == "vmm":
                        return Ok(), _export_each(partial(_export_vmm, backing), request.chunk_ids)
                    if backing.chunk_ids == request.chunk_ids:
                        return Ok(handle=cuda.make_ipc_handle(backing.base)), ()
        raise TransferError(f"address {request.base:#x} is outside registered memory")

    def _lend(self, link: LinkSocket, pool: Pool, chunk_ids: Iterable[int]) -> None:
        """From now on the peer may map these chunks, beside those that it had."""
        with self._loans_lock:
            if link.lost is not None:
                raise TransferError(link.lost)
            lent = self._loans.setdefault(link, {}).setdefault(pool, set())
            lent.update(set(chunk_ids).intersection(pool.chunk_ids))
            pool.lend(link, lent)

    def _settle(self, link: LinkSocket, kept: tuple[int, ...]) -> None:
        """The peer maps only these chunks now."""
        with self._loans_lock:
            loans = self._loans.pop(link, {})
            for pool, chunk_ids in loans.items():
                chunk_ids.intersection_update(kept)
                pool.lend(link, chunk_ids)
            if loans := {pool: chunk_ids for pool, chunk_ids in loans.items() if chunk_ids}:
                self._loans[link] = loans


def _require_unix(link: LinkSocket) -> None:
    if not link.is_unix:
        raise TransferError("it is on another host, in another network namespace or another user's")


def _export_vmm(backing: Backing, chunk_id: int) -> int:
    offsets = itertools.accumulate(backing.chunk_sizes, initial=backing.base)
    return cuda.export_chunk_at(dict(zip(backing.chunk_ids, offsets, strict=False))[chunk_id])


def _export_each(export: Callable[[int], int], chunk_ids: Iterable[int]) -> list[int]:
    fds: list[int] = []
    try:
        for chunk_id in chunk_ids:
            fds.append(export(chunk_id))
    except (LookupError, OSError, cuda.CudaError) as error:
        close_fds(fds)
        raise TransferError(f"cannot export a chunk: {error}") from error
    return fds
