"""Turns each token of a choice into a delta: detokenizes it, applies stop strings, and parses."""

from msgspec import Struct

from kvferry.engine import Token
from kvferry.engine.step import Logprobs
from kvferry.serve.worker.detokenizer import Detokenizer, StopFilter
from kvferry.serve.worker.parsing import AnswerParser, AnswerParts
from kvferry.serve.worker.prepare import Prepared
from kvferry.serve.worker.tokenizer import Tokenizer


class Delta(Struct, frozen=True, gc=False):
    """One token of one choice, and what it adds to the answer."""

    index: int
    tokens: list[int]
    """Empty if the request only scores its prompt."""
    parts: AnswerParts
    offset: int
    """How much text the choice had before this token."""
    logprobs: Logprobs | None
    finish_reason: str | None
    stop_reason: str | int | None = None
    """The client's stop string or stop token that ended the choice."""


class OutputProcessor:
    """The state of one choice. `index` is the choice's index in the reply."""

    def __init__(self, index: int, prepared: Prepared, tokenizer: Tokenizer) -> None:
        self.finished = False
        self.last_s = 0.0
        """When its latest token was processed, for the inter-token latency."""
        self.reasoning_tokens = 0
        body, answer_format = prepared.body, prepared.answer_format
        self._index, self._body = index, body
        hidden = tokenizer.hidden_tokens(body.skip_special_tokens)
        if answer_format and answer_format.markers:
            hidden = set(hidden) - answer_format.markers.keys()
        prompt = prepared.prompts[index // body.n]
        self._detokenizer = Detokenizer(
            tokenizer, hidden, prompt.context, prompt.repeats_incomplete_suffix
        )
        self._parser = (
            AnswerParser(answer_format, body.skip_special_tokens) if answer_format else None
        )
        stops = body.stops
        self._filter = StopFilter(stops, body.include_stop_str_in_output) if stops else None
        self._only_scores = body.only_scores
        self._num_tokens = self._num_chars = 0

    def push(self, token: Token) -> Delta:
        if self._only_scores:
            self.finished = True
            return Delta(self._index, [], AnswerParts(self._detokenizer.flush()), 0, None, "length")
        self._num_tokens += 1
        reason: str | None = token.finish_reason
        stop_reason: str | int | None = None
        if reason == "stop" and token.token in self._body.stop_token_ids:
            stop_reason = token.token
        hidden = reason == "stop" and not self._body.include_stop_str_in_output
        text = "" if hidden else self._detokenizer.push(token.token)
        if reason or (self._filter and self._stops_in_pending_bytes(self._filter)):
            text += self._detokenizer.flush()
        offset, self._num_chars = self._num_chars, self._num_chars + len(text)
        if self._filter:
            text = self._filter.push(text, self._num_tokens >= self._body.min_tokens)
            if self._filter.stop is not None:
                reason, stop_reason = "stop", self._filter.stop
            elif reason:
                text += self._filter.flush()
        if parser := self._parser:
            was_reasoning = parser.is_reasoning
            parts = parser.push(text, reason)
            self.reasoning_tokens += was_reasoning or parser.is_reasoning
            if parser.num_calls and (reason == "stop" or parser.is_complete):
                reason = "tool_calls"
            if not parser.is_needed:
                self._parser = None
        else:
            parts = AnswerParts(text)
        self.finished = reason is not None
        return Delta(self._index, [token.token], parts, offset, token.logprobs, reason, stop_reason)

    def _stops_in_pending_bytes(self, stops: StopFilter) -> bool:
        """Whether a stop string is among the byte tokens that the detokenizer is holding back.

        In some vocabularies a line break, which is a common stop string, is such a token.
        """
        may_stop = self._num_tokens >= self._body.min_tokens
        return may_stop and stops.would_stop(self._detokenizer.peek_bytes())
