"""Finds the vLLM server that has stored a response of the Responses API.

The router asks each time and remembers nothing, so a response outlives a restart of the router,
and can be reached through any of several routers.
"""

import asyncio
from collections.abc import Sequence
from urllib.parse import quote

from kvferry.serve.api import RESPONSES, ApiError
from kvferry.serve.router.http_client import WorkerLost
from kvferry.serve.router.worker import Worker, WorkerRefusal

_MAX_ID_CHARS = 256


def response_path(response_id: str) -> str:
    """The path of a response. Raises a 404 for an id that could lead to some other path."""
    if "/" in response_id or not response_id.strip(".") or len(response_id) > _MAX_ID_CHARS:
        raise _not_found(response_id)
    return f"{RESPONSES}/{quote(response_id, safe='')}"


async def find_owner(
    workers: Sequence[Worker], response_id: str, authorization: str | None
) -> Worker:
    """Ask all `workers` at once, and return the first that has the response."""
    path = response_path(response_id)
    unreachable = [worker for worker in workers if not worker.is_up]

    async def ask(worker: Worker) -> Worker | None:
        try:
            await worker.read(path, authorization=authorization)
        except WorkerLost:
            unreachable.append(worker)
            return None
        except WorkerRefusal as refusal:
            if refusal.status == 404:
                return None
            raise
        return worker

    questions = [asyncio.create_task(ask(worker)) for worker in workers if worker.is_up]
    try:
        for answer in asyncio.as_completed(questions):
            if owner := await answer:
                return owner
    finally:
        for question in questions:
            question.cancel()
        await asyncio.gather(*questions, return_exceptions=True)
    if unreachable:
        message = f"the response {response_id!r} may be on {unreachable[0].url}, which is not ready"
        raise ApiError(503, message, code="not_ready")
    raise _not_found(response_id)


def _not_found(response_id: str) -> ApiError:
    return ApiError(
        404,
        f"no decode worker has the response {response_id[:_MAX_ID_CHARS]!r}: vLLM stores responses "
        "only under VLLM_ENABLE_RESPONSES_API_STORE=1, and loses them when it stops",
        code="response_not_found",
    )
