"""Calls a route's prefill and decode workers, one after the other or both at once.

In the plain order, prefill's reply has the `kv_transfer_params` with which decode fetches the KV.
To call both at once, the router predicts those parameters (see `kv_source.py`), and checks its
prediction when prefill replies.
"""

import asyncio
from contextlib import AsyncExitStack
from typing import Any

import msgspec

from kvferry.serve.api import ApiError, RequestLog
from kvferry.serve.api.request_log import ID_HEADER
from kvferry.serve.api.requests import LentPrefix
from kvferry.serve.router.config import HandoffOrder
from kvferry.serve.router.http_client import Call
from kvferry.serve.router.jobs import Job, name_ticket_version
from kvferry.serve.router.kv_source import confirms
from kvferry.serve.router.planning import Route
from kvferry.serve.router.worker import Worker

_Params = dict[str, Any]


class _PrefillReply(msgspec.Struct):
    kv_transfer_params: _Params | None = None


async def call_workers(
    route: Route, order: HandoffOrder, label: str, prefix: LentPrefix | None, stack: AsyncExitStack
) -> Call:
    """Call the route's workers, and return the call to decode. `stack` closes it.

    `label` names the hand-off. `prefix` is a loan for the worker that computes the prompt.
    """
    job, prefill, decode = route.job, route.prefill, route.decode

    def call_decode(params: _Params | None) -> Call:
        params = (params or {}) | job.token_params(decode.status.tokenizer)
        return stack.enter_context(_call(decode, job, job.decode_body(params), label))

    lent = {"prefix": prefix} if prefix else {}
    if prefill is None:
        return call_decode(lent)

    predicted = _predict_params(prefill, decode, order, label)
    # Under generation-first, prefill replies when it admits the prompt, not when it has finished.
    replies_early = not prefill.is_foreign and (bool(predicted) or order == "generation-first")
    if prefill.is_foreign:
        body = job.foreign_prefill_body(label if predicted else None)
    else:
        extra = lent | job.token_params(prefill.status.tokenizer)
        source = predicted["source"] if predicted else None
        body = job.prefill_body(label, replies_early, source, extra)
    with _call(prefill, job, body, label) as prefill_call:
        decode_call = call_decode(predicted) if predicted else None
        # Prefill's reply is read first, because an error from decode may only be its consequence.
        params = await _read_params(prefill, job, prefill_call)

    if not replies_early:
        route.release(prefill)
    elif not job.is_streamed:
        # A stream's first token shows that prefill has finished. Without one, prefill is asked.
        waiter = asyncio.create_task(prefill.wait_for_handoff(label))
        waiter.add_done_callback(lambda _: route.release(prefill))
        stack.callback(waiter.cancel)

    if decode_call and predicted:
        if confirms(params, predicted):
            return decode_call
        decode_call.close()
    return call_decode(params)


def _predict_params(
    prefill: Worker, decode: Worker, order: HandoffOrder, label: str
) -> _Params | None:
    """The `kv_transfer_params` with which to call decode now, or None to wait for prefill's.

    Decode is called now only if prefill has no other prompt. Otherwise decode's pages would sit
    idle while the prompt queues, and two full pools could wait for each other until a lease ends.
    """
    if order == "context-first" or prefill.load.num_sequences > 1:
        return None
    if not decode.is_foreign and decode.status.source is None:
        return None  # This older release of kvferry cannot derive a ticket from a label.
    return prefill.kv_source.predict_params(label)


def _call(worker: Worker, job: Job, body: _Params | None, label: str) -> Call:
    headers = RequestLog.current().headers()
    if worker.is_foreign:
        # NixlConnector's push mode pairs the prefill and the decode request by this id, so it must
        # be unique. It is left out if the client put an id in the body, which it would override.
        del headers[ID_HEADER]
        if not job.body.get("request_id"):
            headers[ID_HEADER] = RequestLog.current().facts["vllm_request_id"] = label
    return worker.call(job.path, body, authorization=job.authorization, headers=headers)


async def _read_params(prefill: Worker, job: Job, call: Call) -> _Params | None:
    """Read prefill's reply, and return the `kv_transfer_params` for decode."""
    with prefill.marking_down_if_lost(job):
        await prefill.require_success(call)
        reply = await call.read()
    try:
        params = msgspec.json.decode(reply, type=_PrefillReply).kv_transfer_params
    except ValueError as error:
        raise ApiError(502, f"{prefill.url} did not answer with a completion: {error}") from None
    if not prefill.is_foreign or not params:
        return params
    prefill.kv_source.learn(params)
    return name_ticket_version(params)
