"""A client's request as jobs of one prompt each, and the bodies that workers get for them.

Fields are passed on as the client wrote them, so those that only a worker understands reach it.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from kvferry.serve.api import RESPONSES, ApiError, Body, split_prompts
from kvferry.serve.api.limits import MAX_BODY_BYTES
from kvferry.serve.api.requests import is_prompt_list, pack_tokens
from kvferry.serve.router.formats import CHAT, COMPLETIONS, FORMATS
from kvferry.serve.router.prefixes import Sketch

# Clients ask for far more than they get. If this guess is low, the worker preempts.
_EXPECTED_OUTPUT_TOKENS = 256
_PACKED_TOKEN_BYTES = 6
"""Four bytes in base64, rounded up."""


class Job(Struct, frozen=True):
    path: str
    body: Body
    authorization: str | None
    prompt: Sketch = Sketch(0, ())
    is_streamed: bool = False
    own_prompt: Raw | None = None
    """Its part of the list in the body's `prompt`. The jobs of a list share one body."""
    method: Literal["GET", "POST"] = "POST"
    response_id: str | None = None
    """A stored response that the job reads, cancels or continues. Only one worker has it."""
    is_plain_text: bool = False
    """Whether its prompt is a text or a conversation of text alone, which /tokenize takes."""
    tokenizer: str | None = None
    """The digest of the kvferry worker's tokenizer that the prompt's tokens came from."""

    @property
    def salt(self) -> str | None:
        return _text(self.body, "cache_salt")

    @property
    def model(self) -> str | None:
        return _text(self.body, "model")

    @property
    def prompt_bytes(self) -> int:
        return self.body.size_bytes if self.own_prompt is None else len(self.own_prompt)

    @property
    def generates(self) -> bool:
        return self.path in FORMATS

    @property
    def needs_foreign_worker(self) -> bool:
        return self.path not in (COMPLETIONS, CHAT)

    @property
    def takes_ticket(self) -> bool:
        return FORMATS[self.path].takes_ticket(self.body)

    @property
    def is_background(self) -> bool:
        """Whether the worker goes on with it after the connection has closed."""
        return self.path == RESPONSES and bool(self.body.get("background"))

    @property
    def scores_prompt(self) -> bool:
        """Whether every token of its prompt has to be computed, whatever is cached."""
        if self.body.get("prompt_logprobs") is not None:
            return True
        return self.body.get("echo") is True and type(self.body.get("logprobs")) is int

    @property
    def num_sequences(self) -> int:
        return _count(self.body, "n") or 1

    @property
    def max_tokens(self) -> int | None:
        limits = (_count(self.body, field) for field in FORMATS[self.path].limit_fields)
        return next(filter(None, limits), None)

    @property
    def expected_tokens(self) -> int:
        """What a decode worker is likely to hold by the end."""
        output = min(self.max_tokens or _EXPECTED_OUTPUT_TOKENS, _EXPECTED_OUTPUT_TOKENS)
        return self.prompt.num_tokens + self.num_sequences * output

    def for_tokenizer(self) -> dict[str, Any]:
        """Many fields of a chat request can reach its template, so none is left out."""
        fields = self._fields()
        if self.path == CHAT:
            return fields
        return {
            name: fields[name]
            for name in ("model", "prompt", "add_special_tokens")
            if name in fields
        }

    def token_params(self, tokenizer: str | None) -> dict[str, Any]:
        """The tokens, for a worker with the same tokenizer, if the body has room for them."""
        tokens = self.prompt.tokens
        if not (tokens and tokens.ids and tokenizer and tokenizer == self.tokenizer):
            return {}
        if self.body.size_bytes + _PACKED_TOKEN_BYTES * len(tokens.ids) > MAX_BODY_BYTES // 2:
            return {}
        return {"packed_prompt": pack_tokens(tokens.ids)}

    def for_prefill(
        self, label: str, generation_first: bool, source: str | None, extra: dict[str, Any]
    ) -> dict[str, Any]:
        """A kvferry worker sees the real lengths, and so refuses early what could never finish.

        It gets its own `source` only if decode has that and the label too, and is waiting already.
        """
        params = {
            "do_remote_decode": True,
            "generation_first": generation_first,
            "label": label,
            "source": source,
        }
        return self._unstreamed() | {"kv_transfer_params": params | extra}

    def for_foreign_prefill(self, label: str | None) -> dict[str, Any]:
        """vLLM really generates what it is asked for, so it is asked for one token.

        It gets the `label` only if decode has it too, and is waiting already.
        """
        body = self._unstreamed() | dict(FORMATS[self.path].one_token)
        for field in ("max_completion_tokens", "min_tokens", "n"):
            body.pop(field, None)
        unset = dict.fromkeys(
            ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
        )
        params = {"do_remote_decode": True, "do_remote_prefill": False} | unset
        return body | {"kv_transfer_params": params | ({"label": label} if label else {})}

    def for_decode(self, params: dict[str, Any] | None) -> dict[str, Any] | None:
        if self.method == "GET":
            return None
        return self._fields() | {"kv_transfer_params": params} if params else self._fields()

    def _unstreamed(self) -> dict[str, Any]:
        """Each of the `n` choices in prefill's reply would repeat the prompt's token ids."""
        return _without(self._fields(), "stream_options", "return_token_ids") | {"stream": False}

    def _fields(self) -> dict[str, Any]:
        fields = _without(self.body.raw, "kv_transfer_params")
        return fields if self.own_prompt is None else fields | {"prompt": self.own_prompt}


def split_request(path: str, body: Body, authorization: str | None) -> list[Job]:
    """Prompts travel apart: together, they could need more than a prefill worker has."""
    if path not in FORMATS:
        return [Job(path, body, authorization)]
    salt, is_streamed = _text(body, "cache_salt"), body.get("stream") is True
    prompt = body.get("prompt") if path == COMPLETIONS else None
    kept = Body(body.raw)  # Decoded, a prompt would take many times the room while it waits.
    if not isinstance(prompt, str | list):
        sketch = Sketch.of_text(msgspec.json.encode(FORMATS[path].prompt_parts(body)), salt)
        previous = _previous_response_id(body) if path == RESPONSES else None
        is_text = path == CHAT and _has_only_text(body.get("messages"))
        job = Job(path, kept, authorization, sketch, is_streamed)
        return [replace(job, response_id=previous, is_plain_text=is_text)]
    prompts, written = split_prompts(prompt, _count(body, "n") or 1), body.raw["prompt"]
    parts = msgspec.json.decode(written, type=list[Raw]) if is_prompt_list(prompt) else [None]
    return [
        Job(
            path,
            kept,
            authorization,
            _sketch(one, salt, _text(body, "model")),
            is_streamed,
            part,
            is_plain_text=isinstance(one, str),
        )
        for one, part in zip(prompts, parts, strict=True)
    ]


def name_ticket_version(params: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a vLLM server's `kv_transfer_params` so that only its own version uses the ticket.

    The router cannot ask vLLM which hand-off protocol its kvferry connector speaks, and by default
    vLLM fails a request whose hand-off is refused. A connector of version 2 or later compares
    `handoff_protocol` with its own. One of version 1 does not, so a newer ticket travels under a
    name that it does not read. Either way, a decode server of another version computes the prompt.
    """
    if not isinstance(params.get("ticket"), str):
        return params  # These are another connector's.
    if params.get("handoff_protocol", 1) == 1:
        return params | {"handoff_protocol": 1}
    return _without(params, "ticket") | {"versioned_ticket": params["ticket"]}


def _previous_response_id(body: Body) -> str | None:
    value = body.get("previous_response_id")
    if value is None or isinstance(value, str):
        return value
    raise ApiError(400, "previous_response_id must be a string", param="previous_response_id")


def _has_only_text(messages: object) -> bool:
    """An image's tokens say nothing of which image it is, and counting them would fetch it."""
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        return False
    lists = (one["content"] for one in messages if isinstance(one.get("content"), list))
    parts = (part for content in lists for part in content)
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


def _text(body: Body, field: str) -> str | None:
    value = body.get(field)
    return value if isinstance(value, str) else None


def _sketch(prompt: str | list[int], salt: str | None, model: str | None) -> Sketch:
    if isinstance(prompt, str):
        return Sketch.of_text(prompt.encode(), salt)
    return Sketch.of_tokens(prompt, salt, model)


def _count(body: Body, field: str) -> int | None:
    """Any other value is the worker's to refuse."""
    value = body.get(field)
    return value if type(value) is int and value > 0 else None


def _without(body: Mapping[str, Any], *fields: str) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in fields}
