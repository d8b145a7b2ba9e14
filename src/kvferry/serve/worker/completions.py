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
    RequestLog,
    off_loop,
    parse,
    read_json,
    send_events,
    send_json,
)
from kvferry.serve.api.body import QUICK_BYTES
from kvferry.serve.api.limits import PROXY_BYTES
from kvferry.serve.api.open_files import require_spare_files
from kvferry.serve.api.requests import is_prompt_list
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker.generation import Generation
from kvferry.serve.worker.prompts import prepare
from kvferry.serve.worker.replies import Reply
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
        prepared = await off_loop(
            size_bytes,
            lambda: prepare(body, worker.parts),
            QUICK_BYTES if _has_no_text_work(body) else QUICK_TEXT_BYTES,
        )
        lent = body.kv_transfer_params.prefix
        if lent and lent.num_tokens >= len(prepared.prompts[0].tokens):
            message = "a lent prefix must be shorter than the prompt"
            raise ApiError(400, message, param="kv_transfer_params")
        constraint = await worker.parts.constraints.of(body, prepared.grammar, prepared.bad_words)
        RequestLog.current().add_stage("prepare", arrived_s, time.monotonic())
        generation = Generation(worker, body, prepared, constraint, arrived_s)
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


def _has_no_text_work(body: _Body) -> bool:
    """Whether preparing it is mostly a matter of reading token ids."""
    if body.echo or body.bad_words or body.structured_outputs or body.schema is not None:
        return False
    if isinstance(body, ChatRequest):
        calling = body.calling
        is_simple = not (body.continue_final_message or calling.is_required or calling.is_strict)
        return is_simple and body.kv_transfer_params.packed_prompt is not None
    if body.kv_transfer_params.packed_prompt is not None:
        return True
    return bool(body.prompt) and isinstance(body.prompt[0], int)
