"""A choice's text as its tokens arrive: whole characters, and nothing past a stop string."""

from collections.abc import Callable

from kvferry.serve.worker.tokenizer import REPLACEMENT

_CONTEXT_TOKENS = 4
# A run of tokens that never completes a character is given up on, so that its cost stays linear.
_MAX_PENDING_TOKENS = 64


class Detokenizer:
    """How a token is spelt depends on those before it, so each is decoded after a few of them."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        self._decode = decode
        context = prompt[-_CONTEXT_TOKENS:]
        self._context = [] if decode(context).endswith(REPLACEMENT) else context
        self._pending: list[int] = []

    def push(self, token: int) -> str:
        self._pending.append(token)
        text = self._new_text()
        if (not text or text[-1] == REPLACEMENT) and len(self._pending) < _MAX_PENDING_TOKENS:
            return ""
        self._context, self._pending = self._pending, []
        return text

    def flush(self) -> str:
        """What is left when no more tokens come."""
        return self._new_text() if self._pending else ""

    def _new_text(self) -> str:
        return self._decode(self._context + self._pending)[len(self._decode(self._context)) :]


class StopFilter:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.stopped = False
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        checked, text = len(self._held), self._held + text
        # The stop that ends first wins, so that the result does not depend on the tokens' edges.
        found = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(checked - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start = min(found)
            self.stopped, self._held = True, ""
            return text[: end if self._include_stop else start]
        safe = min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return self._held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
