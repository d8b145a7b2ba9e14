"""A prompt in the forms in which it is looked up.

A `PromptSketch` can be made without a tokenizer, and is enough for guessing. A lookup in a catalog
needs `TokenIds`, which computes the *names* of the prompt's pages. A name is a short hash of a page
and of all the tokens before it.
"""

from array import array
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate, islice
from typing import Self

from msgspec import Struct

from kvferry.cache.chain import TOKEN_BYTES, HashChain
from kvferry.cache.events import snapshot_hash
from kvferry.serve.api.changes import as_numbers, shorten

SEGMENT_TOKENS = 32
"""A sketch has one hash for each segment of this many tokens."""
_TEXT_BYTES_PER_TOKEN = 4
"""Typical of English text and of code."""
_MAX_MATCHED_TOKENS = 2**20
"""Looking up more of a prompt than this would delay other requests."""
_MAX_SEGMENTS = _MAX_MATCHED_TOKENS // SEGMENT_TOKENS


class TokenIds:
    """A prompt's real tokens. Pages are hashed on demand, so a miss hashes only the first few.

    In each method, `size` is the worker's number of tokens per page.
    """

    def __init__(self, ids: "array[int]", salt: str | None, model: str | None = None) -> None:
        self.ids = ids
        self.salt = salt
        self.model = model
        """The request's `model`, which in vLLM may name an adapter."""
        self._chains: dict[int, tuple[HashChain, list[int]]] = {}
        self._blocks: dict[tuple[int, int], list[int]] = {}

    @property
    def num_matchable(self) -> int:
        """The most tokens that a worker could reuse. It always computes the last one."""
        return max(0, min(len(self.ids) - 1, _MAX_MATCHED_TOKENS))

    def page_names(self, size: int, count: int) -> list[int]:
        """The name of the empty prefix, then those of the first `count` pages, as in kvferry."""
        if size not in self._chains:
            self._chains[size] = HashChain(self.salt, None, ()), []
        chain, names = self._chains[size]
        if len(names) <= count:
            chain.tokens += self.ids[len(chain.tokens) : count * size]
            chain.advance(size)
            names += as_numbers(shorten(chain.hashes[len(names) :]))
        return names[: count + 1]

    def snapshot_name(self, size: int, position: int) -> int:
        """The name of the snapshot of recurrent state after `position` tokens."""
        index, rest = divmod(position, size)
        names = self.page_names(size, index)
        if not rest:
            return names[-1]
        tokens = self.ids[position - rest : position].tobytes()
        return as_numbers(shorten([snapshot_hash(self._chains[size][0].hashes[index], tokens)]))[0]

    def block_names(self, size: int, count: int, root: int) -> list[int]:
        """The names of the first `count` vLLM blocks. `root` stands for the adapter and salt."""
        names = self._blocks.setdefault((size, root), [])
        if len(names) < count:
            tokens = self.ids[len(names) * size : count * size]
            names += name_blocks(names[-1] if names else root, tokens, size)
        return names[:count]


def name_blocks(parent: int, tokens: "array[int]", size: int) -> list[int]:
    """Name the vLLM blocks that follow the one named `parent`.

    The router cannot compute vLLM's own hashes, which depend on a seed that only vLLM knows.
    """
    data, step = tokens.tobytes(), size * TOKEN_BYTES
    return [parent := hash((parent, data[at : at + step])) for at in range(0, len(data), step)]


class PromptSketch(Struct, frozen=True):
    """A prompt's length, and for each segment a hash of it and of all that comes before it."""

    num_tokens: int
    hashes: tuple[int, ...]
    tokens: TokenIds | None = None
    """None if the tokens are unknown or invalid. A text's `num_tokens` is then an estimate."""

    @classmethod
    def of_tokens(
        cls, tokens: Sequence[int], salt: str | None = None, model: str | None = None
    ) -> Self:
        segments = zip(*[iter(tokens)] * SEGMENT_TOKENS, strict=False)
        try:
            ids = TokenIds(array("I", tokens), salt, model)
        except OverflowError:
            ids = None  # A token id is out of range, so the worker will refuse the prompt.
        return cls(len(tokens), _hash_segments(segments, salt), ids)

    @classmethod
    def of_text(cls, text: bytes, salt: Hashable = None) -> Self:
        size = SEGMENT_TOKENS * _TEXT_BYTES_PER_TOKEN
        segments = (text[end - size : end] for end in range(size, len(text) + 1, size))
        return cls(-(-len(text) // _TEXT_BYTES_PER_TOKEN), _hash_segments(segments, salt))


def _hash_segments(segments: Iterable[Hashable], salt: Hashable) -> tuple[int, ...]:
    segments = islice(segments, _MAX_SEGMENTS)
    hashes = accumulate(segments, lambda before, one: hash((before, one)), initial=hash(salt))
    return tuple(hashes)[1:]
