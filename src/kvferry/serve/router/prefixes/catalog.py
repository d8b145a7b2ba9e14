"""The router's copy of what a kvferry worker has cached, built from its `/cache/watch` stream.

The rules for how much of a prompt can be reused follow those of the cache itself.
"""

from collections import Counter
from collections.abc import Callable, Container, Sequence

from kvferry.cache.window import count_pages
from kvferry.serve.api.changes import Change, ChangeKind, as_numbers
from kvferry.serve.api.status import GroupShape
from kvferry.serve.router.prefixes.prompts import TokenIds

_FIRST_PAGES = 8
"""A lookup hashes this many pages first, and goes on only if they are all cached."""

Group = tuple[GroupShape, Container[object]]
"""A full or sliding-window layer group, and the names of its cached pages."""


def resumable_pages(
    groups: Sequence[Group], names: Callable[[int], Sequence[object]], count: int, size: int
) -> int:
    """The longest prefix, in pages and up to `count`, from which every layer group can resume.

    `names(n)` gives the names of the prompt's first n pages. `size` is the tokens per page.
    """
    for shape, present in groups:
        if shape.window is None:
            count = _leading(present, names, count)
    windows = [
        (shape, bytes(map(present.__contains__, names(count))))
        for shape, present in groups
        if shape.window is not None
    ]
    while True:
        ends = (_last_window_end(shape, flags[:count], size) for shape, flags in windows)
        if (end := min(ends, default=count)) == count:
            return count
        count = end


def _leading(
    present: Container[object], names: Callable[[int], Sequence[object]], count: int
) -> int:
    """How many of the first `count` pages are cached before the first that is missing."""
    found = 0
    while found < count:
        end = min(count, max(_FIRST_PAGES, 4 * found))
        if (missing := bytes(map(present.__contains__, names(end)[found:])).find(0)) >= 0:
            return found + missing
        found = end
    return count


def _last_window_end(shape: GroupShape, flags: bytes, size: int) -> int:
    """The longest prefix, in pages, whose sink tokens and last window are both cached.

    `flags` has a 1 for each of the prompt's pages that is cached.
    """
    leading = len(flags) - len(flags.lstrip(b"\1"))
    if leading < count_pages(shape.sink_tokens, size):
        return leading
    width = max(1, count_pages((shape.window or 1) - 1, size))
    start = flags.rfind(b"\1" * width) if width <= len(flags) else -1
    return leading if start < 0 else max(leading, start + width)


class Catalog:
    """The names of the full pages and the snapshots that a kvferry worker has, in any tier."""

    is_complete = True
    """Always true, because each stream starts by listing all that is cached."""

    def __init__(self, shapes: Sequence[GroupShape], tokens_per_page: int) -> None:
        self.version = 0
        """Increases with every change, so that lookups can be memoized."""
        self._size = tokens_per_page
        self._names: list[set[int]] = [set() for _ in shapes]
        pairs = list(zip(shapes, self._names, strict=True))
        self._paged = [(shape, names) for shape, names in pairs if not shape.is_state]
        self._states = [names for shape, names in pairs if shape.is_state]
        self._parents: Counter[int] = Counter()
        """By a page's name: how many snapshots end in the next page. Lookups search only there."""

    def apply(self, change: Change) -> None:
        self.version += 1
        if change.kind is ChangeKind.CLEARED:
            self._parents.clear()
            for names in self._names:
                names.clear()
        elif change.kind is ChangeKind.STORED:
            self._names[change.group].update(as_numbers(change.names))
            self._parents.update(as_numbers(change.parents))
        else:
            self._names[change.group].difference_update(as_numbers(change.names))
            count_down(self._parents, as_numbers(change.parents))

    def prehash(self, prompt: TokenIds) -> None:
        """Hash a whole prompt ahead of its lookup. Any thread may call this."""
        prompt.page_names(self._size, prompt.num_matchable // self._size)

    def cached_tokens(self, prompt: TokenIds) -> int:
        count = self._resumable(prompt, prompt.num_matchable // self._size)
        return self._last_snapshot(prompt, count) if self._states else count * self._size

    def _resumable(self, prompt: TokenIds, count: int) -> int:
        def names(count: int) -> list[int]:
            return prompt.page_names(self._size, count)[1:]

        return resumable_pages(self._paged, names, count, self._size)

    def _last_snapshot(self, prompt: TokenIds, count: int) -> int:
        """The last position that has a snapshot in every state group, and the pages before it.

        Partly filled pages have no names, so the page that a snapshot ends in is assumed cached.
        """
        size = self._size
        has_snapshots = bytes(map(self._parents.__contains__, prompt.page_names(size, count)))
        most, index = min(prompt.num_matchable, (count + 1) * size - 1), count + 1
        while (index := has_snapshots.rfind(1, 0, index)) >= 0:
            for position in range(min(most, (index + 1) * size), index * size, -1):
                name, pages = prompt.snapshot_name(size, position), position // size
                if all(name in names for names in self._states) and (
                    pages == count or self._resumable(prompt, pages) == pages
                ):
                    return position
        return 0


def count_down(counts: Counter[int], keys: Sequence[int]) -> None:
    """Subtract one for each key. Unlike `Counter.subtract`, drop the keys that reach zero."""
    for key in keys:
        if (count := counts.pop(key, 0)) > 1:
            counts[key] = count - 1
