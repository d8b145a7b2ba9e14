"""Handles a completion or chat request from its first byte to its last, in any worker role."""

import time
from contextlib import ExitStack

from aiohttp import web

from kvferry.serve.api import (
    ChatRequest,
    CompletionRequest,
    RequestLog,
    read_json,
    send_events,
    send_json,
)
from kvferry.serve.api.limits import PROXY_BYTES
from kvferry.serve.api.open_files import require_spare_files
from kvferry.serve.worker.generation import Generation
from kvferry.serve.worker.prepare import prepare
from kvferry.serve.worker.replies import Reply
from kvferry.serve.worker.worker import Worker

_Request = CompletionRequest | ChatRequest


async def complete(
    worker: Worker, request: web.Request, kind: type[_Request]
) -> web.StreamResponse:
    require_spare_files(request, worker.metrics.refused_clients)
    with ExitStack() as stack:
        generation = await _start(worker, request, kind, stack)
        reply = Reply(generation, worker.config.name, worker.parts.tokenizer)
        if generation.body.kv_transfer_params.do_remote_decode:
            params = await generation.wait_for_ticket()
            return await send_json(request, reply.whole(kv_transfer_params=params))
        if generation.body.stream:
            return await send_events(request, reply.stream())
        await reply.collect()
        return await send_json(request, reply.whole())


async def _start(
    worker: Worker, request: web.Request, kind: type[_Request], stack: ExitStack
) -> Generation:
    """Read, prepare and submit a request. Leaving `stack` cancels it, if it is still running.

    This is a function of its own so that the body's bytes are freed before generation begins.
    """
    arrived_s = time.monotonic()
    fields = await read_json(request, PROXY_BYTES)
    with ExitStack() as on_failure:
        # Another worker has pinned pages for this request's ticket or loan. If the request never
        # reaches the engine, that worker must be told, or it keeps them until the lease ends.
        params = fields.get("kv_transfer_params")
        if isinstance(params, dict):
            on_failure.callback(worker.decline, params)
        stack.enter_context(worker.open_request())
        prepared = await prepare(worker, fields, kind)
        RequestLog.current().add_stage("prepare", arrived_s, time.monotonic())
        generation = Generation(worker, prepared, arrived_s)
        stack.callback(generation.close)
        await generation.submit()
        on_failure.pop_all()
    return generation
