"""An elastic range of virtual memory: its addresses stay put while chunks come and go."""

from __future__ import annotations

import itertools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from kvferry.errors import KVFerryError
from kvferry.memory.device import Device, OutOfMemoryError

if TYPE_CHECKING:
    import torch

_open_pools: set[Pool] = set()
chunk_id_source = itertools.count()


class ClosedError(KVFerryError, ValueError):
    """Something was used after its `close`. It is a ValueError too, as for a closed file."""


def find_pool(address: int) -> Pool | None:
    """The open pool of this process whose reserved range holds an address."""
    for pool in _open_pools.copy():
        if pool.base <= address < pool.base + pool.reserved_bytes:
            return pool
    return None


class Pool(ABC):
    """A reserved range whose first `num_chunks` chunks are backed by memory.

    Chunk `k` lies at `base + k * chunk_size`, and `base` need not be a multiple of the chunk size.
    Only `size_bytes` from the base may be touched.
    """

    def __init__(self, device: Device, base: int, reserved_bytes: int, chunk_size: int) -> None:
        self.device = device
        self.base = base
        self.reserved_bytes = reserved_bytes
        self.chunk_size = chunk_size
        self.chunk_ids: tuple[int, ...] = ()
        """Never reused, so that a peer can tell a new chunk from the old one at its address."""
        self._watchers: list[Callable[[], None]] = []
        self._loans: dict[Hashable, frozenset[int]] = {}
        self._lock = threading.RLock()
        _open_pools.add(self)

    @property
    def num_chunks(self) -> int:
        return len(self.chunk_ids)

    @property
    def size_bytes(self) -> int:
        return self.num_chunks * self.chunk_size

    @property
    def retired_bytes(self) -> int:
        """Internal: memory that the pool has given up, but that a peer's mapping keeps alive."""
        lent = frozenset[int]().union(*self._loans.copy().values())
        return len(lent.difference(self.chunk_ids)) * self.chunk_size

    def check(self) -> None:
        """Internal: raise unless the pool's memory may be used."""
        if self not in _open_pools:
            raise ClosedError("the pool is closed, or the cache that it belongs to is")

    def resize(self, num_chunks: int) -> None:
        """Grow or shrink at the tail. Growth that fails leaves the pool as it was."""
        if not 0 <= num_chunks * self.chunk_size <= self.reserved_bytes:
            limit = self.reserved_bytes // self.chunk_size
            raise ValueError(f"the pool has room for 0 to {limit} chunks, not {num_chunks}")
        with self._lock:
            self.check()
            before = self.num_chunks
            if num_chunks > before:
                self._grow(range(before, num_chunks))
                new_ids = itertools.islice(chunk_id_source, num_chunks - before)
                try:
                    self._announce((*self.chunk_ids, *new_ids))
                except KVFerryError as error:  # a network card can register only so much
                    self._shrink(before)
                    raise OutOfMemoryError(f"cannot share more memory: {error}") from error
            elif num_chunks < before:
                self._shrink(num_chunks)

    def _shrink(self, num_chunks: int) -> None:
        leaving = range(num_chunks, self.num_chunks)
        try:
            self._announce(self.chunk_ids[:num_chunks])
        finally:
            self._unmap(leaving)

    def _grow(self, chunks: range) -> None:
        for index in chunks:
            try:
                self._map(index)
            except BaseException:
                self._unmap(range(chunks.start, index))
                raise

    def _announce(self, chunk_ids: tuple[int, ...]) -> None:
        self.chunk_ids = chunk_ids
        with ExitStack() as stack:  # so that every watcher hears, even if one raises
            for watcher in self._watchers.copy():
                stack.callback(watcher)

    def watch(self, watcher: Callable[[], None]) -> None:
        """Internal: call it on each resize, after new chunks are mapped and before old ones go."""
        self._watchers.append(watcher)

    def unwatch(self, watcher: Callable[[], None]) -> None:
        """Internal."""
        self._watchers.remove(watcher)

    def lend(self, borrower: Hashable, chunk_ids: Iterable[int]) -> None:
        """Internal: record the chunks that a peer may have mapped, in place of its last loan."""
        with self._lock:
            self._loans[borrower] = frozenset(chunk_ids)
            if not self._loans[borrower]:
                del self._loans[borrower]

    def export(self, chunk_id: int) -> int:
        """Internal: a new file descriptor through which another process can map a chunk."""
        with self._lock:
            if chunk_id not in self.chunk_ids:
                raise LookupError(f"chunk {chunk_id} has left the pool")
            return self._export(self.chunk_ids.index(chunk_id))

    def close(self) -> None:
        with self._lock:
            if self in _open_pools:
                self.resize(0)
                _open_pools.remove(self)
                self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """The whole reserved range as bytes. It stays valid through resizes, until `close`."""

    @abstractmethod
    def _map(self, index: int) -> None:
        """Back one chunk, or raise and leave nothing behind."""

    @abstractmethod
    def _unmap(self, chunks: range) -> None: ...

    @abstractmethod
    def _export(self, index: int) -> int: ...

    @abstractmethod
    def _release(self) -> None: ...
