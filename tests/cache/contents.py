"""A stand-in for a model: KV that is a function of all the tokens so far, in real pages."""

import zlib
from functools import partial

import numpy as np
import torch

from kvferry.cache import CacheConfig, KVCacheManager, Sequence, SequenceState
from kvferry.memory import HOST, NO_PAGE, LayerGroup, granularity


def group(device=HOST, *, row_bytes=256, **fields):
    """Rows scale with the device's granularity, so a pool has as many chunks on either."""
    fields = {"layers": (0, 1), "num_heads": 1, "dtype": "float8_e4m3fn"} | fields
    element = 2 if fields["dtype"] == "bfloat16" else 1
    scale = granularity(device or HOST) // granularity(HOST)
    return LayerGroup(head_dim=row_bytes * scale // element, **fields)


def make_manager(device=None, groups=None, *, pages=8, on_events=None, **settings):
    """Four tokens a page. The default group's page is exactly one chunk."""
    if "size_bytes" not in settings:
        settings["num_tokens"] = 4 * pages
    config = CacheConfig(**{"tokens_per_page": 4, "eviction": "lru"} | settings)
    return KVCacheManager(groups or [group(device)], config, device, on_events=on_events)


def page_bytes(device=HOST):
    return granularity(device or HOST)


def settle(manager):
    manager.poll()
    while manager.busy:
        manager.poll(timeout_s=1)


def kv_values(tokens, scope=""):
    value, values = zlib.crc32(scope.encode()), []
    for token in tokens:
        value = zlib.crc32(token.to_bytes(4, "little"), value)
        values.append(value >> 1)
    return np.array(values, np.int32)


class Contents:
    def __init__(self, manager):
        self.manager = manager
        self._words = [pool.tensor().view(torch.int32) for pool in manager.pools]
        if manager.memory.device.is_cuda:
            self._array = partial(torch.as_tensor, device=self._words[0].device)
        else:  # NumPy is the faster for arrays this small.
            self._array, self._words = np.asarray, [words.numpy() for words in self._words]

    def write(self, sequence, values, start, end, visible_from=None):
        """Write tokens `[start, end)`; as a hand-off does, only those that `visible_from` sees."""
        for index, each in enumerate(self.manager.groups):
            spans = [range(end)] if visible_from is None else each.visible(visible_from)
            tokens = [token for span in spans for token in span if start <= token < end]
            rows, pages, offsets = self._locate(sequence, index, tokens)
            rows[pages, :, offsets] = self._expected(values[tokens], rows)

    def check(self, sequence, values, num_tokens):
        """All that the token after `num_tokens` attends to is right."""
        for index, each in enumerate(self.manager.groups):
            tokens = [token for span in each.visible(num_tokens) for token in span]
            rows, pages, offsets = self._locate(sequence, index, tokens)
            assert (rows[pages, :, offsets] == self._expected(values[tokens], rows)).all()

    def run(self, tokens, **fields):
        """Admit a prompt, check what was cached, and compute the rest. It stays active."""
        sequence, values = Sequence(tokens, **fields), kv_values(tokens)
        while sequence.state is SequenceState.WAITING:
            assert self.manager.prepare_context(sequence)
            settle(self.manager)
        self.check(sequence, values, sequence.num_cached)
        self.write(sequence, values, sequence.num_cached, len(tokens))
        self.manager.commit(sequence, len(tokens))
        return sequence

    def serve(self, tokens, **fields):
        """`run` and free. Returns the hit."""
        sequence = self.run(tokens, **fields)
        self.manager.free_resources(sequence)
        return sequence.num_cached

    def _expected(self, values, rows):
        heads = np.arange(rows.shape[1], dtype=np.int32)
        return self._array((values[:, None] ^ heads)[:, :, None])

    def _locate(self, sequence, index, tokens):
        each, size = self.manager.groups[index], self.manager.tokens_per_page
        num_pages = self.manager.pools[index].size_bytes // (size * each.token_bytes)
        rows = self._words[index][: num_pages * size * each.token_bytes // 4]
        rows = rows.reshape(
            num_pages, each.token_bytes // each.row_bytes, size, each.row_bytes // 4
        )
        tokens = np.array(tokens, np.int64)
        pages = self.manager.pages(sequence)[index][tokens // size].astype(np.int64)
        assert NO_PAGE not in pages
        assert (pages < num_pages).all()
        return rows, self._array(pages), self._array(tokens % size)


def serve(manager, tokens, **fields):
    """Run a prompt through the books alone. Returns the hit."""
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
