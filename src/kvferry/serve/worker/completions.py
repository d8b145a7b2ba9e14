"""The way of a completion or chat request through a worker, in any role."""

import logging
import time
from collections.abc import AsyncGenerator
from contextlib import ExitStack

from aiohttp import web

from kvferry.engine import Order
from kvferry.serve.api import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    off_loop,
    parse,
    read_json,
    send_events,
    send_json,
    split_prompts,
)
from kvferry.serve.api.body import QUICK_BYTES
from kvferry.serve.api.limits import PROXY_BYTES
from kvferry.serve.api.open_files import require_spare_files
from kvferry.serve.api.requests import is_prompt_list, unpack_tokens
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.generation import Generation
from kvferry.serve.worker.replies import Reply
from kvferry.serve.worker.tokenizer import Tokenizer
from kvferry.serve.worker.tokenizing import QUICK_TEXT_BYTES, check_model
from kvferry.serve.worker.worker import Worker

logger = logging.getLogger(__name__)

_Body = CompletionRequest | ChatRequest


async def complete(worker: Worker, request: web.Request, kind: type[_Body]) -> web.StreamResponse:
    require_spare_files(request, worker.metrics.refused_clients)
    with ExitStack() as stack:
        generation = await _start(worker, request, kind, stack)
        reply = Reply(generation, worker.config.name, worker.parts.tokenizer)
        if generation.body.kv_transfer_params.do_remote_decode:
            return await send_json(request, await _prefill(worker, generation, reply))
        if generation.body.stream:
            return await send_events(request, reply.stream())
        await reply.collect()
        return await send_json(request, reply.whole())


async def _start(
    worker: Worker, request: web.Request, kind: type[_Body], stack: ExitStack
) -> Generation:
    """Read a request, and submit it unless it is for prefill alone. Its bytes are not kept."""
    arrived_s = time.monotonic()
    fields = await read_json(request, PROXY_BYTES)
    with ExitStack() as unclaimed:
        # Until the engine has the ticket, every way out must tell its source to let go.
        params = fields.get("kv_transfer_params")
        if isinstance(params, dict):
            unclaimed.callback(worker.decline, params)
        stack.enter_context(worker.open_request())
        size_bytes = fields.size_bytes
        body = await off_loop(size_bytes, lambda: parse(fields, kind))
        _check(body, worker.config)
        prompts = await off_loop(
            size_bytes,
            lambda: _tokenize(body, worker.parts.tokenizer),
            QUICK_BYTES if _is_token_ids(body) else QUICK_TEXT_BYTES,
        )
        if (lent := body.kv_transfer_params.prefix) and lent.num_tokens >= len(prompts[0]):
            message = "a lent prefix must be shorter than the prompt"
            raise ApiError(400, message, param="kv_transfer_params")
        generation = Generation(worker, body, prompts, arrived_s)
        stack.callback(generation.close)
        if not body.kv_transfer_params.do_remote_decode:
            await generation.submit()
        unclaimed.pop_all()
    return generation


async def _prefill(
    worker: Worker, generation: Generation, reply: Reply
) -> AsyncGenerator[bytes, None]:
    params = generation.body.kv_transfer_params
    ticket = None
    if len(generation.prompts) > 1:
        # Waiting for all of them to be pinned at once could deadlock a small pool.
        logger.warning("a list of prompts gets no ticket, and the decode worker will prefill it")
    else:
        order = Order.GENERATION_FIRST if params.generation_first else Order.CONTEXT_FIRST
        await generation.submit(order)
        issued = await generation.issued()
        ticket = issued.ticket
        if params.label:
            worker.label(params.label, issued.request_id)
    transfer = {
        "do_remote_prefill": True,
        "ticket": ticket,
        "cached_tokens": generation.cached_tokens,
    }
    if ticket is not None:
        transfer["source"] = worker.parts.engine.source
    return reply.whole(kv_transfer_params=transfer)


def _check(body: _Body, config: WorkerConfig) -> None:
    """Refuse what is well typed, but makes no sense together or on this worker."""
    check_model(body.model, config)
    params = body.kv_transfer_params
    if params.do_remote_decode and (config.role == "decode" or body.stream):
        message = "do_remote_decode needs a prefill worker, and stream=false"
        raise ApiError(400, message, param="kv_transfer_params")
    if params.names_kv and (config.role == "prefill" or params.do_remote_decode):
        raise ApiError(400, "a prefill worker takes no ticket", param="kv_transfer_params")
    if params.prefix and params.names_kv:
        message = "give a ticket for the whole prompt or a lent prefix, not both"
        raise ApiError(400, message, param="kv_transfer_params")
    is_list = isinstance(body, CompletionRequest) and is_prompt_list(body.prompt)
    if is_list and (params.prefix or params.packed_prompt is not None):
        message = "prefix and packed_prompt are for one prompt, not a list"
        raise ApiError(400, message, param="kv_transfer_params")
    if body.echo and (isinstance(body, ChatRequest) or body.logprobs is not None):
        message = "echo is supported only in completions without logprobs"
        raise ApiError(400, message, param="echo", code="unsupported_parameter")
    if isinstance(body, ChatRequest) and body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")


def _is_token_ids(body: _Body) -> bool:
    if body.kv_transfer_params.packed_prompt is not None:
        return True
    if isinstance(body, ChatRequest) or not body.prompt:
        return False
    return isinstance(body.prompt[0], int)


def _tokenize(body: _Body, tokenizer: Tokenizer) -> list[list[int]]:
    if body.stops:
        tokenizer.require("stop")
    if (packed := body.kv_transfer_params.packed_prompt) is not None:
        return [unpack_tokens(packed, "kv_transfer_params")]
    if isinstance(body, ChatRequest):
        return [tokenizer.encode_chat(body)]
    prompts = split_prompts(body.prompt, body.n)
    if len(prompts) > 1 and body.kv_transfer_params.names_kv:
        raise ApiError(400, "a ticket is for one prompt, not a list", param="kv_transfer_params")
    return [
        tokenizer.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
        for prompt in prompts
    ]
