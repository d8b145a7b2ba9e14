"""`Prompt`: everything about a request that its KV depends on. Tickets and the store hash it."""

import hashlib
from collections.abc import Sequence
from operator import length_hint
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from kvferry.memory.arguments import as_int_array, wrong_type
from kvferry.memory.content import Content, read_contents

MAX_TOKENS = 1 << 28


class Prompt(Struct, frozen=True):
    """The tokens whose KV is handed off or stored, and everything else that the KV depends on.

    KV passes only between prompts that agree in all of these fields.
    """

    tokens: Sequence[int]
    """The token ids, as a list, an array or a range."""
    salt: str | None = None
    """The request's cache salt, which keeps tenants from sharing KV."""
    adapter: str | int | None = None
    """The name or number of the adapter, such as a LoRA, under which the KV is computed."""
    contents: Sequence[Content] = ()
    """The ranges of tokens that stand for images or other embeddings, each with its digest."""

    def digest(self) -> bytes:
        """Internal: a hash of all fields, which binds a ticket to this prompt."""
        scope = [str(part).encode(errors="surrogatepass") for part in (self.salt, self.adapter)]
        fields = self.salt is None, self.adapter is None, *scope, *self.contents
        header = msgspec.msgpack.encode(fields)
        return hashlib.sha256(header + np.asarray(self.tokens, "<i8").data).digest()


def read_prompt(prompt: Prompt) -> Prompt:
    """Check a caller's prompt, and return it with its tokens as an array."""
    if not isinstance(prompt, Prompt):
        raise wrong_type("prompt", "a Prompt", prompt)
    if length_hint(prompt.tokens) >= MAX_TOKENS:
        raise ValueError(f"a prompt has fewer than {MAX_TOKENS} tokens, not {len(prompt.tokens)}")
    tokens: Any = as_int_array(prompt.tokens, "a prompt's tokens")
    contents = read_contents(prompt.contents, len(tokens)) if prompt.contents != () else ()
    return Prompt(tokens, prompt.salt, prompt.adapter, contents)
