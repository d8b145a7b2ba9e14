"""How much of a prompt one worker has cached: known from its events, or else guessed."""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Container, Iterator
from itertools import takewhile

from kvferry.serve.router.prefixes.catalog import Catalog, count_down
from kvferry.serve.router.prefixes.prompts import SEGMENT_TOKENS, PromptSketch, TokenIds
from kvferry.serve.router.prefixes.vllm_catalog import VllmCatalog


class PrefixTracker:
    """All that the router knows of one worker's cache."""

    def __init__(self, capacity_tokens: int) -> None:
        self._catalog: Catalog | VllmCatalog | None = None
        self._guesses = RecentPrefixes(capacity_tokens)
        """Has only the prompts that could not be looked up in a complete catalog."""
        self._in_flight: Counter[int] = Counter()
        """The segments of the worker's unfinished prompts, which events may not show yet."""
        self._last_lookup: tuple[object, int] = None, 0
        """The key and result of the last lookup. Planning asks about one prompt several times."""

    @property
    def has_catalog(self) -> bool:
        return self._catalog is not None

    @property
    def knowledge(self) -> str:
        """The value of `cache_knowledge` in the router's `/status`."""
        if self._catalog is None:
            return "guesses"
        return "events" if self._catalog.is_complete else "events and guesses"

    @contextlib.contextmanager
    def following(self, catalog: Catalog | VllmCatalog) -> Iterator[None]:
        """Use a catalog during the `with` block, in which the caller keeps it up to date."""
        self._catalog = catalog
        try:
            yield
        finally:
            if self._catalog is catalog:
                self._catalog, self._last_lookup = None, (None, 0)

    def resize(self, capacity_tokens: int) -> None:
        self._guesses.capacity_tokens = capacity_tokens

    def prehash(self, tokens: TokenIds) -> None:
        """Hash a whole prompt ahead of its lookup. Any thread may call this."""
        if catalog := self._catalog:
            catalog.prehash(tokens)

    def cached_tokens(self, prompt: PromptSketch) -> int:
        """How much of the prompt the worker could reuse now, by its events. This never guesses."""
        if self._catalog is None or prompt.tokens is None:
            return 0
        if (key := (self._catalog, self._catalog.version, prompt.tokens)) != self._last_lookup[0]:
            self._last_lookup = key, self._catalog.cached_tokens(prompt.tokens)
        return self._last_lookup[1]

    def uncached_tokens(self, prompt: PromptSketch) -> int:
        """How much of the prompt the worker will probably lack when it starts on it."""
        lacking = min(
            prompt.num_tokens - self.cached_tokens(prompt), _lacking(self._in_flight, prompt)
        )
        if self._must_guess(prompt):
            return min(lacking, self._guesses.uncached_tokens(prompt))
        return lacking

    def add(self, prompt: PromptSketch) -> None:
        """Note a prompt that is sent to the worker. `uncached_tokens` counts it until `finish`."""
        self._in_flight.update(prompt.hashes)
        if self._must_guess(prompt):
            self._guesses.add(prompt)

    def finish(self, prompt: PromptSketch) -> None:
        count_down(self._in_flight, prompt.hashes)

    def _must_guess(self, prompt: PromptSketch) -> bool:
        return prompt.tokens is None or self._catalog is None or not self._catalog.is_complete


class RecentPrefixes:
    """A guess at a cache: the prefixes last sent to its worker, as many as would fit in it."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def uncached_tokens(self, prompt: PromptSketch) -> int:
        return _lacking(self._hashes, prompt)

    def add(self, prompt: PromptSketch) -> None:
        # The last segment goes in first, so that a prompt is forgotten from its end.
        for segment in reversed(prompt.hashes):
            self._hashes[segment] = None
            self._hashes.move_to_end(segment)
        for _ in range(len(self._hashes) - self.capacity_tokens // SEGMENT_TOKENS):
            self._hashes.popitem(last=False)


def _lacking(segments: Container[int], prompt: PromptSketch) -> int:
    """The number of tokens from the prompt's first missing segment to its end."""
    num_segments = sum(1 for _ in takewhile(segments.__contains__, prompt.hashes))
    return prompt.num_tokens - num_segments * SEGMENT_TOKENS
