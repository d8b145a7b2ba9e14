"""What one worker's cache holds according to its events, and how much of a prompt that covers."""

from collections import Counter
from collections.abc import Callable, Container, Sequence

from kvferry.cache.window import count_pages
from kvferry.serve.api.changes import Change, Verb, as_numbers
from kvferry.serve.api.status import GroupShape
from kvferry.serve.router.token_ids import TokenIds

_FIRST_PAGES = 8

Group = tuple[GroupShape, Container[object]]
"""A layer group that keeps pages, and the names of those that it has."""


def resumable_pages(
    groups: Sequence[Group], names: Callable[[int], Sequence[object]], count: int, size: int
) -> int:
    """The most pages, up to `count`, after which every group can go on, as the cache would judge.

    `names(n)` gives the names of a prompt's first n pages.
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
    """How many of the first `count` pages are there before one is missing."""
    found = 0
    while found < count:
        end = min(count, max(_FIRST_PAGES, 4 * found))
        if (missing := bytes(map(present.__contains__, names(end)[found:])).find(0)) >= 0:
            return found + missing
        found = end
    return count


def _last_window_end(shape: GroupShape, flags: bytes, size: int) -> int:
    """`flags` has a 1 for each page that is there. A window needs its own pages and the sinks."""
    leading = len(flags) - len(flags.lstrip(b"\1"))
    if leading < count_pages(shape.sink_tokens, size):
        return leading
    width = max(1, count_pages((shape.window or 1) - 1, size))
    start = flags.rfind(b"\1" * width) if width <= len(flags) else -1
    return leading if start < 0 else max(leading, start + width)


class Catalog:
    """The whole pages and the snapshots of a kvferry worker, in any tier."""

    is_complete = True

    def __init__(self, shapes: Sequence[GroupShape], tokens_per_page: int) -> None:
        self.version = 0
        """Rises with every change."""
        self._size = tokens_per_page
        self._names: list[set[int]] = [set() for _ in shapes]
        pairs = list(zip(shapes, self._names, strict=True))
        self._paged = [(shape, names) for shape, names in pairs if not shape.is_state]
        self._states = [names for shape, names in pairs if shape.is_state]
        self._parents: Counter[int] = Counter()
        """How many snapshots lie in the page after each of these. Only those pages are searched."""

    def apply(self, change: Change) -> None:
        self.version += 1
        if change.verb is Verb.CLEARED:
            self._parents.clear()
            for names in self._names:
                names.clear()
        elif change.verb is Verb.STORED:
            self._names[change.group].update(as_numbers(change.names))
            self._parents.update(as_numbers(change.parents))
        else:
            self._names[change.group].difference_update(as_numbers(change.names))
            count_down(self._parents, as_numbers(change.parents))

    def prepare(self, prompt: TokenIds) -> None:
        """Hash all of a prompt ahead. This reads nothing that changes, so any thread may."""
        prompt.page_names(self._size, prompt.num_matchable // self._size)

    def held_tokens(self, prompt: TokenIds) -> int:
        count = self._resumable(prompt, prompt.num_matchable // self._size)
        return self._last_snapshot(prompt, count) if self._states else count * self._size

    def _resumable(self, prompt: TokenIds, count: int) -> int:
        def names(count: int) -> list[int]:
            return prompt.page_names(self._size, count)[1:]

        return resumable_pages(self._paged, names, count, self._size)

    def _last_snapshot(self, prompt: TokenIds, count: int) -> int:
        """Partly filled pages have no names, so the one that a snapshot ends in is assumed."""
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
    """Unlike `Counter.subtract`, this keeps no key whose count is zero."""
    for key in keys:
        if (count := counts.pop(key, 0)) > 1:
            counts[key] = count - 1
