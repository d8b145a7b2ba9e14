"""Between text and token ids, through the model's own tokenizer."""

import functools
import hashlib
import inspect
import json
import logging
import re
import textwrap
from collections.abc import Callable
from typing import Any

from kvferry.serve.api import ApiError, ChatRequest

logger = logging.getLogger(__name__)

REPLACEMENT = "\ufffd"

# Byte-level vocabularies write printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")


class Tokenizer:
    """For a model that has no tokenizer, this refuses text and decodes everything to nothing."""

    def __init__(self, model: str, max_tokens: int) -> None:
        self._max_tokens = max_tokens
        self._backend = _load(model)
        self._decode = _decoder(self._backend)
        self.digest = _digest(self._backend)
        self.token_bytes = functools.cache(self._token_bytes)

    @property
    def has_text(self) -> bool:
        return self._backend is not None

    @property
    def eos_tokens(self) -> set[int]:
        return {self._backend.eos_token_id} - {None} if self.has_text else set()

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self.require("prompt")
        # Refuse a huge text by its beginning, in time that depends on the limit alone.
        size = 8 * self._max_tokens + 4096
        while size < len(text):
            if len(self._encode(text[:size], False)) > 2 * self._max_tokens:
                raise ApiError(
                    400,
                    f"the maximum context length is {self._max_tokens} tokens, but the prompt has "
                    "more than twice as many: shorten it, or raise --max-model-len",
                    param="prompt",
                )
            size *= 2
        return self._encode(text, add_special_tokens)

    def encode_chat(self, request: ChatRequest) -> list[int]:
        if not self.has_text or not self._backend.chat_template:
            message = "the model has no chat template: use /v1/completions"
            raise ApiError(400, message, param="messages", code="no_chat_template")
        render = self._backend.apply_chat_template
        reserved = inspect.signature(render).parameters if request.chat_template_kwargs else ()
        for name in request.chat_template_kwargs.keys() & reserved:
            message = f"chat_template_kwargs cannot set {name}"
            raise ApiError(400, message, param="chat_template_kwargs")
        messages = [
            {"role": "system" if each.role == "developer" else each.role, "content": each.text}
            | ({"name": each.name} if each.name else {})
            for each in request.messages
        ]
        continues = request.continue_final_message
        try:
            text = render(
                messages,
                tokenize=False,
                add_generation_prompt=request.add_generation_prompt and not continues,
                continue_final_message=continues,
                **request.chat_template_kwargs,
            )
        except Exception as error:  # a template is the model's code, and may raise anything
            message = f"the chat template refused the messages: {error}"
            raise ApiError(400, message, param="messages") from None
        return self.encode(text, request.add_special_tokens)

    def decoder(self, skip_special_tokens: bool = True) -> Callable[[list[int]], str]:
        return functools.partial(self._decode, skip_special_tokens=skip_special_tokens)

    def decode(self, tokens: list[int]) -> str:
        self.require("tokens")
        if tokens and max(tokens) >= len(self._backend):
            message = f"token id {max(tokens)} is outside the vocabulary of {len(self._backend)}"
            raise ApiError(400, message, param="tokens")
        return self._decode(tokens, skip_special_tokens=False)

    def pieces(self, tokens: list[int]) -> list[str]:
        """The tokens as the vocabulary writes them."""
        return list(self._backend.convert_ids_to_tokens(tokens))

    def _token_bytes(self, token: int) -> bytes:
        """What one token spells, which may be part of a character."""
        piece = self._backend.convert_ids_to_tokens(token) if self.has_text else None
        if piece is None:
            return b"token_id:%d" % token
        if fallback := _BYTE_FALLBACK.fullmatch(piece):
            return bytes.fromhex(fallback[1])
        text = self._decode([token], skip_special_tokens=False)
        if REPLACEMENT in text and set(piece) <= _BYTE_OF.keys():
            return bytes(_BYTE_OF[character] for character in piece)
        # Decoding drops SentencePiece's leading space.
        return str(piece.replace("▁", " ") if piece.startswith("▁") else text).encode()

    def require(self, field: str) -> None:
        if not self.has_text:
            message = f"the model has no tokenizer, so {field} cannot hold text: send token ids"
            raise ApiError(400, message, param=field)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return list(
            self._backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )


def _decoder(backend: Any) -> Callable[..., str]:
    """This runs twice for every token, and transformers' wrapper costs more than the work in it."""
    if backend is None:
        return lambda tokens, skip_special_tokens: ""
    if hasattr(backend, "backend_tokenizer"):
        return functools.partial(backend.backend_tokenizer.decode)
    return functools.partial(backend.decode, clean_up_tokenization_spaces=False)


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
    except Exception as error:  # what a missing file raises depends on the tokenizer's class
        reason = textwrap.shorten(str(error), 400)
    else:
        # From a bare config.json, some classes build a vocabulary of special tokens alone.
        if len(backend) > 2 * len(backend.all_special_ids) + 16:
            return backend
        reason = "no vocabulary"
    logger.info("%s has no usable tokenizer (%s): prompts must be token ids", model, reason)
    return None
