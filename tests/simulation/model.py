"""A stand-in for a model, on real pages: its KV is a hash of the prefix, its token one of the KV.

So one wrong row in view changes every later token, and the right answer to a prompt is known
without a cache. With a state group, the hash is carried from step to step in the state.
"""

from functools import cache

import numpy as np

from kvferry.engine.step import Result, Sample
from kvferry.memory import Buffer, LayerGroup
from kvferry.memory.host import host_array

VOCAB_SIZE = 2**16

_SHAPE = {"num_heads": 2, "head_dim": 8, "dtype": "float32"}
_UNEQUAL = (
    Buffer(role="k", num_heads=2, head_dim=32, dtype="float8_e4m3fn"),
    Buffer(role="v", num_heads=2, head_dim=16, dtype="float8_e4m3fn"),
    Buffer(role="scales", num_heads=2, head_dim=2, dtype="float32"),
    Buffer(role="index", num_heads=1, head_dim=8, dtype="bfloat16"),
)
_WORDS = 32  # of 64 bits, for one token in all the layers of a group, with either set of buffers
_TAGS = np.random.default_rng(0).integers(2**63, size=(2, _WORDS), dtype=np.uint64)
_TAGS[0, 0] = 0  # so that this word is the hash itself
_STATE = LayerGroup(
    layers=(4, 5),
    buffers=[
        Buffer(role="conv", num_heads=1, head_dim=8, dtype="float16"),
        Buffer(role="recurrent", num_heads=2, num_rows=3, head_dim=8, dtype="float32"),
    ],
    state=True,
)
_STATE_FACTORS = np.arange(1, _STATE.page_bytes(1) // 4, 2, dtype=np.uint64)


def layer_groups(window=None, sink_tokens=0, has_state=False, is_unequal=False):
    shape = {"buffers": _UNEQUAL} if is_unequal else _SHAPE
    full = LayerGroup(layers=(0, 2), **shape)
    windowed = LayerGroup(layers=(1, 3), window=window, sink_tokens=sink_tokens, **shape)
    return (full, *[windowed] * bool(window), *[_STATE] * has_state)


def _hashes(tokens, state=0):
    mixed = [state := (state * 0x9E3779B97F4A7C15 + token + 1) % 2**64 for token in tokens]
    return np.array(mixed, np.uint64)


def _rows(group, hashes):
    """[tokens, words]"""
    return hashes[:, None] ^ _TAGS[group]


@cache
def _word_offsets(group, tokens_per_page):
    """[token, word]: where each lies in a page, which is [layer][buffer][head][token][dim]."""
    widths = [each.row_bytes // 8 for each in group.all_buffers for _ in each.heads]
    edges = np.cumsum(widths * len(group.layers))[:-1] * tokens_per_page
    planes = np.split(np.arange(tokens_per_page * _WORDS), edges)
    return np.hstack([plane.reshape(tokens_per_page, -1) for plane in planes])


@cache
def _visible(group, num_tokens, with_next=False):
    seen = [position for part in group.visible(num_tokens) for position in part]
    return np.array(seen + [num_tokens] * with_next, int)


def _total(views):
    return sum(int(rows.sum()) for rows in views)


def _draw(features, seed):
    return ((features + (seed or 0)) * 0xD6E8FEB86659FD93 >> 48) % VOCAB_SIZE


def reference(groups, prompt, max_tokens, seed=None):
    groups = [group for group in groups if not group.state]
    tokens, hashes = [], np.append(_hashes(prompt), np.zeros(max_tokens, np.uint64))
    for last in range(len(prompt) - 1, len(prompt) + max_tokens - 1):
        views = [_rows(g, hashes[_visible(group, last, True)]) for g, group in enumerate(groups)]
        tokens.append(_draw(_total(views), seed))
        [hashes[last + 1]] = _hashes(tokens[-1:], int(hashes[last]))
    return tokens


class HashModel:
    def __init__(self, cache, runs_ahead=False):
        self._cache, self._runs_ahead = cache, runs_ahead
        self._drawn = []
        self._size = size = cache.tokens_per_page
        page_words = size * _WORDS
        self._groups = [group for group in cache.groups if not group.state]
        self._offsets = [_word_offsets(group, size) for group in self._groups]
        self._pages, self._states = [], None
        for group, pool in zip(cache.groups, cache.pools, strict=True):
            words = host_array(pool.base, pool.reserved_bytes).view(np.uint64)
            if group.state:
                width = len(_STATE_FACTORS)
                self._states = words[: len(words) // width * width].reshape(-1, width)
                continue
            whole = words[: len(words) // page_words * page_words]
            self._pages.append(whole.reshape(-1, page_words))

    def run(self, step):
        token_ids = [self._drawn[~id].token if id < 0 else id for id in step.token_ids.tolist()]
        spans, offset = list(zip(step.starts.tolist(), step.counts.tolist(), strict=True)), 0
        for row, (start, count) in enumerate(spans):
            tables = [table[row] for table in step.page_tables]
            state = int(self._read(0, tables[0], np.array([start - 1]))[0, 0]) if start else 0
            if self._states is not None:
                recurrent = self._states[tables.pop()[0]]
                assert (recurrent == _STATE_FACTORS * state).all(), "wrong KV: the state differs"
            hashes = _hashes(token_ids[offset : offset + count], state)
            if self._states is not None:
                recurrent[:] = _STATE_FACTORS * hashes[-1]
            offset += count
            for group, table in enumerate(tables):
                where = self._locate(group, table, np.arange(start, start + count))
                self._pages[group][where] = _rows(group, hashes)
        features = [self._features(step, row, sum(span) - 1) for row, span in enumerate(spans)]
        features += [int(each.features) for each in step.handed]
        self._drawn = [Sample(_draw(features[d.sequence_index], d.params.seed)) for d in step.draws]
        return Result(self._drawn, [b"%d" % features[row] for row in step.exports])

    def holds(self, sequence, tokens):
        """Whether the sequence's pages have all that the token after `tokens` would read."""
        hashes, tables = _hashes(tokens), self._cache.pages(sequence)
        if self._states is not None and not self._runs_ahead:  # else only `run` can check it
            [state] = self._states[tables[-1]]
            if (state != _STATE_FACTORS * (hashes[-1] if tokens else 0)).any():
                return False
        for group, table in enumerate(tables[: len(self._groups)]):
            positions = _visible(self._cache.groups[group], len(tokens))
            found = self._read(group, table, positions)
            if found.tobytes() != _rows(group, hashes[positions]).tobytes():
                return False
        return True

    def _features(self, step, row, last):
        return _total(
            self._read(g, step.page_tables[g][row], _visible(group, last, True))
            for g, group in enumerate(self._groups)
        )

    def _read(self, group, table, positions):
        return self._pages[group][self._locate(group, table, positions)]

    def _locate(self, group, table, positions):
        pages = table[positions // self._size]
        assert min(pages.tolist(), default=0) >= 0, "a token in view has no page"
        return pages[:, None], self._offsets[group][positions % self._size]
