"""What a worker has cached: known from its events, or else guessed from what it was sent.

A mistake costs time, never a wrong answer: the worker's own cache decides what is reused.
"""

import contextlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from itertools import accumulate, islice, takewhile
from typing import Self

from msgspec import Struct

from kvferry.serve.router.catalog import Catalog, count_down
from kvferry.serve.router.token_ids import MAX_MATCHED_TOKENS, TokenIds
from kvferry.serve.router.vllm_catalog import VllmCatalog

BLOCK_TOKENS = 32
BYTES_PER_TOKEN = 4
"""Usual for English text and code."""
_MAX_BLOCKS = MAX_MATCHED_TOKENS // BLOCK_TOKENS


class Sketch(Struct, frozen=True):
    """A prompt's length, and one hash per block that covers the block and all before it."""

    num_tokens: int
    hashes: tuple[int, ...]
    tokens: TokenIds | None = None
    """None if the length is a guess from the size of a text."""

    @classmethod
    def of_tokens(
        cls, tokens: Sequence[int], salt: str | None = None, model: str | None = None
    ) -> Self:
        blocks = zip(*[iter(tokens)] * BLOCK_TOKENS, strict=False)
        try:
            ids = TokenIds(array("I", tokens), salt, model)
        except OverflowError:
            ids = None  # A worker will refuse the prompt.
        return cls(len(tokens), _chain(blocks, salt), ids)

    @classmethod
    def of_text(cls, text: bytes, salt: Hashable = None) -> Self:
        size = BLOCK_TOKENS * BYTES_PER_TOKEN
        blocks = (text[end - size : end] for end in range(size, len(text) + 1, size))
        return cls(-(-len(text) // BYTES_PER_TOKEN), _chain(blocks, salt))


def _chain(blocks: Iterable[Hashable], salt: Hashable) -> tuple[int, ...]:
    blocks = islice(blocks, _MAX_BLOCKS)
    hashes = accumulate(blocks, lambda before, block: hash((before, block)), initial=hash(salt))
    return tuple(hashes)[1:]


def _lacking(blocks: Container[int], prompt: Sketch) -> int:
    num_blocks = sum(1 for _ in takewhile(blocks.__contains__, prompt.hashes))
    return prompt.num_tokens - num_blocks * BLOCK_TOKENS


class PrefixIndex:
    """The prefixes most recently sent to one worker, as many as its cache holds."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def uncached_tokens(self, prompt: Sketch) -> int:
        return _lacking(self._hashes, prompt)

    def add(self, prompt: Sketch) -> None:
        # Last block first, so that a prefix is always younger than what extends it.
        for block in reversed(prompt.hashes):
            self._hashes[block] = None
            self._hashes.move_to_end(block)
        for _ in range(len(self._hashes) - self.capacity_tokens // BLOCK_TOKENS):
            self._hashes.popitem(last=False)


class Prefixes:
    """All that the router knows of one worker's cache."""

    def __init__(self, capacity_tokens: int) -> None:
        self.guesses = PrefixIndex(capacity_tokens)
        """Only of the prompts that events cannot account for."""
        self.catalog: Catalog | VllmCatalog | None = None
        self._in_flight: Counter[int] = Counter()
        """Blocks of prompts that it is working on, for which events may be yet to come."""
        self._last: tuple[object, int] = None, 0
        """Planning a route asks about one prompt several times."""

    @contextlib.contextmanager
    def following(self, catalog: Catalog | VllmCatalog) -> Iterator[None]:
        """Rely on a catalog only while something keeps it up to date."""
        self.catalog = catalog
        try:
            yield
        finally:
            if self.catalog is catalog:
                self.catalog, self._last = None, (None, 0)

    def held_tokens(self, prompt: Sketch) -> int:
        """How much of a prompt its events show that it could reuse now."""
        if self.catalog is None or prompt.tokens is None:
            return 0
        if (question := (self.catalog, self.catalog.version, prompt.tokens)) != self._last[0]:
            self._last = question, self.catalog.held_tokens(prompt.tokens)
        return self._last[1]

    def uncached_tokens(self, prompt: Sketch) -> int:
        """How much of a prompt it is likely to lack by the time that it gets to it."""
        lacking = min(
            prompt.num_tokens - self.held_tokens(prompt), _lacking(self._in_flight, prompt)
        )
        if self._must_guess(prompt):
            return min(lacking, self.guesses.uncached_tokens(prompt))
        return lacking

    def add(self, prompt: Sketch) -> None:
        """The prompt counts as cached until `settle`."""
        self._in_flight.update(prompt.hashes)
        if self._must_guess(prompt):
            self.guesses.add(prompt)

    def settle(self, prompt: Sketch) -> None:
        count_down(self._in_flight, prompt.hashes)

    def _must_guess(self, prompt: Sketch) -> bool:
        return prompt.tokens is None or self.catalog is None or not self.catalog.is_complete
