"""The hashes that name a sequence's pages."""

import json
from array import array
from functools import cache
from hashlib import blake2b, sha256
from itertools import groupby
from typing import Any

import numpy as np

from kvferry.memory import Content
from kvferry.memory.arguments import wrong_type

TOKEN_BYTES = 4


class HashChain:
    """A sequence's tokens, cut into pages. Each page is hashed once, even if admission is retried.

    The chain is one running SHA-256, whose digest is taken at the end of each page. Its input
    begins with a digest of the salt and the adapter, so no choice of tokens can imitate another
    salt or adapter. At each page in which a `Content` starts, the hash restarts in the same way,
    from a digest of that content and all that came before.
    """

    def __init__(
        self, salt: str | None, adapter: str | None, contents: tuple[Content, ...]
    ) -> None:
        self.contents = contents
        self.salt = salt
        self.adapter = adapter
        self.tokens = array("I")
        self.pages: list[bytes] = []
        """The tokens of each whole page."""
        self.hashes = [_UNSCOPED if salt is None and adapter is None else _scope(salt, adapter)]
        """`hashes[i]` stands for the salt, the adapter and all the tokens before page `i`."""
        self.parents = self.hashes
        """The key of page `i` in the prefix tree: `hashes[i]`, hashed with any contents that start
        in the page."""
        self.is_counted = False
        """Whether the hit statistics and the eviction policy have seen this prompt."""
        self.grace: list[int] = []
        """The eviction policy's answer for each whole page of the prompt."""
        self._tokens_per_page = 0
        self._starting: dict[int, tuple[Content, ...]] = {}
        self._running = sha256(self.hashes[0])

    def advance(self, tokens_per_page: int) -> None:
        """Hash the pages that have become whole."""
        if tokens_per_page != self._tokens_per_page:
            self._tokens_per_page = tokens_per_page
            if self.pages or self.contents:
                self._keep_pages(0)
        done = len(self.pages)
        if count := len(self.tokens) // tokens_per_page - done:
            size = tokens_per_page * TOKEN_BYTES
            self._hash(np.frombuffer(self.tokens, _page_dtype(size), count, done * size).tolist())

    def contents_from(self, index: int) -> tuple[Content, ...]:
        """The contents that start in the page at `index`."""
        return self._starting.get(index, ())

    def slice(self, start: int, end: int) -> bytes:
        return self.tokens[start:end].tobytes()

    def truncate(self, num_tokens: int) -> None:
        del self.tokens[num_tokens:]
        # The page size is that of the manager that last called `advance`.
        if self.pages and (count := num_tokens // self._tokens_per_page) < len(self.pages):
            self._keep_pages(count)

    def copy(self) -> "HashChain":
        other = object.__new__(HashChain)
        vars(other).update(vars(self), _running=self._running.copy())
        other.tokens, other.pages, other.hashes = self.tokens[:], self.pages[:], self.hashes[:]
        other.parents = self.parents[:] if self.contents else other.hashes
        return other

    def __getstate__(self) -> dict[str, Any]:
        """A running hash cannot be pickled, so `__setstate__` computes it again."""
        return {name: value for name, value in vars(self).items() if name != "_running"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._keep_pages(len(self.pages))

    def _hash(self, pages: list[bytes]) -> None:
        self.pages += pages
        update, digest, append = self._running.update, self._running.digest, self.hashes.append
        if not self.contents:
            for page in pages:
                update(page)
                append(digest())
            return
        for page in pages:
            self._running.update(page)
            append(self._running.digest())
            self._begin_page()

    def _begin_page(self) -> None:
        if starting := self.contents_from(len(self.parents)):
            names = [(each.start, each.end, each.digest.hex()) for each in starting]
            before = self.hashes[-1] + json.dumps(names).encode()
            self._running = sha256(blake2b(before, person=b"contents").digest())
        self.parents.append(self._running.digest() if starting else self.hashes[-1])

    def _keep_pages(self, count: int) -> None:
        """Forget all but the first `count` pages, and rebuild the running hash from those."""
        if not (self.contents and self._tokens_per_page):
            del self.pages[count:], self.hashes[count + 1 :]
            self._running = sha256(self.hashes[0] + b"".join(self.pages))
            return
        pages, self._running = self.pages[:count], sha256(self.hashes[0])
        self.pages, self.hashes, self.parents = [], self.hashes[:1], []
        by_page = groupby(self.contents, lambda content: content.start // self._tokens_per_page)
        self._starting = {index: tuple(contents) for index, contents in by_page}
        self._begin_page()
        self._hash(pages)


@cache
def _page_dtype(size_bytes: int) -> np.dtype[np.void]:
    return np.dtype((np.void, size_bytes))


def _scope(salt: str | None, adapter: str | None) -> bytes:
    try:
        return blake2b(json.dumps([salt, adapter]).encode()).digest()
    except TypeError:
        raise wrong_type("salt and adapter", "strings or None", (salt, adapter)) from None


_UNSCOPED = _scope(None, None)
