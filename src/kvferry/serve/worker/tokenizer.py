"""Converts between text and token ids with the model's own tokenizer."""

import functools
import hashlib
import json
import logging
import re
import textwrap
from collections.abc import Callable, Collection
from typing import Any

from kvferry.serve.api import ApiError, ChatRequest
from kvferry.serve.worker.chat_template import render_chat

logger = logging.getLogger(__name__)

REPLACEMENT = "\ufffd"

# Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """Wraps transformers' tokenizer. Without one, text is refused and tokens have no text."""

    def __init__(self, model: str, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self.backend = backend = _load(model)
        vocabulary: dict[str, int] = backend.get_vocab() if backend is not None else {}
        self.size = max(vocabulary.values(), default=-1) + 1
        """The size of the vocabulary. A model may have further ids, which have no text."""
        self.special_tokens = _special_tokens(backend)
        self.byte_tokens = frozenset(
            vocabulary[entry] for byte in range(256) if (entry := f"<0x{byte:02X}>") in vocabulary
        )
        """The tokens such as `<0x0A>`, with which a byte-fallback tokenizer writes unknown text."""
        self.decode_exactly = _decoder(backend)
        """Decodes tokens, special ones included, without checking that they are below `size`."""
        decoder = getattr(getattr(backend, "backend_tokenizer", None), "decoder", None)
        self.is_byte_level = type(decoder).__name__ == "ByteLevel"
        self.whole_text = functools.cache(self._whole_text)
        self.digest = _digest(backend)
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_name = functools.cache(self._token_name)

    @property
    def has_text(self) -> bool:
        return self.backend is not None

    @property
    def eos_tokens(self) -> set[int]:
        return {self.backend.eos_token_id} - {None} if self.has_text else set()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.require("prompt")
        # Tokenize growing prefixes first, so that the time to refuse a huge text depends on the
        # context length and not on the text's.
        size = 8 * self.max_tokens + 4096
        while size < len(text):
            if len(self._encode(text[:size], False)) > 2 * self.max_tokens:
                raise ApiError(
                    400,
                    f"the maximum context length is {self.max_tokens} tokens, but the prompt has "
                    "more than twice as many: shorten it, or raise --max-model-len",
                    param="prompt",
                )
            size *= 2
        return self._encode(text, add_special_tokens)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int] | None:
        """Where each token of a text begins in it, if the tokenizer can tell."""
        if not hasattr(self.backend, "backend_tokenizer"):
            return None
        spans = self.backend.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        # A token begins where the one before ends, since some tokenizers leave spaces out of spans.
        offsets, end = [], 0
        for start, stop in spans.offsets:
            offsets.append(min(end, start) if stop else end)
            end = max(end, stop)
        return offsets

    def encode_chat(self, request: ChatRequest) -> list[int]:
        return self.encode(render_chat(self.backend, request), request.add_special_tokens)

    def hidden_tokens(self, skip_special_tokens: bool) -> Collection[int]:
        return self.special_tokens.keys() if skip_special_tokens else ()

    def decode_known(self, tokens: list[int]) -> str:
        """The text of the tokens that are in the vocabulary."""
        return self.decode_exactly([token for token in tokens if 0 <= token < self.size])

    def decode(self, tokens: list[int]) -> str:
        self.require("tokens")
        if tokens and max(tokens) >= self.size:
            message = f"token id {max(tokens)} is outside the vocabulary of {self.size}"
            raise ApiError(400, message, param="tokens")
        return self.decode_exactly(tokens)

    def token_strings(self, tokens: list[int]) -> list[str]:
        """The tokens as the vocabulary writes them."""
        return list(self.backend.convert_ids_to_tokens(tokens))

    def _token_bytes(self, token: int) -> bytes:
        """The bytes of one token, which may be only part of a character."""
        entry = self.backend.convert_ids_to_tokens(token) if token < self.size else None
        if entry is None:
            return b"token_id:%d" % token
        if fallback := _BYTE_FALLBACK.fullmatch(entry):
            return bytes.fromhex(fallback[1])
        text = self.decode_exactly([token])
        if REPLACEMENT in text and set(entry) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in entry)
        # Decoding drops SentencePiece's leading space.
        return str(entry.replace("▁", " ") if entry.startswith("▁") else text).encode()

    def _whole_text(self, token: int) -> str | None:
        """A token's text, or None if it may contain part of a character."""
        text = self.decode_exactly([token])
        return None if REPLACEMENT in text else text

    def _token_name(self, token: int) -> str:
        """A token's text for logprobs, or OpenAI's `bytes:` form if it is not valid UTF-8."""
        spelling = self.token_bytes(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def require(self, field: str) -> None:
        """Raise a 400 that names `field` if the model has no tokenizer."""
        if not self.has_text:
            message = f"the model has no tokenizer, so {field} cannot hold text: send token ids"
            raise ApiError(400, message, param=field)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False))


def _decoder(backend: Any) -> Callable[[list[int]], str]:
    """Decoding runs for every token, so bypass transformers' wrapper, which is most of its cost."""
    if backend is None:
        return lambda tokens: ""
    if hasattr(backend, "backend_tokenizer"):
        return functools.partial(backend.backend_tokenizer.decode, skip_special_tokens=False)
    return functools.partial(backend.decode, clean_up_tokenization_spaces=False)


def _special_tokens(backend: Any) -> dict[int, str]:
    """The text of each token that `skip_special_tokens` leaves out, by its id."""
    added = backend.added_tokens_decoder if backend is not None else {}
    return {token: each.content for token, each in added.items() if each.special}


def _digest(backend: Any) -> str:
    parts: list[object] = []
    if backend is not None:
        fast = getattr(backend, "backend_tokenizer", None)
        rules = fast.to_str() if fast else sorted(backend.get_vocab().items())
        parts = [rules, backend.chat_template, backend.special_tokens_map]
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def _load(model: str) -> Any:
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # Each tokenizer class raises its own error for a missing file.
        reason = textwrap.shorten(str(error), 400)
    else:
        # From a bare config.json, some classes build a vocabulary of special tokens alone.
        if len(backend) > 2 * len(backend.all_special_ids) + 16:
            return backend
        reason = "no vocabulary"
    logger.info("%s has no usable tokenizer (%s): prompts must be token ids", model, reason)
    return None
