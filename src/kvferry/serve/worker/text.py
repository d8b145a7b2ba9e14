"""A choice's text as its tokens arrive: whole characters, and nothing past a stop string."""

from collections.abc import Container

from kvferry.serve.worker.tokenizer import REPLACEMENT, Tokenizer

# A character has at most four bytes, so an unfinished one begins within this many tokens.
_CONTEXT_TOKENS = 4
_MAX_WINDOW_TOKENS = 8


def context_of(prompt: list[int], tokenizer: Tokenizer, skip_special_tokens: bool) -> list[int]:
    """The last tokens of a prompt that bear on how the next are decoded."""
    hidden = tokenizer.hidden_tokens(skip_special_tokens)
    context: list[int] = []
    is_in_byte_run = True
    for token in reversed(prompt):
        if 0 <= token < tokenizer.size and token not in hidden:
            context.append(token)
            is_in_byte_run &= token in tokenizer.byte_tokens
            if len(context) >= _CONTEXT_TOKENS and not is_in_byte_run:
                break
    return context[::-1]


def unfinished_end(text: str, tokens: list[int], tokenizer: Tokenizer) -> str:
    """The replacement characters at the end of the tokens' text that more bytes might repair."""
    if tokens and tokens[-1] in tokenizer.byte_tokens:
        return text[len(text.rstrip(REPLACEMENT)) :]
    return REPLACEMENT if text.endswith(REPLACEMENT) else ""


class Detokenizer:
    """Its pieces add up to what the tokenizer decodes from all the tokens, less the prompt's text.

    How a token is spelt depends on those before it, so each is decoded after a few of them. A
    byte-fallback tokenizer decodes a run of byte tokens as a whole, and one bad byte spoils all
    the run, so such a run's text waits for its end.

    If the prompt ends inside a character that the answer completes, the answer's text has it.
    With `owes_unfinished_end`, that text also has the replacement character if nothing does.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        hidden: Container[int],
        context: list[int],
        owes_unfinished_end: bool = False,
    ) -> None:
        self._decode, self._byte_tokens = tokenizer.decode_exactly, tokenizer.byte_tokens
        self._hidden, self._size = hidden, tokenizer.size
        self._window = context.copy()
        text = self._decode(context)
        unfinished = unfinished_end(text, context, tokenizer)
        self._num_shown = len(text) - len(unfinished)
        """The characters of the window's text that are not to be returned again."""
        self._in_prompt = "" if owes_unfinished_end else unfinished
        self._spelling, self._is_byte_level = tokenizer.whole_text, tokenizer.is_byte_level
        self._is_settled = self._is_byte_level and not unfinished
        """Whether a token that spells whole characters needs no others to be decoded."""

    def push(self, token: int) -> str:
        if token in self._hidden or not 0 <= token < self._size:
            return ""
        if self._is_settled and (spelt := self._spelling(token)) is not None:
            return spelt
        self._window.append(token)
        if token in self._byte_tokens:
            return ""
        text = self._decode(self._window)
        num_held = text.endswith(REPLACEMENT)
        new = self._show(text, len(text) - num_held)
        self._is_settled = self._is_byte_level and not num_held
        if len(self._window) > _MAX_WINDOW_TOKENS:
            del self._window[:-_CONTEXT_TOKENS]
            self._num_shown = len(self._decode(self._window)) - num_held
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
        self._held = ""

    def push(self, text: str, may_stop: bool = True) -> str:
        checked, text = len(self._held), self._held + text
        # The stop that ends first wins, so that the result does not depend on the tokens' edges.
        found = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(checked - len(stop) + 1, 0))) >= 0
        ]
        if found:
            end, start = min(found)
            self.stop, self._held = text[start:end], ""
            return text[: end if self._include_stop else start]
        safe = min(_possible_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def would_stop(self, text: str) -> bool:
        return bool(text) and any(stop in self._held + text for stop in self._stops)

    def flush(self) -> str:
        return self._held


def _possible_start(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` begins with starts."""
    start = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
