"""The client of `kvferry generate`: streams each answer, and reports on its hand-off."""

import re
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from kvferry.errors import KVFerryError
from kvferry.serve.api import WorkerStatus
from kvferry.serve.client import Client, ServerError


class HandoffReport(Struct, frozen=True):
    """What one prompt's hand-off moved, from the change in the decode worker's totals."""

    tokens: int
    bytes: int
    seconds: float
    transport: str | None
    recomputed: bool
    """Whether the hand-off failed, so that decode computed the prompt."""


class Answer(Struct, frozen=True):
    prompt: str | list[int]
    text: str
    token_ids: list[int]
    finish_reason: str | None
    prompt_tokens: int
    handoff: HandoffReport | None
    """None on a colocated worker."""


def parse_token_ids(prompt: str) -> list[int]:
    """Parse `1 2 3` or `[1, 2, 3]`."""
    words = re.split(r"[\s,]+", prompt.strip("[] \n"))
    if not all(word.isdecimal() and len(word) < 10 for word in words):
        raise KVFerryError(
            f"--load-format dummy has no tokenizer: give ids like '1 2 3', not {prompt[:40]!r}"
        )
    return list(map(int, words))


async def answer(
    client: Client,
    prompt: str | list[int],
    options: dict[str, Any],
    on_text: Callable[[str], None],
    *,
    as_chat: bool,
) -> Answer:
    """Stream one answer. With `as_chat`, apply the model's chat template if it has one."""
    if as_chat and isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
        try:
            body = options | {"messages": messages}
            return await _stream(client, "/v1/chat/completions", prompt, body, on_text)
        except ServerError as error:
            if error.code != "no_chat_template":
                raise
    return await _stream(client, "/v1/completions", prompt, options | {"prompt": prompt}, on_text)


async def _stream(
    client: Client,
    path: str,
    prompt: str | list[int],
    body: dict[str, Any],
    on_text: Callable[[str], None],
) -> Answer:
    before = await _decode_status(client)
    text, finish_reason, prompt_tokens = "", None, 0
    token_ids: list[int] = []
    async for chunk in client.stream(path, body | {"return_token_ids": True}):
        for choice in chunk["choices"]:
            new_text = choice.get("text") or choice.get("delta", {}).get("content") or ""
            on_text(new_text)
            text += new_text
            token_ids += choice.get("token_ids") or []
            finish_reason = choice.get("finish_reason")
        if chunk.get("usage"):
            prompt_tokens = chunk["usage"]["prompt_tokens"]
    handoff = _report_handoff(before, await _decode_status(client))
    return Answer(prompt, text, token_ids, finish_reason, prompt_tokens, handoff)


async def _decode_status(client: Client) -> WorkerStatus:
    for worker in (await client.status()).workers:
        if worker.role != "prefill":
            return worker
    raise KVFerryError("the decode worker has died")


def _report_handoff(before: WorkerStatus, after: WorkerStatus) -> HandoffReport | None:
    if after.role == "both":
        return None
    old, new = before.handoffs, after.handoffs
    return HandoffReport(
        tokens=new.tokens - old.tokens,
        bytes=new.bytes - old.bytes,
        seconds=new.seconds - old.seconds,
        transport=after.transport,
        recomputed=new.recomputed > old.recomputed,
    )
