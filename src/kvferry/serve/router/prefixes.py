"""Guess what a worker has cached from what it was sent.

The router has no tokenizer, and must work with workers that publish nothing. A wrong guess costs
time, never a wrong answer: the worker's own cache decides what is reused.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, islice, takewhile
from typing import Self

from msgspec import Struct

BLOCK_TOKENS = 32
BYTES_PER_TOKEN = 4
"""Usual for English text and code."""
_MAX_BLOCKS = 2**15
"""A million tokens. Looking up the blocks of a longer prompt would hold up other requests."""


class Sketch(Struct, frozen=True):
    """A prompt's length, and one hash per block that covers the block and all before it."""

    num_tokens: int
    hashes: tuple[int, ...]

    @classmethod
    def of_tokens(cls, tokens: Sequence[int], salt: Hashable = None) -> Self:
        blocks = zip(*[iter(tokens)] * BLOCK_TOKENS, strict=False)
        return cls(len(tokens), _chain(blocks, salt))

    @classmethod
    def of_text(cls, text: bytes, salt: Hashable = None) -> Self:
        size = BLOCK_TOKENS * BYTES_PER_TOKEN
        blocks = (text[end - size : end] for end in range(size, len(text) + 1, size))
        return cls(-(-len(text) // BYTES_PER_TOKEN), _chain(blocks, salt))


def _chain(blocks: Iterable[Hashable], salt: Hashable) -> tuple[int, ...]:
    blocks = islice(blocks, _MAX_BLOCKS)
    hashes = accumulate(blocks, lambda before, block: hash((before, block)), initial=hash(salt))
    return tuple(hashes)[1:]


class PrefixIndex:
    """The prefixes most recently sent to one worker, as many as its cache holds."""

    def __init__(self, capacity_tokens: int) -> None:
        self.capacity_tokens = capacity_tokens
        self._hashes: OrderedDict[int, None] = OrderedDict()

    def uncached_tokens(self, prompt: Sketch) -> int:
        num_blocks = sum(1 for _ in takewhile(self._hashes.__contains__, prompt.hashes))
        return prompt.num_tokens - num_blocks * BLOCK_TOKENS

    def add(self, prompt: Sketch) -> None:
        # Last block first, so that a prefix is always younger than what extends it.
        for block in reversed(prompt.hashes):
            self._hashes[block] = None
            self._hashes.move_to_end(block)
        for _ in range(len(self._hashes) - self.capacity_tokens // BLOCK_TOKENS):
            self._hashes.popitem(last=False)
