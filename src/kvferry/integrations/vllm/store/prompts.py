"""Turns one of vLLM's requests into the `Prompt` that names its KV in the store.

The name must cover everything that the KV depends on, in terms that stay true after a restart.
A request for which that is not possible does not use the store.
"""

from __future__ import annotations

import logging
import re
from typing import TYPE_CHECKING

from kvferry.handoff import Prompt
from kvferry.integrations.vllm.store.adapters import Adapters
from kvferry.memory.content import Content

if TYPE_CHECKING:
    from vllm.v1.request import Request

log = logging.getLogger(__name__)

_HASH = re.compile(r"[0-9a-f]{64,}")
_PREFIX_LM_SALT = "prefix-lm:"


class Prompts:
    def __init__(self, adapters: Adapters, lookahead: int = 0, hashes_media: bool = True) -> None:
        """A drafter's KV for a token depends on the `lookahead` tokens after that token.

        `hashes_media` is False if vLLM names images by a counter, which restarts with the server.
        """
        self.lookahead = lookahead
        self._adapters, self._hashes_media = adapters, hashes_media
        self._logged: set[str] = set()

    def is_ready(self, request: Request) -> bool:
        """Return False while the request should wait for its LoRA adapter to be hashed."""
        return not (request.lora_request and self._adapters.is_hashing(request.lora_request))

    def of(self, request: Request, num_tokens: int) -> Prompt | None:
        """Return the `Prompt` for the first `num_tokens` tokens, or None if it cannot be named.

        The result is shorter if it has to stop before an image that vLLM has not hashed.

        With a drafter, the tokens are shifted left by `lookahead`, so that every prefix of the
        result includes the later tokens that its KV depends on. The first tokens, which the shift
        drops, go into the salt.
        """
        salt, adapter, shift = request.cache_salt, None, self.lookahead
        if request.prompt_embeds is not None:
            return self._skip("prompt embeddings")
        if request.resumable:
            return self._skip("streamed input")
        if salt and salt.startswith(_PREFIX_LM_SALT):
            return self._skip("a prefix whose attention is not causal")
        if (lora := request.lora_request) and not (adapter := self._adapters.digest(lora)):
            return self._skip(
                "a LoRA adapter that is not a local folder, whose files changed after this server "
                "started, or whose name was used for other files"
            )
        contents = []
        for feature in request.mm_features:
            place, digest = feature.mm_position, feature.mm_hash or feature.identifier
            start = max(place.offset - shift, 0)
            if self._hashes_media and _HASH.fullmatch(digest):
                contents.append(Content(start, place.offset + place.length, digest.encode()))
            else:
                self._skip("media that vLLM has not hashed, from that point on")
                num_tokens = min(num_tokens, start)
        tokens = request.all_token_ids[shift : shift + max(num_tokens, 0)]
        if shift:
            salt = repr((salt, request.all_token_ids[:shift]))
        return Prompt(tokens, salt, adapter, [c for c in contents if c.start < len(tokens)])

    def _skip(self, what: str) -> Prompt | None:
        if what not in self._logged:
            self._logged.add(what)
            log.warning("the store is not used for requests with %s", what)
        return None


def first_tokens(prompt: Prompt, num_tokens: int) -> Prompt:
    contents = [each for each in prompt.contents if each.start < num_tokens]
    return Prompt(prompt.tokens[:num_tokens], prompt.salt, prompt.adapter, contents)
