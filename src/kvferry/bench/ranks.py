"""A process that holds KV in Llama-3.1-8B's shape, and hands it off without running the model."""

import statistics
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

import numpy as np
import torch
from msgspec import Struct

from kvferry.bench.pieces import CHUNK_BYTES
from kvferry.errors import KVFerryError
from kvferry.handoff import HandoffId, Prompt, Transceiver
from kvferry.handoff.rows import Grid, Runs
from kvferry.memory import Device, KVMemory, LayerGroup, make_pool, record_event
from kvferry.memory.copier import Copier

MODEL_ID = "Llama-3.1-8B's shape"
NUM_LAYERS, NUM_HEADS, HEAD_DIM = 32, 8, 128
TOKEN_BYTES = NUM_LAYERS * 2 * NUM_HEADS * HEAD_DIM * 2


class Shard(Struct, frozen=True):
    """One side of a hand-off, on all its ranks."""

    num_tokens: int
    num_ranks: int = 1
    tokens_per_page: int = 16
    transport: str = "local"

    @property
    def prompt(self) -> Prompt:
        return Prompt(np.arange(self.num_tokens))  # type: ignore[arg-type]


class _Open(Struct):
    memory: KVMemory
    transceiver: Transceiver
    pages: np.ndarray


class Rank:
    """One rank of each shard that is opened. A prompt's pages are scattered over the pool."""

    def __init__(self, device: Device, rank: int, seed: int) -> None:
        torch.set_num_threads(1)
        self._device = device
        self._rank = rank
        self._rng = np.random.default_rng(seed)
        self._shards: dict[Shard, _Open] = {}
        self._stack = ExitStack()
        self._news = threading.Event()
        self._is_busy = False

    def open(self, shard: Shard) -> str:
        if shard not in self._shards:
            self._shards[shard] = self._allocate(shard)
        return self._shards[shard].transceiver.endpoint

    def close(self) -> None:
        self._stack.close()
        self._shards.clear()

    def meet(self, shard: Shard, endpoints: Sequence[str]) -> None:
        for endpoint in endpoints:
            self._shards[shard].transceiver.meet(endpoint)

    def publish(self, shard: Shard, ticket: str) -> None:
        """Offer a whole prompt, and leave its sums the time that a router's hop would."""
        held = self._shards[shard]
        held.transceiver.poll()
        held.transceiver.publish(held.transceiver.offer(ticket), [held.pages], shard.num_tokens)
        time.sleep(0.005 + self.time_sums(shard))

    def prefill(
        self, shard: Shard, ticket: str, num_chunks: int, chunk_s: float, early: bool
    ) -> float:
        """Let a prefill's time pass, publishing each chunk if `early`. Returns when it ended."""
        held = self._shards[shard]
        handoff, started = held.transceiver.offer(ticket), time.monotonic()
        for chunk in range(1, num_chunks + 1):
            time.sleep(max(started + chunk * chunk_s - time.monotonic(), 0))
            if early or chunk == num_chunks:
                held.transceiver.publish(
                    handoff, [held.pages], shard.num_tokens * chunk // num_chunks
                )
        return started + num_chunks * chunk_s

    def time_sums(self, shard: Shard) -> float:
        held = self._shards[shard]
        grid, copier = Grid(held.memory.layouts[0]), Copier(self._device)
        started = time.perf_counter()
        runs = Runs.of(range(shard.num_tokens), grid)
        copier.running_sums(grid.rows(slice(None), runs, held.pages)).wait()
        return time.perf_counter() - started

    def fetch(self, shard: Shard, ticket: str, at: float = 0.0) -> tuple[float, float]:
        """Begin at a given moment. Returns the clock before `expect`, and once the pages commit."""
        held, prompt = self._shards[shard], shard.prompt
        if at:
            time.sleep(max(at - time.monotonic() - 0.001, 0))
        while time.monotonic() < at:
            pass
        started = time.monotonic()
        handoff = held.transceiver.expect(ticket, prompt)
        held.transceiver.receive(handoff, [held.pages])
        self._await(held.transceiver, handoff)
        return started, time.monotonic()

    def fetch_each(self, shard: Shard, tickets: Sequence[str]) -> float:
        """One after another. Returns the median time."""
        spans = [self.fetch(shard, ticket) for ticket in tickets]
        return statistics.median(end - start for start, end in spans)

    def keep_busy(self, is_busy: bool) -> None:
        """Multiply matrices of a prefill's size without a pause."""
        self._is_busy = is_busy
        if is_busy:
            self._worker = threading.Thread(target=self._multiply, daemon=True)
            self._worker.start()
        else:
            self._worker.join()

    def _await(self, transceiver: Transceiver, handoff: HandoffId) -> None:
        while self._news.wait():
            self._news.clear()
            progress = transceiver.poll()
            if handoff in progress.failed:
                raise KVFerryError(f"the hand-off failed: {progress.failed[handoff]}")
            if handoff in progress.received:
                return

    def _allocate(self, shard: Shard) -> _Open:
        num_heads = NUM_HEADS // shard.num_ranks
        group = LayerGroup(
            layers=tuple(range(NUM_LAYERS)),
            num_heads=num_heads,
            head_dim=HEAD_DIM,
            dtype="bfloat16",
            first_head=self._rank * num_heads,
        )
        used = -(-shard.num_tokens // shard.tokens_per_page)
        num_pages = used + used // 4
        size_bytes = num_pages * shard.tokens_per_page * group.token_bytes
        pool = self._stack.enter_context(make_pool(self._device, size_bytes, CHUNK_BYTES))
        pool.resize(pool.reserved_bytes // CHUNK_BYTES)
        words = pool.tensor().view(torch.int64).view(pool.num_chunks, -1)
        words[0].random_()
        for index in range(1, len(words)):
            torch.add(words[0], index, out=words[index])
        record_event(self._device).synchronize()
        memory = KVMemory.from_pools([group], [pool], shard.tokens_per_page)
        transceiver = Transceiver(
            memory,
            MODEL_ID,
            rank=self._rank,
            num_ranks=shard.num_ranks,
            transport=shard.transport,
            on_progress=self._news.set,
        )
        self._stack.enter_context(transceiver)
        return _Open(memory, transceiver, self._rng.permutation(num_pages)[:used])

    def _multiply(self) -> None:
        num_tokens = 8192 if self._device.is_cuda else 64
        options = {"dtype": torch.bfloat16, "device": str(self._device)}
        tokens, weights = (torch.randn(rows, 4096, **options) for rows in (num_tokens, 14336))  # type: ignore[call-overload]
        while self._is_busy:
            for _ in range(16 if self._device.is_cuda else 1):
                torch.nn.functional.linear(tokens, weights)
            record_event(self._device).synchronize()
