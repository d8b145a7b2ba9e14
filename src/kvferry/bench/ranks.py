"""A process that holds KV in Llama-3.1-8B's shape, and hands it off without running the model."""

import os
import socket
import threading
import time
from contextlib import ExitStack, suppress

import numpy as np
import torch
from msgspec import Struct

from kvferry.bench.pieces import CHUNK_BYTES
from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.errors import KVFerryError
from kvferry.handoff import HandoffId, Prompt, Transceiver
from kvferry.memory import Buffer, Device, KVMemory, LayerGroup, Pool, make_pool, record_event
from kvferry.transport import MemoryDescs, VramRegionMap

MODEL_ID = "Llama-3.1-8B's shape"
NUM_LAYERS, NUM_HEADS, HEAD_DIM = 32, 8, 128
TOKEN_BYTES = NUM_LAYERS * 2 * NUM_HEADS * HEAD_DIM * 2
HYBRID_KV = LayerGroup(layers=tuple(range(3, 32, 4)), num_heads=4, head_dim=256, dtype="bfloat16")
HYBRID_STATE = LayerGroup(
    layers=tuple(layer for layer in range(32) if layer not in HYBRID_KV.layers),
    buffers=(
        Buffer(role="conv", num_heads=1, num_rows=128, head_dim=256, dtype="bfloat16"),
        Buffer(role="recurrent", num_heads=32, num_rows=128, head_dim=128, dtype="float32"),
    ),
    state=True,
)
"""With `HYBRID_KV`, the groups that our server gives Qwen3.5-9B."""


_STATE_PAGE = np.zeros(1, np.int32)


class Shard(Struct, frozen=True):
    """One side of a hand-off, on all its ranks, with room for prompts of up to `num_tokens`."""

    num_tokens: int
    num_ranks: int = 1
    tokens_per_page: int = 16
    transport: str = "local"
    has_cache: bool = False
    is_hybrid: bool = False
    """Qwen3.5-9B's shape instead, on one rank and without a cache."""


class _Open(Struct):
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
    """One rank of each shard that is opened. Its verbs act on the prompt that was placed last."""

    def __init__(self, device: Device, rank: int, seed: int) -> None:
        torch.set_num_threads(1)
        self._device = device
        self._rank = rank
        self._rng = np.random.default_rng(seed)
        self._shards: dict[Shard, _Open] = {}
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
        """Give a prompt pages, and offer any tickets. Only a cache reuses a prompt's pages."""
        held, num_tokens = self._shards[shard], len(prompt.tokens)
        self._held, self._prompt = held, prompt
        if held.cache is None:
            held.pages = self._scatter(shard)[: num_tokens // shard.tokens_per_page]
        else:
            held.cache.free_resources(held.sequence)
            held.sequence = Sequence([*prompt.tokens, 0], salt=prompt.salt)
            held.cache.prepare_context(held.sequence, num_tokens)
            held.cache.commit(held.sequence, num_tokens)
            held.cache.pin(held.sequence)
        self._offers = [held.transceiver.offer(ticket) for ticket in tickets]

    def publish(self, num_tokens: int, at: float = 0.0) -> float:
        """Returns the clock from before the pages were looked up and published."""
        held, started = self._held, _sleep_until(at)
        if held.cache is not None:
            [held.pages] = held.cache.pages(held.sequence)
        for handoff in self._offers:
            held.transceiver.publish(handoff, held.page_lists, num_tokens)
        return started

    def send(self, schedule: list[tuple[int, float]]) -> list[float]:
        """Publish so many tokens at each moment, and then wait until the offers are sent."""
        starts = [self.publish(num_tokens, at) for num_tokens, at in schedule]
        self._await(set(self._offers), polls=False)
        return starts

    def expect(self, ticket: str) -> None:
        self._claims[ticket] = self._held.transceiver.expect(ticket, self._prompt)

    def fetch(self, tickets: list[str], at: float, polls: bool) -> list[tuple[float, float]]:
        """From a given moment on, receive each in turn. Returns when each began and ended."""
        spans, started = [], _sleep_until(at)
        for ticket in tickets:
            if ticket not in self._claims:
                self.expect(ticket)
            handoff = self._claims.pop(ticket)
            self._held.transceiver.receive(handoff, self._held.page_lists)
            self._await({handoff}, polls)
            spans.append((started, time.monotonic()))
            started = time.monotonic()
        return spans

    def fingerprint(self) -> np.ndarray:
        """Sums for each head that depend on every word and its token. Torch alone takes them."""
        held, layout = self._held, self._held.memory.layouts[0]
        shape = (len(layout.bases), layout.group.num_heads, layout.tokens_per_page, -1)
        pool, size = (
            held.pool.tensor()[: held.pool.size_bytes].view(torch.int64),
            layout.page_stride // 8,
        )
        pages = (pool[page * size : (page + 1) * size] for page in held.pages.tolist())
        rows = torch.cat([page.view(shape).sum(3) for page in pages], dim=2)
        weights = 2 * torch.arange(rows.shape[2], device=rows.device) + 1
        sums = (rows * weights).sum(2).T
        if held.state is not None:
            sums += held.state.tensor()[: HYBRID_STATE.page_bytes(1)].view(torch.int64).sum()
        return sums.cpu().numpy()

    def footprint(self) -> np.ndarray:
        """What `_count_resources` has gained since just before the latest transceiver was made."""
        return np.subtract(_count_resources(), self._resources)

    def keep_busy(self, is_busy: bool) -> None:
        """Multiply matrices of a prefill's size without a pause."""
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
            if progress := self._held.transceiver.poll():
                for failure in progress.failed.values():
                    raise KVFerryError(f"the hand-off failed: {failure}")
                handoffs.difference_update(progress.received, progress.sent)

    def _scatter(self, shard: Shard) -> np.ndarray:
        """All the pool's pages in random order. There are a quarter more than a prompt needs."""
        num_pages = shard.num_tokens // shard.tokens_per_page * 5 // 4
        return self._rng.permutation(num_pages).astype(np.int32)

    def _allocate(self, shard: Shard) -> _Open:
        num_heads = NUM_HEADS // shard.num_ranks
        group = LayerGroup(
            layers=tuple(range(NUM_LAYERS)),
            num_heads=num_heads,
            head_dim=HEAD_DIM,
            dtype="bfloat16",
            first_head=self._rank * num_heads,
        )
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
        # Numba loads SciPy at its first use in a process, and that starts a thread for each core.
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
        return _Open(memory, transceiver, pool, cache, pages, Sequence([0]), state)

    def _make_pool(self, size_bytes: int) -> Pool:
        pool = self._stack.enter_context(make_pool(self._device, size_bytes, CHUNK_BYTES))
        pool.resize(pool.reserved_bytes // CHUNK_BYTES)
        return pool

    def _make_cache(self, group: LayerGroup, size_bytes: int) -> KVCacheManager:
        """It starts full of one-page prompts that ended in random order, so its pages scatter."""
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
    """Returns the clock, which all processes of a host share."""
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
