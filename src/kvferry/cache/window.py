"""Which pages a layer group needs, given its window and its sink tokens."""

from kvferry.memory import LayerGroup


def count_pages(num_tokens: int, tokens_per_page: int) -> int:
    return -(-num_tokens // tokens_per_page)


def hidden_pages(group: LayerGroup, num_tokens: int, tokens_per_page: int) -> range:
    """The indexes of the pages that no token after the first `num_tokens` attends to.

    They lie between the sink tokens and the window, so the range only grows with `num_tokens`.
    """
    if group.window is None:
        return range(0)
    start = count_pages(group.sink_tokens, tokens_per_page)
    return range(start, max(start, (num_tokens - group.window + 1) // tokens_per_page))


def incomplete_pages(group: LayerGroup, start: int, end: int, tokens_per_page: int) -> range:
    """The pages that a hand-off of `[start, end)` does not fill, as it skips hidden tokens."""
    if group.window is None:
        return range(0)
    first, last = max(start, group.sink_tokens), end - group.window + 1
    if first >= last:
        return range(0)
    return range(first // tokens_per_page, count_pages(last, tokens_per_page))


def peak_pages(
    group: LayerGroup, num_tokens: int, step_tokens: int | None, tokens_per_page: int
) -> int:
    """The most pages held at once on the way to `num_tokens`, in steps of `step_tokens`."""
    whole = 1 if group.state else count_pages(num_tokens, tokens_per_page)
    if group.window is None or step_tokens is None:
        return whole
    # The window and the step are one span of tokens, which may begin on a page's last one.
    span = group.window - 1 + step_tokens
    sinks = count_pages(group.sink_tokens, tokens_per_page)
    return min(whole, sinks + 1 + count_pages(span - 1, tokens_per_page))
