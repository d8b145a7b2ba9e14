"""An elastic range of virtual memory: its addresses stay put while chunks come and go."""

from __future__ import annotations

import itertools
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Self

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import as_int, warn
from kvferry.memory.device import Device, OutOfMemoryError
from kvferry.memory.lifetime import Lifetime, Unique

if TYPE_CHECKING:
    import torch

_open_pools: dict[int, Callable[[], Pool | None]] = {}
"""By base address. The references are weak, so that a pool that is dropped unclosed can warn."""
chunk_id_source = itertools.count()


def find_pool(address: int) -> Pool | None:
    """The open pool of this process whose reserved range holds an address."""
    for base, reference in _open_pools.copy().items():
        pool = reference()
        if pool and base <= address < base + pool.reserved_bytes and pool._lifetime.is_open:
            return pool
    return None


class Pool(Unique, ABC):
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
        self._close_owner: weakref.WeakMethod[Callable[[], None]] | None = None
        self._num_claimed = 0
        self._lifetime = Lifetime("pool")
        _open_pools[base] = weakref.ref(self)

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
        self._lifetime.check()

    def resize(self, num_chunks: int) -> None:
        """Grow or shrink at the tail. Growth that fails leaves the pool as it was."""
        self.check()
        num_chunks = as_int(num_chunks, "num_chunks")
        if self._close_owner and self._close_owner() and num_chunks != self._num_claimed:
            problem = f"a cache manager keeps pages in {self._num_claimed} chunks of this pool"
            if num_chunks < self._num_claimed:
                raise KVFerryError(f"{problem}, so it cannot have {num_chunks}: resize the manager")
            warn(f"{problem}, and will not use more: resize the manager")
        self._resize(num_chunks)

    def belong_to(self, close_owner: Callable[[], None] | None) -> None:
        """Internal: name the `close` method of the cache that keeps its pages here, if any."""
        self._close_owner = None if close_owner is None else weakref.WeakMethod(close_owner)

    def claim(self, num_chunks: int) -> None:
        """Internal: the owner's `resize`. Nobody else can then take these chunks away."""
        self.check()
        try:
            self._resize(num_chunks)
        finally:
            self._num_claimed = min(num_chunks, self.num_chunks)

    def _resize(self, num_chunks: int) -> None:
        if not 0 <= num_chunks * self.chunk_size <= self.reserved_bytes:
            limit = self.reserved_bytes // self.chunk_size
            raise ValueError(f"the pool has room for 0 to {limit} chunks, not {num_chunks}")
        with self._lock:
            self.check()  # another thread may have closed it while we waited for the lock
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
        """Return the memory. Idempotent, and in a forked child it does nothing."""
        if not self._lifetime.is_open:
            return
        if self._close_owner and (close_owner := self._close_owner()):
            warn("closing a cache manager's pool closes the whole manager: close that instead")
            close_owner()
        with self._lock:
            if self._lifetime.is_open:
                try:
                    self._resize(0)
                finally:  # a watcher may raise, and the chunks are gone all the same
                    self._lifetime.is_closed = True
                    del _open_pools[self.base]
                    self._release()

    def __del__(self, open_pools: dict[int, Callable[[], Pool | None]] = _open_pools) -> None:
        # Nothing is freed here, as the pool's addresses may still be in use. It stays findable.
        if (lifetime := getattr(self, "_lifetime", None)) and not lifetime.is_closed:
            open_pools[self.base] = lambda: self
            if self._close_owner is None:  # else the owner has warned
                lifetime.warn_if_open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """The whole reserved range as bytes. It stays valid through resizes, until `close`.

        On the host, bytes past `size_bytes` and all bytes after `close` can be touched without
        harm, but hold nothing. On CUDA, touching them is an illegal memory access.
        """

    @abstractmethod
    def _map(self, index: int) -> None:
        """Back one chunk, or raise and leave nothing behind."""

    @abstractmethod
    def _unmap(self, chunks: range) -> None: ...

    @abstractmethod
    def _export(self, index: int) -> int: ...

    @abstractmethod
    def _release(self) -> None: ...
