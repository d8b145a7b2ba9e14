"""Splits a client's request into jobs of one prompt each, and builds the bodies sent to workers.

Fields are passed on as the client wrote them, including those that the router does not know.
"""

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from kvferry.serve.api import RESPONSES, ApiError, Body, split_prompts
from kvferry.serve.api.limits import MAX_BODY_BYTES, MAX_CHOICES
from kvferry.serve.api.requests import is_prompt_list, pack_tokens
from kvferry.serve.router.formats import CHAT, COMPLETIONS, FORMATS
from kvferry.serve.router.prefixes import PromptSketch

# Admission counts at most this much output, because clients set `max_tokens` far above what they
# get. If the guess is too low, the worker preempts a sequence.
_EXPECTED_OUTPUT_TOKENS = 256
_PACKED_TOKEN_BYTES = 6
"""The size of a 4-byte token id in base64, rounded up."""


class Job(Struct, frozen=True):
    """The unit that the router queues and routes: a request, or one prompt of its list."""

    path: str
    body: Body
    authorization: str | None
    prompt: PromptSketch = PromptSketch(0, ())
    is_streamed: bool = False
    list_item: Raw | None = None
    """This job's prompt, if the body's `prompt` is a list. The jobs of a list share one body."""
    method: Literal["GET", "POST"] = "POST"
    response_id: str | None = None
    """The stored response that the job reads, cancels or continues, if any."""
    is_plain_text: bool = False
    """Whether the prompt is a text, or a chat of text alone, and so can go to `/tokenize`."""
    tokenizer: str | None = None
    """The digest of the tokenizer, if a kvferry worker has tokenized the prompt."""

    @property
    def salt(self) -> str | None:
        return _text(self.body, "cache_salt")

    @property
    def model(self) -> str | None:
        return _text(self.body, "model")

    @property
    def prompt_bytes(self) -> int:
        return self.body.size_bytes if self.list_item is None else len(self.list_item)

    @property
    def generates(self) -> bool:
        return self.path in FORMATS

    @property
    def is_queued(self) -> bool:
        """False for a job that generates nothing, or that must go to a stored response's worker."""
        return self.generates and self.response_id is None

    @property
    def needs_foreign_worker(self) -> bool:
        return self.path not in (COMPLETIONS, CHAT)

    @property
    def can_hand_off(self) -> bool:
        return FORMATS[self.path].can_hand_off(self.body)

    @property
    def waits_for_first_token(self) -> bool:
        """Whether a stream's opening events can wait for the first token.

        Those of a background response cannot: they have the id with which the client cancels it.
        """
        return self.generates and not (self.path == RESPONSES and self.body.get("background"))

    @property
    def scores_prompt(self) -> bool:
        """Whether the job asks for prompt logprobs, which cached KV cannot give."""
        if self.body.get("prompt_logprobs") is not None:
            return True
        return self.body.get("echo") is True and type(self.body.get("logprobs")) is int

    @property
    def num_sequences(self) -> int:
        """The request's `n`, capped so that no value can overflow the sums of a worker's load."""
        return min(_count(self.body, "n") or 1, MAX_CHOICES)

    @property
    def max_tokens(self) -> int | None:
        limits = (_count(self.body, field) for field in FORMATS[self.path].limit_fields)
        return next(filter(None, limits), None)

    @property
    def expected_tokens(self) -> int:
        """How many tokens, prompt and output, the job is likely to have by its end."""
        output = min(self.max_tokens or _EXPECTED_OUTPUT_TOKENS, _EXPECTED_OUTPUT_TOKENS)
        return self.prompt.num_tokens + self.num_sequences * output

    def tokenize_body(self) -> dict[str, Any]:
        """The body for `/tokenize`. A chat keeps every field, as many affect its template."""
        fields = self._fields()
        if self.path == CHAT:
            return fields
        return {
            name: fields[name]
            for name in ("model", "prompt", "add_special_tokens")
            if name in fields
        }

    def token_params(self, tokenizer: str | None) -> dict[str, Any]:
        """The `kv_transfer_params` that spare a worker from tokenizing the prompt again.

        They are empty if the worker has another tokenizer, or if the body would grow too large.
        """
        tokens = self.prompt.tokens
        if not (tokens and tokens.ids and tokenizer and tokenizer == self.tokenizer):
            return {}
        if self.body.size_bytes + _PACKED_TOKEN_BYTES * len(tokens.ids) > MAX_BODY_BYTES // 2:
            return {}
        return {"packed_prompt": pack_tokens(tokens.ids)}

    def prefill_body(
        self, label: str, generation_first: bool, source: str | None, extra: dict[str, Any]
    ) -> dict[str, Any]:
        """The body for a kvferry prefill worker.

        The output limits stay in it, so that a request that could never finish is refused before
        prefill. Give `source` only if decode has already been called with it and the label.
        """
        params = {
            "do_remote_decode": True,
            "generation_first": generation_first,
            "label": label,
            "source": source,
        }
        return self._unstreamed() | {"kv_transfer_params": params | extra}

    def foreign_prefill_body(self, label: str | None) -> dict[str, Any]:
        """The body for a vLLM prefill server.

        vLLM generates all that it is asked for even when it only prefills, so it is asked for one
        token. Give `label` only if decode has already been called with it.
        """
        body = self._unstreamed() | dict(FORMATS[self.path].one_token)
        for field in ("max_completion_tokens", "min_tokens", "n"):
            body.pop(field, None)
        unset = dict.fromkeys(
            ("remote_engine_id", "remote_block_ids", "remote_host", "remote_port")
        )
        params = {"do_remote_decode": True, "do_remote_prefill": False} | unset
        return body | {"kv_transfer_params": params | ({"label": label} if label else {})}

    def decode_body(self, params: dict[str, Any] | None) -> dict[str, Any] | None:
        if self.method == "GET":
            return None
        return self._fields() | {"kv_transfer_params": params} if params else self._fields()

    def _unstreamed(self) -> dict[str, Any]:
        """The fields for prefill, without `return_token_ids`, which would repeat the prompt."""
        return _without(self._fields(), "stream_options", "return_token_ids") | {"stream": False}

    def _fields(self) -> dict[str, Any]:
        fields = _without(self.body.raw, "kv_transfer_params")
        return fields if self.list_item is None else fields | {"prompt": self.list_item}


def split_request(path: str, body: Body, authorization: str | None) -> list[Job]:
    """Make one job per prompt, as a whole list could need more pages than a prefill worker has."""
    if path not in FORMATS:
        return [Job(path, body, authorization)]
    salt, is_streamed = _text(body, "cache_salt"), body.get("stream") is True
    prompt = body.get("prompt") if path == COMPLETIONS else None
    kept = Body(body.raw)  # Drop the decoded fields, which take many times the memory.
    if not isinstance(prompt, str | list):
        sketch = PromptSketch.of_text(msgspec.json.encode(FORMATS[path].prompt_parts(body)), salt)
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
    """Images are not tokenized: that would download them, and all images have the same tokens."""
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        return False
    lists = (one["content"] for one in messages if isinstance(one.get("content"), list))
    parts = (part for content in lists for part in content)
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)


def _text(body: Body, field: str) -> str | None:
    value = body.get(field)
    return value if isinstance(value, str) else None


def _sketch(prompt: str | list[int], salt: str | None, model: str | None) -> PromptSketch:
    if isinstance(prompt, str):
        return PromptSketch.of_text(prompt.encode(), salt)
    return PromptSketch.of_tokens(prompt, salt, model)


def _count(body: Body, field: str) -> int | None:
    """A field's value if it is a positive integer. Refusing other values is left to the worker."""
    value = body.get(field)
    return value if type(value) is int and value > 0 else None


def _without(body: Mapping[str, Any], *fields: str) -> dict[str, Any]:
    return {name: value for name, value in body.items() if name not in fields}
