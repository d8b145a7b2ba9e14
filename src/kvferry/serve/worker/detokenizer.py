"""Decodes a choice's tokens as they arrive, into whole characters and up to any stop string."""

from collections.abc import Container

from kvferry.serve.worker.tokenizer import REPLACEMENT, Tokenizer

# A character has at most four bytes, so an incomplete one begins within this many tokens.
_CONTEXT_TOKENS = 4
_MAX_WINDOW_TOKENS = 8


def decoding_context(
    prompt: list[int], tokenizer: Tokenizer, skip_special_tokens: bool
) -> list[int]:
    """The last tokens of a prompt that bear on how the next are decoded."""
    hidden = tokenizer.hidden_tokens(skip_special_tokens)
    context: list[int] = []
    only_bytes_so_far = True
    for token in reversed(prompt):
        if 0 <= token < tokenizer.size and token not in hidden:
            context.append(token)
            only_bytes_so_far &= token in tokenizer.byte_tokens
            if len(context) >= _CONTEXT_TOKENS and not only_bytes_so_far:
                break
    return context[::-1]


def incomplete_suffix(text: str, tokens: list[int], tokenizer: Tokenizer) -> str:
    """The replacement characters at the end of the tokens' text that more bytes might repair."""
    if tokens and tokens[-1] in tokenizer.byte_tokens:
        return text[len(text.rstrip(REPLACEMENT)) :]
    return REPLACEMENT if text.endswith(REPLACEMENT) else ""


class Detokenizer:
    """Its results add up to what the tokenizer decodes from all the tokens, less the prompt's text.

    A token's text depends on the tokens before it, so each is decoded after a few of them. A
    byte-fallback tokenizer decodes consecutive byte tokens together, and one invalid byte turns
    them all into replacement characters. So their text is held back until another token follows.

    If the prompt ends inside a character and the answer completes it, the character belongs to the
    answer's text. If the answer does not complete it, a replacement character is left, which is
    returned only with `repeats_incomplete_suffix`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        hidden: Container[int],
        context: list[int],
        repeats_incomplete_suffix: bool = False,
    ) -> None:
        self._decode, self._byte_tokens = tokenizer.decode_exactly, tokenizer.byte_tokens
        self._hidden, self._size = hidden, tokenizer.size
        self._window = context.copy()
        text = self._decode(context)
        incomplete = incomplete_suffix(text, context, tokenizer)
        self._num_shown = len(text) - len(incomplete)
        """How many characters of the window's text have been returned, or are the prompt's."""
        self._in_prompt = "" if repeats_incomplete_suffix else incomplete
        self._spelling, self._is_byte_level = tokenizer.whole_text, tokenizer.is_byte_level
        self._is_at_boundary = self._is_byte_level and not incomplete
        """Whether a token that spells whole characters needs no others to be decoded."""

    def push(self, token: int) -> str:
        if token in self._hidden or not 0 <= token < self._size:
            return ""
        if self._is_at_boundary and (spelt := self._spelling(token)) is not None:
            return spelt
        self._window.append(token)
        if token in self._byte_tokens:
            return ""
        text = self._decode(self._window)
        num_pending = text.endswith(REPLACEMENT)
        new = self._show(text, len(text) - num_pending)
        self._is_at_boundary = self._is_byte_level and not num_pending
        if len(self._window) > _MAX_WINDOW_TOKENS:
            del self._window[:-_CONTEXT_TOKENS]
            self._num_shown = len(self._decode(self._window)) - num_pending
        return new

    def peek_bytes(self) -> str:
        """What the byte tokens that are waiting would spell if no more came."""
        if self._window and self._window[-1] in self._byte_tokens:
            return self._decode(self._window)[self._num_shown :]
        return ""

    def flush(self) -> str:
        """What is left when no more tokens come."""
        text = self._decode(self._window)
        return self._show(text, len(text))

    def _show(self, text: str, end: int) -> str:
        new = text[self._num_shown : end]
        if new:
            new, self._in_prompt, self._num_shown = new.removeprefix(self._in_prompt), "", end
        return new


class StopFilter:
    """Holds back text that may turn out to begin a stop string."""

    def __init__(self, stops: list[str], include_stop: bool) -> None:
        self.stop: str | None = None
        """The stop string that has ended the text."""
        self._stops = stops
        self._include_stop = include_stop
        self._pending = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        checked, text = len(self._pending), self._pending + text
        # The stop that ends first wins, so that the result does not depend on the tokens' edges.
        found = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(checked - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start = min(found)
            self.stop, self._pending = text[start:end], ""
            return text[: end if self._include_stop else start]
        safe = min(_possible_start(text, stop) for stop in self._stops)
        self._pending = text[safe:]
        return text[:safe]

    def would_stop(self, text: str) -> bool:
        return bool(text) and any(stop in self._pending + text for stop in self._stops)

    def flush(self) -> str:
        return self._pending


def _possible_start(text: str, stop: str) -> int:
    """The start of the longest suffix of `text` that is a prefix of `stop`."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
