"""A stand-in for a model, on real pages: its KV is a hash of the prefix, its token one of the KV.

So one wrong row in view changes every later token, and the right answer to a prompt is known
without a cache. With a state group, the hash is carried from step to step in the state.
"""

from functools import cache

import numba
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
_NO_HASH = np.uint64(0)
_STATE_FACTORS = np.arange(1, _STATE.page_bytes(1) // 4, 2, dtype=np.uint64)


@cache
def layer_groups(window=None, sink_tokens=0, has_state=False, is_unequal=False):
    shape = {"buffers": _UNEQUAL} if is_unequal else _SHAPE
    full = LayerGroup(layers=(0, 2), **shape)
    windowed = LayerGroup(layers=(1, 3), window=window, sink_tokens=sink_tokens, **shape)
    return (full, *[windowed] * bool(window), *[_STATE] * has_state)


# A step touches a few hundred words, so NumPy would spend nearly all its time on call overhead.
_compiled = numba.njit(cache=True, boundscheck=True)


@_compiled
def _hashes(tokens, state):
    """The hash of each prefix of `tokens`, where `state` is the hash of what came before them."""
    hashes = np.empty(len(tokens), np.uint64)
    for index, token in enumerate(tokens):
        state = hashes[index] = state * np.uint64(0x9E3779B97F4A7C15) + np.uint64(token + 1)
    return hashes


@_compiled
def _locate(pages, offsets, table, position):
    """A token's page, and where each of its words lies in that page."""
    number = table[position // len(offsets)]
    assert number >= 0, "a token in view has no page"
    return pages[number], offsets[position % len(offsets)]


@_compiled
def _write(pages, offsets, table, start, hashes, group):
    for index, hashed in enumerate(hashes):
        page, places = _locate(pages, offsets, table, start + index)
        for word, place in enumerate(places):
            page[place] = hashed ^ _TAGS[group, word]


@_compiled
def _matches(pages, offsets, table, positions, hashes, group):
    for position in positions:
        page, places = _locate(pages, offsets, table, position)
        for word, place in enumerate(places):
            if page[place] != hashes[position] ^ _TAGS[group, word]:
                return False
    return True


@_compiled
def _read_hash(pages, offsets, table, position):
    page, places = _locate(pages, offsets, table, position)
    return page[places[0]]


@_compiled
def _read_sum(pages, offsets, table, positions):
    total = np.uint64(0)
    for position in positions:
        page, places = _locate(pages, offsets, table, position)
        for place in places:
            total += page[place]
    return total


@_compiled
def _expected_sum(positions, hashes, group):
    total = np.uint64(0)
    for position in positions:
        for tag in _TAGS[group]:
            total += hashes[position] ^ tag
    return total


@_compiled
def _is_state_of(state, hashed):
    return (state == _STATE_FACTORS * hashed).all()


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


def _draw(features, seed):
    return ((features + (seed or 0)) * 0xD6E8FEB86659FD93 >> 48) % VOCAB_SIZE


def reference(groups, prompt, max_tokens, seed=None):
    groups, tokens = [group for group in groups if not group.state], list(prompt)
    for last in range(len(prompt) - 1, len(prompt) + max_tokens - 1):
        hashes = _hashes(np.array(tokens, np.int64), _NO_HASH)
        features = sum(
            _expected_sum(_visible(group, last, True), hashes, g) for g, group in enumerate(groups)
        )
        tokens.append(_draw(features, seed))
    return tokens[len(prompt) :]


class HashModel:
    def __init__(self, cache, runs_ahead=False):
        self._cache, self._runs_ahead = cache, runs_ahead
        self._drawn = []
        size = cache.tokens_per_page
        page_words = size * _WORDS
        self._groups = [group for group in cache.groups if not group.state]
        self._memories, self._states = [], None
        """For each attention group, its pages and the offsets of the words in a page."""
        for group, pool in zip(cache.groups, cache.pools, strict=True):
            words = host_array(pool.base, pool.reserved_bytes).view(np.uint64)
            if group.state:
                width = len(_STATE_FACTORS)
                self._states = words[: len(words) // width * width].reshape(-1, width)
                continue
            whole = words[: len(words) // page_words * page_words]
            self._memories.append((whole.reshape(-1, page_words), _word_offsets(group, size)))

    def run(self, step):
        token_ids = [self._drawn[~id].token if id < 0 else id for id in step.token_ids.tolist()]
        token_ids, offset = np.array(token_ids, np.int64), 0
        spans = list(zip(step.starts.tolist(), step.counts.tolist(), strict=True))
        for row, (start, count) in enumerate(spans):
            tables = [table[row] for table in step.page_tables]
            state = np.uint64(_read_hash(*self._memories[0], tables[0], start - 1) if start else 0)
            hashes = _hashes(token_ids[offset : offset + count], state)
            if self._states is not None:
                recurrent = self._states[tables.pop()[0]]
                assert _is_state_of(recurrent, state), "wrong KV: the state differs"
                recurrent[:] = _STATE_FACTORS * hashes[-1]
            offset += count
            for group, table in enumerate(tables):
                _write(*self._memories[group], table, start, hashes, group)
        features = [self._features(step, row, sum(span) - 1) for row, span in enumerate(spans)]
        features += [int(each.features) for each in step.handed]
        self._drawn = [Sample(_draw(features[d.sequence_index], d.params.seed)) for d in step.draws]
        return Result(self._drawn, [b"%d" % features[row] for row in step.exports])

    def holds(self, sequence, tokens):
        """Whether the sequence's pages have all that the token after `tokens` would read."""
        hashes, tables = _hashes(tokens, _NO_HASH), self._cache.pages(sequence)
        if self._states is not None and not self._runs_ahead:  # else only `run` can check it
            [page] = tables[-1]
            if not _is_state_of(self._states[page], hashes[-1] if len(tokens) else _NO_HASH):
                return False
        for g, group in enumerate(self._groups):
            if not _matches(*self._memories[g], tables[g], _visible(group, len(tokens)), hashes, g):
                return False
        return True

    def _features(self, step, row, last):
        return sum(
            _read_sum(*self._memories[g], step.page_tables[g][row], _visible(group, last, True))
            for g, group in enumerate(self._groups)
        )
