"""The way of a completion or chat request through a worker, in any role."""

import asyncio
import logging
import time
from contextlib import ExitStack

from fastapi import Request, Response

from kvferry.engine import Order
from kvferry.serve.api import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    event_stream,
    exit_stack,
    json_response,
    parse,
    read_json,
    split_prompts,
)
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.generation import Generation
from kvferry.serve.worker.replies import Reply
from kvferry.serve.worker.tokenizer import Tokenizer
from kvferry.serve.worker.worker import Worker

logger = logging.getLogger(__name__)

_Body = CompletionRequest | ChatRequest


async def complete(worker: Worker, request: Request, kind: type[_Body]) -> Response:
    arrived_s = time.monotonic()
    fields = await read_json(request)
    stack = exit_stack(request)
    with ExitStack() as unclaimed:
        # Until the engine has the ticket, every way out must tell its source to let go.
        params = fields.get("kv_transfer_params")
        if isinstance(params, dict) and isinstance(params.get("ticket"), str):
            unclaimed.callback(worker.decline, params["ticket"])
        stack.enter_context(worker.open_request())
        body = parse(fields, kind)
        _check(body, worker.config)
        prompts = await asyncio.to_thread(_tokenize, body, worker.parts.tokenizer)
        generation = Generation(worker, body, prompts)
        reply = Reply(generation, worker.config.name, worker.parts.tokenizer)
        stack.callback(generation.close)
        if body.kv_transfer_params.do_remote_decode:
            return await _prefill(worker, generation, reply)
        generation.submit()
        unclaimed.pop_all()

    deltas = generation.deltas(arrived_s)
    if not body.stream:
        return json_response(reply.whole([delta async for delta in deltas]))
    # Headers wait for the first token, so that a router sees any failure before it as a status.
    return event_stream(request, reply.stream(await anext(deltas), deltas))


async def _prefill(worker: Worker, generation: Generation, reply: Reply) -> Response:
    params = generation.body.kv_transfer_params
    ticket = None
    if len(generation.prompts) > 1:
        # Waiting for all of them to be pinned at once could deadlock a small pool.
        logger.warning("a list of prompts gets no ticket, and the decode worker will prefill it")
    else:
        order = Order.GENERATION_FIRST if params.generation_first else Order.CONTEXT_FIRST
        generation.submit(order)
        issued = await generation.issued()
        ticket = issued.ticket
        if params.label:
            worker.label(params.label, issued.request_id)
    transfer = {
        "do_remote_prefill": True,
        "ticket": ticket,
        "cached_tokens": generation.cached_tokens,
    }
    return json_response(reply.whole([]) | {"kv_transfer_params": transfer})


def _check(body: _Body, config: WorkerConfig) -> None:
    """Refuse what is well typed, but makes no sense together or on this worker."""
    if body.model and body.model not in (config.name, config.model):
        message = f"this server has {config.name!r}, and no model {body.model!r}"
        raise ApiError(404, message, param="model", code="model_not_found")
    params = body.kv_transfer_params
    if params.do_remote_decode and (config.role == "decode" or body.stream):
        message = "do_remote_decode needs a prefill worker, and stream=false"
        raise ApiError(400, message, param="kv_transfer_params")
    if params.ticket is not None and config.role == "prefill":
        raise ApiError(400, "a prefill worker takes no ticket", param="kv_transfer_params")
    if body.echo and (isinstance(body, ChatRequest) or body.logprobs is not None):
        message = "echo is supported only in completions without logprobs"
        raise ApiError(400, message, param="echo", code="unsupported_parameter")
    if isinstance(body, ChatRequest) and body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs=true", param="top_logprobs")


def _tokenize(body: _Body, tokenizer: Tokenizer) -> list[list[int]]:
    if body.stops:
        tokenizer.require("stop")
    if isinstance(body, ChatRequest):
        return [tokenizer.encode_chat(body)]
    prompts = split_prompts(body.prompt, body.n)
    if len(prompts) > 1 and body.kv_transfer_params.ticket is not None:
        raise ApiError(400, "a ticket is for one prompt, not a list", param="kv_transfer_params")
    return [
        tokenizer.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
        for prompt in prompts
    ]
