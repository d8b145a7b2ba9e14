"""`Pool`: a range of virtual addresses that stays fixed while its physical memory is resized."""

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
"""This process's pools, by base address. The references are weak, so that a pool that is dropped
without `close` is finalized and can warn."""
chunk_id_source = itertools.count()


def find_pool(address: int) -> Pool | None:
    """The open pool of this process whose reserved range contains an address, if any."""
    for base, reference in _open_pools.copy().items():
        pool = reference()
        if pool and base <= address < base + pool.reserved_bytes and pool._lifetime.is_open:
            return pool
    return None


class Pool(Unique, ABC):
    """A reserved range of addresses, of which the first `num_chunks` chunks have physical memory.

    Make one with `make_pool`, and close it or use it in a `with` statement. `resize` adds or
    removes chunks at the end. Addresses never change, so tensors and CUDA graphs that point into
    the pool stay valid.

    Chunk `k` is at `base + k * chunk_size`. Access only the first `size_bytes` of the range.
    """

    def __init__(self, device: Device, base: int, reserved_bytes: int, chunk_size: int) -> None:
        self.device = device
        """The device that the memory is on."""
        self.base = base
        """The address of the first byte. It need not be a multiple of `chunk_size`."""
        self.reserved_bytes = reserved_bytes
        """The size of the address range, which is the most that the pool can grow to."""
        self.chunk_size = chunk_size
        """The number of bytes that the pool gains or loses at once."""
        self.chunk_ids: tuple[int, ...] = ()
        """Internal: the id of each chunk. Ids are never reused, so that a peer can tell a new chunk
        from an old one at the same address."""
        self._watchers: list[Callable[[], None]] = []
        self._exports: dict[Hashable, frozenset[int]] = {}
        """For each peer, the ids of the chunks that it may have mapped."""
        self._lock = threading.RLock()
        self._close_owner: weakref.WeakMethod[Callable[[], None]] | None = None
        self._num_owned = 0
        self._lifetime = Lifetime("pool")
        _open_pools[base] = weakref.ref(self)

    @property
    def num_chunks(self) -> int:
        """The number of chunks that have physical memory now."""
        return len(self.chunk_ids)

    @property
    def size_bytes(self) -> int:
        """The physical memory that the pool has now: `num_chunks * chunk_size`."""
        return self.num_chunks * self.chunk_size

    @property
    def retired_bytes(self) -> int:
        """Internal: memory that the pool has given up, but that a peer's mapping keeps alive."""
        exported = frozenset[int]().union(*self._exports.copy().values())
        return len(exported.difference(self.chunk_ids)) * self.chunk_size

    def check(self) -> None:
        """Internal: raise unless the pool's memory may be used."""
        self._lifetime.check()

    def resize(self, num_chunks: int) -> None:
        """Add or remove chunks at the end, so that the pool has `num_chunks`.

        The remaining chunks keep their contents. If growing fails, the pool is left as it was.

        Raises `OutOfMemoryError` if the device has no room, and `ValueError` if the chunks do not
        fit in `reserved_bytes`. Raises `KVFerryError` if the pool is closed, or if this would
        remove chunks that a cache manager uses: resize the manager instead.
        """
        self.check()
        num_chunks = as_int(num_chunks, "num_chunks")
        if self._close_owner and self._close_owner() and num_chunks != self._num_owned:
            problem = f"a cache manager keeps pages in {self._num_owned} chunks of this pool"
            if num_chunks < self._num_owned:
                raise KVFerryError(f"{problem}, so it cannot have {num_chunks}: resize the manager")
            warn(f"{problem}, and will not use more: resize the manager")
        self._resize(num_chunks)

    def belong_to(self, close_owner: Callable[[], None] | None) -> None:
        """Internal: mark the pool as a cache manager's by giving its `close` method, or None."""
        self._close_owner = None if close_owner is None else weakref.WeakMethod(close_owner)

    def resize_as_owner(self, num_chunks: int) -> None:
        """Internal: `resize` for the cache manager. Nobody else can remove these chunks."""
        self.check()
        try:
            self._resize(num_chunks)
        finally:
            self._num_owned = min(num_chunks, self.num_chunks)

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
        """Set the pool's chunks, and tell the watchers."""
        self.chunk_ids = chunk_ids
        with ExitStack() as stack:  # the stack calls every watcher, even if one raises
            for watcher in self._watchers.copy():
                stack.callback(watcher)

    def watch(self, watcher: Callable[[], None]) -> None:
        """Internal: call `watcher` on each resize, after growing and before shrinking."""
        self._watchers.append(watcher)

    def unwatch(self, watcher: Callable[[], None]) -> None:
        """Internal: undo `watch`."""
        self._watchers.remove(watcher)

    def record_exports(self, importer: Hashable, chunk_ids: Iterable[int]) -> None:
        """Internal: replace the record of which chunks a peer may have mapped."""
        with self._lock:
            self._exports[importer] = frozenset(chunk_ids)
            if not self._exports[importer]:
                del self._exports[importer]

    def export(self, chunk_id: int) -> int:
        """Internal: a new file descriptor through which another process can map a chunk."""
        with self._lock:
            if chunk_id not in self.chunk_ids:
                raise LookupError(f"chunk {chunk_id} has left the pool")
            return self._export(self.chunk_ids.index(chunk_id))

    def close(self) -> None:
        """Free the pool's memory. Calling it again, or in a forked child, does nothing.

        Closing a cache manager's pool warns, and closes the whole manager.
        """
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
        # Nothing is freed here, because the pool's addresses may still be in use. A strong
        # reference replaces the weak one, so that `find_pool` still finds the pool.
        if (lifetime := getattr(self, "_lifetime", None)) and not lifetime.is_closed:
            open_pools[self.base] = lambda: self
            if self._close_owner is None:  # otherwise the cache manager gives the warning
                lifetime.warn_if_open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def tensor(self) -> torch.Tensor:
        """A `uint8` view of the whole reserved range, valid through resizes until `close`.

        On CUDA, touching bytes past `size_bytes`, or any byte after `close`, is an illegal memory
        access. On the host it does not crash, but those bytes keep no data.
        """

    @abstractmethod
    def _map(self, index: int) -> None:
        """Give one chunk physical memory. On failure, raise and leave nothing allocated."""

    @abstractmethod
    def _unmap(self, chunks: range) -> None:
        """Free the physical memory of the last chunks."""

    @abstractmethod
    def _export(self, index: int) -> int:
        """A new file descriptor for one chunk."""

    @abstractmethod
    def _release(self) -> None:
        """Give up the address range, once the pool is closed."""
