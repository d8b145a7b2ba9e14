"""Builds the constraint on a request's tokens. Grammars are compiled on threads, and cached."""

from __future__ import annotations

import asyncio
import itertools
import logging
import threading
from collections import OrderedDict
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

from kvferry.engine.constraints import Constraint, first_line
from kvferry.serve.api import ApiError, GenerationRequest
from kvferry.serve.api.unsupported import unsupported
from kvferry.serve.worker.answer_format import AnswerFormat, CallMode
from kvferry.serve.worker.grammars import Grammar, MarkupTokens, grammar_of
from kvferry.serve.worker.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

logger = logging.getLogger(__name__)

_MAX_CACHED_GRAMMARS = 64
_COMPILE_TIMEOUT_S = 3.0
_LARGE_CHARS = 16 * 2**10
# llguidance recurses once for each rule that refers to the next, and a stack that overflows ends
# the process. The deepest grammars that we could write take 1.1 KiB of stack for each character.
_STACK_BYTES_PER_CHAR, _BASE_STACK_BYTES = 4096, 8 * 2**20
_STACK_SIZE_LOCK = threading.Lock()


class ConstraintBuilder:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        """Make this before serving, as indexing the vocabulary keeps the GIL for up to a second."""
        self._tokenizer, self._model_vocab_size = tokenizer, vocab_size
        self._vocab_size = max(vocab_size, tokenizer.size)
        self._matchers: OrderedDict[str, Future[LLMatcher]] = OrderedDict()
        # Large grammars share one thread, so that they can never keep a small one waiting.
        self._small = ThreadPoolExecutor(4, "kvferry-grammar")
        self._large = ThreadPoolExecutor(1, "kvferry-large-grammar")
        self._vocabulary: LLTokenizer | None = None
        self._markup = MarkupTokens({})
        self._problem = "the model has no tokenizer, or no end-of-text token"
        if eos := sorted(token for token in eos_tokens if token < tokenizer.size):
            try:
                from llguidance.hf import from_tokenizer

                self._vocabulary = from_tokenizer(tokenizer.backend, self._vocab_size, eos)
                added = tokenizer.backend.get_added_vocab().items()
                is_special = self._vocabulary.is_special_token
                self._markup = MarkupTokens({text: id_ for text, id_ in added if is_special(id_)})
            except (ImportError, ValueError) as error:
                self._problem = first_line(str(error))
                logger.warning("structured output will be refused: %s", self._problem)

    def grammar(
        self, request: GenerationRequest, answer_format: AnswerFormat | None
    ) -> Grammar | None:
        """Write the request's grammar, if it needs one. Refuses if this worker supports none."""
        asked = {
            "tool_choice": answer_format is not None and answer_format.call_mode is CallMode.GUIDED,
            "structured_outputs": request.structured_outputs is not None,
            "response_format": request.schema is not None,
        }
        param = next(filter(asked.get, asked), None)
        if param and self._vocabulary is None:
            raise unsupported(param, f"{param} cannot be enforced: {self._problem}")
        return grammar_of(request, answer_format, self._markup) if param else None

    def bad_words(self, request: GenerationRequest) -> list[list[int]]:
        """Each word's tokens, as it is spelt at the start of a text and after a space."""
        if request.bad_words:
            self._tokenizer.require("bad_words")
        spellings = itertools.product(("", " "), request.bad_words)
        words = (
            self._tokenizer.encode(space + word.lstrip(" "), False) for space, word in spellings
        )
        return [word for word in words if word and max(word) < self._vocab_size]

    async def build(
        self, request: GenerationRequest, grammar: Grammar | None, bad_words: list[list[int]]
    ) -> Constraint | None:
        allowed = request.allowed_token_ids
        if grammar is None and allowed is None and not bad_words:
            return None
        if allowed and max(allowed) >= self._model_vocab_size:
            message = f"allowed_token_ids has a token id outside 0..{self._model_vocab_size - 1}"
            raise ApiError(400, message, param="allowed_token_ids")
        matcher = await self._matcher(grammar) if grammar else None
        return Constraint(self._vocab_size, matcher, allowed, bad_words)

    async def _matcher(self, grammar: Grammar) -> LLMatcher:
        text = grammar.text
        if text not in self._matchers:
            threads = self._large if len(text) > _LARGE_CHARS else self._small
            self._matchers[text] = threads.submit(self._compile_with_deadline, text)
        self._matchers.move_to_end(text)
        future = self._matchers[text]
        if len(self._matchers) > _MAX_CACHED_GRAMMARS:
            self._matchers.popitem(last=False)
        try:
            if not future.done():  # Other requests may be waiting for it too.
                await asyncio.shield(asyncio.wrap_future(future))
            return future.result()
        except ValueError as error:
            self._matchers.pop(text, None)
            message = f"cannot compile {grammar.param}: {error}"
            raise ApiError(400, message, param=grammar.param) from None

    def _compile_with_deadline(self, text: str) -> LLMatcher:
        """A compilation cannot be stopped, so a late one runs on and its result is discarded."""
        thread = ThreadPoolExecutor(1, "kvferry-compile")
        with _STACK_SIZE_LOCK:
            usual = threading.stack_size(_BASE_STACK_BYTES + _STACK_BYTES_PER_CHAR * len(text))
            try:
                compiling = thread.submit(self._compile, text)
            finally:
                threading.stack_size(usual)
                thread.shutdown(wait=False)
        try:
            return compiling.result(_COMPILE_TIMEOUT_S)
        except TimeoutError:
            raise ValueError(
                f"it takes more than {_COMPILE_TIMEOUT_S:g} s, so make it smaller"
            ) from None

    def _compile(self, text: str) -> LLMatcher:
        from llguidance import LLMatcher

        assert self._vocabulary is not None
        matcher = LLMatcher(self._vocabulary, text, log_level=0)
        matcher.compute_bitmask()  # The first mask is the slowest, and shows more errors.
        if matcher.is_error():
            raise ValueError(_reason_in(matcher.get_error()))
        return matcher


def _reason_in(error: str) -> str:
    """The first line of an llguidance error. For a regex, the cause is on a later line."""
    causes = (line for line in error.splitlines()[1:] if line.startswith("error: "))
    return f"{first_line(error)} {next(causes, '').removeprefix('error: ')}".rstrip()
