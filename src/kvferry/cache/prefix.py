"""The prefix tree of one layer group."""

from bisect import bisect_left, insort
from collections.abc import Iterator

from kvferry.cache.chain import TOKEN_BYTES
from kvferry.cache.page import Page


class _Siblings(dict[bytes, Page]):
    """The children of one parent, by their tokens.

    `order` has those tokens sorted, so the children that share most with a query are next to where
    the query would be inserted.
    """

    __slots__ = ("order",)

    def __init__(self, first: Page) -> None:
        self[first.tokens] = first
        self.order = [first.tokens]


class PrefixTree:
    """Finds a page by the hash of the prefix before it (its parent), and then by its own tokens.

    A parent is a hash and not an object, so a page can be found when its ancestors are gone, as
    they are behind a window. Most parents have one child, which is kept without a `_Siblings`.
    """

    def __init__(self) -> None:
        self._children: dict[bytes, Page | _Siblings] = {}

    def __iter__(self) -> Iterator[Page]:
        for child in self._children.values():
            yield from [child] if isinstance(child, Page) else child.values()

    def __contains__(self, parent: bytes) -> bool:
        return parent in self._children

    def get(self, parent: bytes, tokens: bytes) -> Page | None:
        child = self._children.get(parent)
        if isinstance(child, _Siblings):
            return child.get(tokens)
        return child if child and child.tokens == tokens else None

    def starts_of(self, parent: bytes, tokens: bytes) -> Iterator[bytes]:
        """The tokens of each child of `parent` that `tokens` starts with, longest first."""
        while tokens and (nearest := self.closest(parent, tokens))[1]:
            tokens = tokens[: nearest[1] * TOKEN_BYTES]
            if self.get(parent, tokens):
                yield tokens
            tokens = tokens[:-TOKEN_BYTES]

    def find(self, parents: list[bytes], tokens: list[bytes], gaps: bool) -> list[Page | None]:
        """Look up a sequence's pages. A missing one ends the list, or with `gaps` is None."""
        found: list[Page | None] = []
        children = self._children
        for index, wanted in enumerate(tokens):
            if type(child := children.get(parents[index])) is _Siblings:
                child = child.get(wanted)
            if type(child) is Page and child.tokens == wanted:
                found.append(child)
            elif gaps:
                found.append(None)
            else:
                break
        return found

    def closest(self, parent: bytes, tokens: bytes) -> tuple[Page | None, int]:
        """The child of `parent` with the longest prefix in common with `tokens`, and its length."""
        best, most = None, 0
        for page in self._neighbours(parent, tokens):
            if page.tokens.startswith(tokens[: (most + 1) * TOKEN_BYTES]):
                best, most = page, _num_shared(page.tokens, tokens)
        return best, most

    def overlapping(self, parent: bytes, tokens: bytes) -> Page | None:
        """A child of `parent` that starts with `tokens`, or else one that `tokens` starts with."""
        for page in reversed(self._neighbours(parent, tokens)):
            if page.tokens.startswith(tokens) or tokens.startswith(page.tokens):
                return page
        return None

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

    def add(self, page: Page, parent: bytes) -> None:
        page.parent = parent
        if (siblings := self._children.setdefault(parent, page)) is page:
            return
        if isinstance(siblings, Page):
            siblings = self._children[parent] = _Siblings(siblings)
        siblings[page.tokens] = page
        insort(siblings.order, page.tokens)

    def remove(self, pages: list[Page]) -> None:
        """Take out those of `pages` that are in the tree."""
        children = self._children
        for page in pages:
            if (parent := page.parent) is None:
                continue
            page.parent = None
            if type(siblings := children.pop(parent)) is _Siblings and len(siblings) > 1:
                del siblings[page.tokens], siblings.order[bisect_left(siblings.order, page.tokens)]
                children[parent] = siblings

    def _neighbours(self, parent: bytes, tokens: bytes) -> list[Page]:
        """The children of `parent` that sort just before `tokens`, and at or just after them."""
        siblings = self._children.get(parent)
        if not isinstance(siblings, _Siblings):
            return [] if siblings is None else [siblings]
        order = siblings.order
        if 0 < (at := bisect_left(order, tokens)) < len(order):
            return [siblings[order[at - 1]], siblings[order[at]]]
        return [siblings[order[-1 if at else 0]]]


def _num_shared(first: bytes, second: bytes) -> int:
    """How many tokens two pages have in common from their start."""
    size = min(len(first), len(second))
    difference = int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])
    return (size - (difference.bit_length() + 7) // 8) // TOKEN_BYTES
