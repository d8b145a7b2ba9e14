"""A stand-in for a model: KV that is a function of all the tokens so far, in real pages."""

import time
import zlib
from functools import cache, partial
from itertools import product

import numpy as np
import torch

from kvferry.cache import CacheConfig, KVCacheManager, Sequence, SequenceState
from kvferry.memory import HOST, NO_PAGE, Buffer, KVMemory, LayerGroup, granularity


def group(device=HOST, *, row_bytes=256, **fields):
    """Rows scale with the device's granularity, so a pool has as many chunks on either."""
    fields = {"layers": (0, 1), "num_heads": 1, "dtype": "float8_e4m3fn"} | fields
    element = 2 if fields["dtype"] == "bfloat16" else 1
    scale = granularity(device or HOST) // granularity(HOST)
    return LayerGroup(head_dim=row_bytes * scale // element, **fields)


def unequal_group(device=HOST, **fields):
    """Buffers that differ in heads, width and dtype. The scales leave padding behind them."""
    scale = granularity(device or HOST) // granularity(HOST)
    buffers = [
        Buffer(role="k", num_heads=2, head_dim=24 * scale, dtype="bfloat16"),
        Buffer(role="scales", num_heads=1, head_dim=3, dtype="uint8"),
        Buffer(role="v", num_heads=1, head_dim=20 * scale, dtype="float32"),
    ]
    return LayerGroup(buffers=buffers, **{"layers": (6, 7)} | fields)


def state_group(device=HOST, *, layer=8, num_rows=7):
    """With 7 rows, its page is exactly one chunk."""
    width = 128 * granularity(device or HOST) // granularity(HOST)
    buffers = [
        Buffer(role="conv", num_heads=2, head_dim=width, dtype="bfloat16"),
        Buffer(role="ssm", num_heads=1, num_rows=num_rows, head_dim=width, dtype="float32"),
    ]
    return LayerGroup(layers=(layer,), buffers=buffers, state=True)


def make_manager(
    device=None, groups=None, *, pages=8, on_events=None, clock=time.monotonic, **settings
):
    """Four tokens a page. The default group's page is exactly one chunk."""
    if "size_bytes" not in settings:
        settings["num_tokens"] = 4 * pages
    config = CacheConfig(**{"tokens_per_page": 4, "eviction": "lru"} | settings)
    groups = groups or [group(device)]
    return KVCacheManager(groups, config, device, on_events=on_events, clock=clock)


def page_bytes(device=HOST):
    return granularity(device or HOST)


def settle(manager):
    manager.poll()
    while manager.busy:
        manager.poll(timeout_s=1)


def kv_values(tokens, scope="", contents=()):
    value, values = zlib.crc32(scope.encode()), []
    for at, token in enumerate(tokens):
        for content in contents:
            if content.start <= at < content.end:
                value = zlib.crc32(content.digest, value)
        value = zlib.crc32(token.to_bytes(4, "little"), value)
        values.append(value >> 1)
    return np.array(values, np.int32)


class Contents:
    """Every byte of a row follows from its token's value, and from its place in the layer group.

    Recurrent state is the rows of the last token that was run, and zeros before the first.
    """

    def __init__(self, manager):
        self.manager, memory = manager, manager.memory
        on_host = not memory.device.is_cuda  # NumPy is the faster for arrays this small.
        self._array = np.asarray if on_host else partial(torch.as_tensor, device=str(memory.device))
        self._buffers = []
        for number, each in enumerate(manager.groups):
            alone = KVMemory.from_pools([each], [manager.pools[number]], manager.tokens_per_page)
            roles = [buffer.role for buffer in each.all_buffers]
            views = [alone.tensor(*at).view(torch.uint8) for at in product(each.layers, roles)]
            self._buffers.append([view.numpy() for view in views] if on_host else views)

    def write(self, sequence, values, start, end, visible_from=None):
        """Write tokens `[start, end)`; as a hand-off does, only those that `visible_from` sees."""
        for number, each in enumerate(self.manager.groups):
            if each.state and visible_from is None:  # a model computes it from the state before
                self._check(sequence, number, values, range(start))
            spans = [range(end)] if visible_from is None else each.visible(visible_from)
            tokens = [token for span in spans for token in span if start <= token < end]
            tokens = range(end) if each.state else tokens
            for buffer, where, expected in self._locate(sequence, number, values, tokens):
                buffer[where] = expected

    def check(self, sequence, values, num_tokens):
        """All that the token after `num_tokens` depends on is right."""
        for number, each in enumerate(self.manager.groups):
            tokens = [token for span in each.visible(num_tokens) for token in span]
            self._check(sequence, number, values, tokens)

    def admit(self, tokens, **fields):
        """Admit a prompt, and check what was cached."""
        sequence = Sequence(tokens, **fields)
        while sequence.state is SequenceState.WAITING:
            assert self.manager.prepare_context(sequence)
            settle(self.manager)
        self.check(sequence, values_of(sequence), sequence.num_cached)
        return sequence

    def step(self, sequence, end):
        """Run the tokens up to `end`, without committing them."""
        assert self.manager.resize_context(sequence, end)
        self.write(sequence, values_of(sequence), sequence.num_committed, end)

    def advance(self, sequence, more=()):
        """Add tokens, and run all that are missing, in steps that end where the manager asks."""
        sequence.extend(more)
        while sequence.num_committed < len(sequence):
            end = self.manager.next_snapshot(sequence) or len(sequence)
            self.step(sequence, end)
            self.manager.commit(sequence, end)

    def run(self, tokens, **fields):
        """Admit a prompt and compute it. It stays active."""
        sequence = self.admit(tokens, **fields)
        self.advance(sequence)
        return sequence

    def serve(self, tokens, answer=(), **fields):
        """`run`, decode the answer, and free. Returns the hit."""
        sequence = self.run(tokens, **fields)
        for token in answer:
            self.advance(sequence, [token])
        self.manager.free_resources(sequence)
        return sequence.num_cached

    def _check(self, sequence, number, values, tokens):
        for buffer, where, expected in self._locate(sequence, number, values, tokens):
            assert (buffer[where] == expected).all()

    def _locate(self, sequence, number, values, tokens):
        """Each buffer of a group, with the index of those tokens' rows and their right bytes."""
        each, size = self.manager.groups[number], self.manager.tokens_per_page
        pages = self.manager.pages(sequence)[number].astype(np.int64)
        if each.state:
            (page,) = pages
            where, values = (page,), values[tokens[-1:]] if tokens else np.zeros(1, np.int32)
        else:
            tokens = np.array(tokens, np.int64)
            pages, values = pages[tokens // size], values[tokens]
            where = self._array(pages), slice(None), self._array(tokens % size)
        assert NO_PAGE not in pages
        assert (pages < self.manager.pools[number].size_bytes // each.page_bytes(size)).all()
        for index, buffer in enumerate(self._buffers[number]):
            factors = _factors(index, buffer.shape[1], buffer.shape[3])
            rows = (values.view(np.uint32)[:, None, None] * factors >> 24).astype(np.uint8)
            yield buffer, where, self._array(rows[0, :, None] if each.state else rows)


@cache
def _factors(seed, num_heads, row_bytes):
    return np.random.default_rng(seed).integers(1 << 32, size=(num_heads, row_bytes), dtype="u4")


def values_of(sequence):
    return kv_values(sequence.chain.tokens, contents=sequence.contents)


def serve(manager, tokens, **fields):
    """Run a prompt through a manager, and write no KV. Returns the hit."""
    sequence = Sequence(tokens, **fields)
    assert manager.prepare_context(sequence)
    manager.commit(sequence, len(sequence))
    manager.free_resources(sequence)
    return sequence.num_cached


def prompt(name, num_tokens):
    """Tokens that share nothing with those of another `name`."""
    return list(range(name * 10_000, name * 10_000 + num_tokens))


def assert_clean(manager):
    stats = manager.stats()
    assert all(tier.pages.held == 0 for tier in stats.tiers.values())
    assert (stats.index_slots.used, stats.suspended_sequences) == (0, 0)
