"""The router's picture of a cache, against the cache itself."""

import asyncio
import random
from array import array

import pytest

from kvferry.cache import CacheConfig, KVCacheManager, Sequence
from kvferry.cache.journal import Entries, Journal
from kvferry.serve.api.changes import read_changes
from kvferry.serve.api.status import GroupShape
from kvferry.serve.router.prefixes import Catalog, PrefixTracker, PromptSketch, TokenIds
from kvferry.serve.worker.feed import take_changes
from tests.cache.contents import group, page_bytes, settle, state_group

SIZE = 4
FULL, WINDOW, STATE = group(), group(layers=(2, 3), window=10), state_group()
MODELS = {
    "full": [FULL],
    "mixed": [FULL, WINDOW],
    "window": [WINDOW],
    "sinks": [group(window=6, sink_tokens=5)],
    "hybrid": [FULL, STATE],
    "state": [STATE],
}


class Watcher:
    def __init__(self, journal, groups):
        shapes = [
            GroupShape(window=one.window, sink_tokens=one.sink_tokens, is_state=one.state)
            for one in groups
        ]
        self.catalog, self._entries = Catalog(shapes, SIZE), Entries()
        journal.open(self._entries)

    async def catch_up(self):
        async def parts():
            data = b"".join(take_changes(self._entries))
            for start in range(0, len(data), 23):
                yield data[start : start + 23]

        async for change in read_changes(parts()):
            self.catalog.apply(change)


def run(manager, sequence):
    assert manager.prepare_context(sequence)
    settle(manager)
    while sequence.num_committed < len(sequence):
        manager.commit(sequence, manager.next_snapshot(sequence) or len(sequence))
    manager.free_resources(sequence)


@pytest.mark.parametrize("model", MODELS)
def test_a_catalog_says_what_the_cache_would_reuse_through_evictions_and_clears(model):
    rng, journal, groups = random.Random(model), Journal(), MODELS[model]
    sizes = {"size_bytes": 60 * page_bytes(), "host_size_bytes": 30 * page_bytes()}
    config = CacheConfig(tokens_per_page=SIZE, **sizes)

    async def main(manager):
        watchers, prompts, num_hits = [], [[]], 0
        for turn in range(400):
            if turn % 150 == 0:  # A late watcher starts from the list of all that is cached.
                watchers.append(Watcher(journal, groups))
            if turn == 200:
                manager.clear()
            earlier = rng.choice(prompts[-25:])
            kept = rng.choice([len(earlier), rng.randint(0, len(earlier))])
            tokens = earlier[: kept % 70] + rng.choices(range(1000), k=rng.randint(1, 20))
            salt = rng.choice([None, None, None, "other"])
            cached = manager.probe(sequence := Sequence(tokens, salt=salt))
            for watcher in watchers:
                await watcher.catch_up()
                held = watcher.catalog.cached_tokens(TokenIds(array("I", tokens), salt))
                if STATE not in groups:
                    assert held == cached - cached % SIZE
                elif held != cached:  # The snapshot's partly filled page has been evicted.
                    assert (FULL in groups, held > cached, held % SIZE > 0) == (True, True, True)
            num_hits += cached >= 2 * SIZE
            run(manager, sequence)
            prompts.append(tokens)
        assert num_hits > 40
        assert manager.stats().tiers["host"].evicted_pages

    with KVCacheManager(groups, config, journal=journal) as manager:
        asyncio.run(main(manager))


def test_a_prompt_in_flight_attracts_equal_prompts_until_it_ends_but_is_not_cached():
    prefixes, prompt = PrefixTracker(10_000), PromptSketch.of_tokens(range(100))
    with prefixes.following(Catalog([GroupShape()], SIZE)):
        prefixes.add(prompt)
        assert (prefixes.uncached_tokens(prompt), prefixes.cached_tokens(prompt)) == (4, 0)
        prefixes.finish(prompt)
        assert prefixes.uncached_tokens(prompt) == 100
