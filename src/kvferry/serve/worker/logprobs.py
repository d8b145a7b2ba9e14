"""Writes logprobs in OpenAI's chat and completion formats, and in vLLM's `prompt_logprobs`.

A choice's `logprobs` is an object of parallel lists, which this package calls its *columns*.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from kvferry.engine.prompt_scores import Scores
from kvferry.engine.step import Logprobs
from kvferry.serve.worker.tokenizer import Tokenizer

_Json = dict[str, Any]

COMPLETION_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

# JSON has no -inf. This is what OpenAI writes.
_MIN_LOGPROB = -9999.0
_SLICE_ENTRIES = 1024
"""Prompt logprobs are written this many at a time, which takes a millisecond or two."""


class LogprobWriter:
    def __init__(self, tokenizer: Tokenizer, names_are_ids: bool) -> None:
        self._bytes = tokenizer.token_bytes
        self.name = "token_id:{}".format if names_are_ids else tokenizer.token_name

    def for_chat(self, token: int, logprobs: Logprobs) -> _Json:
        """A `logprobs` object for one token, so each of its columns has one entry."""
        top = [self._entry(*each) for each in logprobs.top]
        return {"content": [self._entry(token, logprobs.chosen) | {"top_logprobs": top}]}

    def for_completion(self, token: int, logprobs: Logprobs, offset: int) -> _Json:
        top = self.by_name([*logprobs.top, (token, logprobs.chosen)])
        entries = self.name(token), max(_MIN_LOGPROB, logprobs.chosen), top, offset
        return {name: [entry] for name, entry in zip(COMPLETION_COLUMNS, entries, strict=True)}

    def by_name(self, ranked: Iterable[tuple[int, float]]) -> dict[str, float]:
        """Key logprobs by their tokens' text. If two share a text, the likelier is kept."""
        named: dict[str, float] = {}
        for token, logprob in ranked:
            named.setdefault(self.name(token), max(_MIN_LOGPROB, logprob))
        return named

    def _entry(self, token: int, logprob: float) -> _Json:
        spelling = list(self._bytes(token))
        return {"token": self.name(token), "logprob": max(_MIN_LOGPROB, logprob), "bytes": spelling}


class ScoredPrompt:
    """Writes a prompt's logprobs, a slice of positions at a time. The first token's are null."""

    def __init__(self, prompt: list[int], scores: Scores, writer: LogprobWriter) -> None:
        self._prompt, self._scores, self._writer = prompt, scores, writer

    def slices(self) -> Iterator[slice]:
        size = _SLICE_ENTRIES // (1 + self._scores["top_tokens"].shape[1])
        return (slice(at, at + size) for at in range(0, len(self._prompt), size))

    def column(self, name: str, positions: slice, num_top: int, offsets: list[int]) -> list[Any]:
        """The entries of one of `COMPLETION_COLUMNS` for an echoed prompt."""
        if name == "tokens":
            return list(map(self._writer.name, self._prompt[positions]))
        if name == "text_offset":
            return offsets[positions]
        scored = self._records(positions, num_top)
        if name == "token_logprobs":
            return [each and max(_MIN_LOGPROB, each[1]) for each in scored]
        return [each and self._writer.by_name([*each[3], each[:2]]) for each in scored]

    def entries(self, positions: slice, num_top: int) -> list[_Json | None]:
        """The entries of `prompt_logprobs`. Each is keyed by token id, the prompt's token first."""
        return [each and self._by_id(*each) for each in self._records(positions, num_top)]

    def _by_id(self, token: int, logprob: float, rank: int, top: list[tuple[int, float]]) -> _Json:
        ranked = [(token, logprob, rank)]
        ranked += [(other, value, at) for at, (other, value) in enumerate(top, 1) if other != token]
        return {
            str(each): {
                "logprob": max(_MIN_LOGPROB, value),
                "rank": at,
                "decoded_token": self._writer.name(each),
            }
            for each, value, at in ranked
        }

    def _records(self, positions: slice, num_top: int) -> list[Any]:
        """For each position, (token, logprob, rank, [(top token, its logprob), ...])."""
        start = max(positions.start, 1)
        records = self._scores[start - 1 : positions.stop - 1]
        tops = (records[name][:, :num_top].tolist() for name in ("top_tokens", "top_logprobs"))
        scored = zip(
            self._prompt[start : positions.stop],
            records["logprob"].tolist(),
            records["rank"].tolist(),
            (list(zip(*pair, strict=True)) for pair in zip(*tops, strict=True)),
            strict=True,
        )
        return [None] * (start - positions.start) + list(scored)
