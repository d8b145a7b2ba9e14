"""One rank of `bench handoff`: a process that hands off random KV, with no model running."""

import os
import socket
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from kvferry.bench.pieces import CHUNK_BYTES
from kvferry.bench.shapes import HYBRID_KV, HYBRID_STATE, LLAMA_KV, MODEL_ID
from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.errors import KVFerryError
from kvferry.handoff import HandoffId, Prompt, Transceiver
from kvferry.memory import Device, KVMemory, LayerGroup, Pool, make_pool, record_event
from kvferry.transport import MemoryDescs, VramRegionMap

TOKEN_BYTES = LLAMA_KV.token_bytes
_STATE_PAGE = np.zeros(1, np.int32)


class Shard(Struct, frozen=True):
    """How one side of a hand-off keeps its KV, with room for prompts of up to `num_tokens`."""

    num_tokens: int
    num_ranks: int = 1
    tokens_per_page: int = 16
    transport: str = "local"
    has_cache: bool = False
    """Pages come from a `KVCacheManager`, and not straight from a pool."""
    is_hybrid: bool = False
    """The shape is Qwen3.5-9B's, not Llama's. It needs one rank and no cache."""


class _OpenShard(Struct):
    memory: KVMemory
    transceiver: Transceiver
    pool: Pool
    cache: KVCacheManager | None
    pages: np.ndarray
    sequence: Sequence
    state: Pool | None

    @property
    def page_lists(self) -> list[np.ndarray]:
        return [self.pages, *[_STATE_PAGE] * (self.state is not None)]


class Rank:
    """Can have several shards open. Methods act on the shard and prompt of the latest `place`."""

    def __init__(self, device: Device, rank: int, seed: int) -> None:
        torch.set_num_threads(1)
        self._device = device
        self._rank = rank
        self._rng = np.random.default_rng(seed)
        self._shards: dict[Shard, _OpenShard] = {}
        self._stack = ExitStack()
        self._news = threading.Event()
        self._claims: dict[str, HandoffId] = {}
        self._is_busy = False

    def open(self, shard: Shard, *sources: str) -> str:
        if shard not in self._shards:
            self._shards[shard] = self._allocate(shard)
        for endpoint in sources:
            self._shards[shard].transceiver.meet(endpoint)
        return self._shards[shard].transceiver.endpoint

    def close(self) -> None:
        self._stack.close()
        self._shards.clear()

    def place(self, shard: Shard, prompt: Prompt, *tickets: str) -> None:
        """Give a prompt pages, and offer any tickets. Without a cache the pages are random."""
        side, num_tokens = self._shards[shard], len(prompt.tokens)
        self._side, self._prompt = side, prompt
        if side.cache is None:
            side.pages = self._scatter(shard)[: num_tokens // shard.tokens_per_page]
        else:
            side.cache.free_resources(side.sequence)
            side.sequence = Sequence([*prompt.tokens, 0], salt=prompt.salt)
            side.cache.prepare_context(side.sequence, num_tokens)
            side.cache.commit(side.sequence, num_tokens)
            side.cache.pin(side.sequence)
        self._offers = [side.transceiver.offer(ticket) for ticket in tickets]

    def publish(self, num_tokens: int, at: float = 0.0) -> float:
        """At time `at`, look the pages up and publish them. Returns when it really began."""
        side, started = self._side, _sleep_until(at)
        if side.cache is not None:
            [side.pages] = side.cache.pages(side.sequence)
        for handoff in self._offers:
            side.transceiver.publish(handoff, side.page_lists, num_tokens)
        return started

    def send(self, schedule: list[tuple[int, float]]) -> list[float]:
        """Call `publish` for each (tokens, time), and then wait until all offers are sent."""
        starts = [self.publish(num_tokens, at) for num_tokens, at in schedule]
        self._await(set(self._offers), polls=False)
        return starts

    def expect(self, ticket: str) -> None:
        self._claims[ticket] = self._side.transceiver.expect(ticket, self._prompt)

    def fetch(self, tickets: list[str], at: float, polls: bool) -> list[tuple[float, float]]:
        """From time `at` on, receive one ticket after another. Returns each one's (start, end)."""
        spans, started = [], _sleep_until(at)
        for ticket in tickets:
            if ticket not in self._claims:
                self.expect(ticket)
            handoff = self._claims.pop(ticket)
            self._side.transceiver.receive(handoff, self._side.page_lists)
            self._await({handoff}, polls)
            spans.append((started, time.monotonic()))
            started = time.monotonic()
        return spans

    def fingerprint(self) -> np.ndarray:
        """A checksum of each head, by torch alone, so that our kernels do not check themselves."""
        side, layout = self._side, self._side.memory.layouts[0]
        shape = (len(layout.bases), layout.group.num_heads, layout.tokens_per_page, -1)
        pool, size = (
            side.pool.tensor()[: side.pool.size_bytes].view(torch.int64),
            layout.page_stride // 8,
        )
        pages = (pool[page * size : (page + 1) * size] for page in side.pages.tolist())
        rows = torch.cat([page.view(shape).sum(3) for page in pages], dim=2)
        weights = 2 * torch.arange(rows.shape[2], device=rows.device) + 1
        sums = (rows * weights).sum(2).T
        if side.state is not None:
            sums += side.state.tensor()[: HYBRID_STATE.page_bytes(1)].view(torch.int64).sum()
        return sums.cpu().numpy()

    def footprint(self) -> np.ndarray:
        """How much `_count_resources` has grown since before the latest transceiver was made."""
        return np.subtract(_count_resources(), self._resources)

    def keep_busy(self, is_busy: bool) -> None:
        """Start or stop multiplying matrices of a prefill's size, without a pause."""
        self._is_busy = is_busy
        if is_busy:
            self._worker = threading.Thread(target=self._multiply, daemon=True)
            self._worker.start()
        else:
            self._worker.join()

    def _await(self, handoffs: set[HandoffId], polls: bool) -> None:
        """Poll in a tight loop, or else only when `on_progress` has been called."""
        while handoffs:
            if not polls:
                self._news.wait()
                self._news.clear()
            if progress := self._side.transceiver.poll():
                for failure in progress.failed.values():
                    raise KVFerryError(f"the hand-off failed: {failure}")
                handoffs.difference_update(progress.received, progress.sent)

    def _scatter(self, shard: Shard) -> np.ndarray:
        """All the pool's pages in random order. There are a quarter more than a prompt needs."""
        num_pages = shard.num_tokens // shard.tokens_per_page * 5 // 4
        return self._rng.permutation(num_pages).astype(np.int32)

    def _allocate(self, shard: Shard) -> _OpenShard:
        num_heads = LLAMA_KV.num_heads // shard.num_ranks
        group = replace(LLAMA_KV, num_heads=num_heads, first_head=self._rank * num_heads)
        group = HYBRID_KV if shard.is_hybrid else group
        state = self._make_pool(HYBRID_STATE.page_bytes(1)) if shard.is_hybrid else None
        pages = self._scatter(shard)
        size_bytes = len(pages) * shard.tokens_per_page * group.token_bytes
        cache = self._make_cache(group, size_bytes) if shard.has_cache else None
        if cache is None:
            pool = self._make_pool(size_bytes)
            parts = {group: pool} | ({HYBRID_STATE: state} if state else {})
            memory = KVMemory.from_pools([*parts], [*parts.values()], shard.tokens_per_page)
        else:
            [pool], memory = cache.pools, cache.memory
        for each in filter(None, (pool, state)):
            words = each.tensor()[: each.size_bytes].view(torch.int64).view(each.num_chunks, -1)
            words[0].random_()
            for index in range(1, len(words)):
                torch.add(words[0], index, out=words[index])
        record_event(self._device).synchronize()
        # Numba's first use loads SciPy, whose threads must not be counted as the transceiver's.
        VramRegionMap().split(MemoryDescs.on(self._device, [(0, 1)]))
        self._resources = _count_resources()
        transceiver = Transceiver(
            memory,
            MODEL_ID,
            rank=self._rank,
            num_ranks=shard.num_ranks,
            transport=shard.transport,
            on_progress=self._news.set,
        )
        self._stack.enter_context(transceiver)
        pages = pages[: shard.num_tokens // shard.tokens_per_page]
        return _OpenShard(memory, transceiver, pool, cache, pages, Sequence([0]), state)

    def _make_pool(self, size_bytes: int) -> Pool:
        pool = self._stack.enter_context(make_pool(self._device, size_bytes, CHUNK_BYTES))
        pool.resize(pool.reserved_bytes // CHUNK_BYTES)
        return pool

    def _make_cache(self, group: LayerGroup, size_bytes: int) -> KVCacheManager:
        """Scatter a new cache's pages: fill it with short prompts, and free them at random."""
        config = CacheConfig(size_bytes=size_bytes)
        cache = self._stack.enter_context(KVCacheManager([group], config, self._device))
        fillers: list[Sequence] = []
        while cache.prepare_context(filler := Sequence([len(fillers)] * 16)):
            cache.commit(filler, 16)
            cache.release_index_slot(filler)
            fillers.append(filler)
        for index in self._rng.permutation(len(fillers)):
            cache.free_resources(fillers[index])
        return cache

    def _multiply(self) -> None:
        num_tokens = 8192 if self._device.is_cuda else 64
        options = {"dtype": torch.bfloat16, "device": str(self._device)}
        tokens, weights = (torch.randn(rows, 4096, **options) for rows in (num_tokens, 14336))  # type: ignore[call-overload]
        while self._is_busy:
            for _ in range(16 if self._device.is_cuda else 1):
                torch.nn.functional.linear(tokens, weights)
            record_event(self._device).synchronize()


def _sleep_until(at: float) -> float:
    """Return the time of waking. All processes of a host share the monotonic clock."""
    time.sleep(max(at - time.monotonic(), 0))
    return time.monotonic()


def _count_resources() -> tuple[int, int, int]:
    """This process's threads, the Python threads among them, and its connected sockets."""
    num_sockets = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as end:
                    # A socket pair, which only wakes a thread, has a name at neither end.
                    num_sockets += bool(end.getpeername() or end.getsockname())
    return len(os.listdir("/proc/self/task")), threading.active_count(), num_sockets
