"""The prefix tree of one layer group."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from operator import attrgetter

from kvferry.cache.page import Page
from kvferry.cache.sequence import TOKEN_BYTES

_tokens = attrgetter("tokens")


class PrefixTree:
    """Pages by the hash of what precedes them, and then by their own tokens.

    Nodes are hashes and not objects, so a page can be found when its ancestors are gone, as they
    are behind a window. Most nodes have one child, stored bare. Siblings are sorted by their
    tokens, so the one that shares most with a query is next to where the query would go.
    """

    def __init__(self) -> None:
        self._children: dict[bytes, Page | list[Page]] = {}

    def __iter__(self) -> Iterator[Page]:
        for parent in self._children:
            yield from self._siblings(parent)

    def find(self, parents: list[bytes], tokens: list[bytes]) -> Iterator[Page | None]:
        """The page for each of a chain's links, if there is one."""
        for child, wanted in zip(map(self._children.get, parents), tokens, strict=False):
            if isinstance(child, list):
                child = child[bisect_right(child, wanted, key=_tokens) - 1]
            yield child if child is not None and child.tokens == wanted else None

    def closest(self, parent: bytes, tokens: bytes) -> tuple[Page | None, int]:
        """The child of `parent` that starts with most of `tokens`, and with how many."""
        siblings = self._siblings(parent)
        at = bisect_left(siblings, tokens, key=_tokens)
        best, most = None, 0
        for page in siblings[max(at - 1, 0) : at + 1]:
            if (shared := _num_shared(page.tokens, tokens)) > most:
                best, most = page, shared
        return best, most

    def add_only_children(
        self, pages: list[Page], parents: list[bytes], tokens: list[bytes]
    ) -> list[tuple[Page, bytes]]:
        """Add the pages that have no sibling yet. Returns the others, with their parents."""
        others = []
        setdefault = self._children.setdefault
        for page, parent, own in zip(pages, parents, tokens, strict=True):
            page.tokens = own
            if setdefault(parent, page) is page:
                page.parent = parent
            else:
                others.append((page, parent))
        return others

    def rival(self, parent: bytes, tokens: bytes) -> Page | None:
        """A child of `parent` that starts with `tokens`, or else one that `tokens` starts with."""
        siblings = self._siblings(parent)
        at = bisect_left(siblings, tokens, key=_tokens)
        if at < len(siblings) and siblings[at].tokens.startswith(tokens):
            return siblings[at]
        if at and tokens.startswith(siblings[at - 1].tokens):
            return siblings[at - 1]
        return None

    def add(self, page: Page, parent: bytes) -> None:
        siblings = self._siblings(parent)
        insort(siblings, page, key=_tokens)
        self._children[parent] = siblings if len(siblings) > 1 else page
        page.parent = parent

    def remove(self, pages: list[Page]) -> None:
        """Take out those of `pages` that are in the tree."""
        children = self._children
        for page in pages:
            if (parent := page.parent) is None:
                continue
            page.parent = None
            siblings = children.pop(parent)
            if isinstance(siblings, list):
                del siblings[bisect_left(siblings, page.tokens, key=_tokens)]
                children[parent] = siblings if len(siblings) > 1 else siblings[0]

    def _siblings(self, parent: bytes) -> list[Page]:
        child = self._children.get(parent, [])
        return child if isinstance(child, list) else [child]


def _num_shared(first: bytes, second: bytes) -> int:
    """How many tokens two pages have in common from their start."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES
