"""A stand-in for a kvferry worker, which holds each request until the test lets it end."""

import asyncio
import contextlib
from collections import defaultdict

from kvferry.serve.api import (
    DONE,
    ApiError,
    IndexSlots,
    Status,
    WorkerStatus,
    event,
    json_response,
    make_app,
    read_json,
    send_events,
)
from tests.serve.router.harness import client_of

COMPLETIONS = "/v1/completions"
PATIENCE_S = 30


class HeldWorker:
    """A request is known by its `user` field. One without it is answered at once."""

    def __init__(self, slots=8, capacity_tokens=1000, tokenizer=None):
        self.arrivals = []
        self.num_checks = self.num_refusals_left = 0
        self.text = lambda body: "a"
        self.app = make_app()
        self.app.router.add_get("/status", self._status)
        self.app.router.add_post(COMPLETIONS, self._complete)
        self._tokenizer = tokenizer
        self._ends = defaultdict(asyncio.Event)
        self._slots, self._capacity_tokens = slots, capacity_tokens

    def end(self, *names):
        for name in names:
            self._ends[name].set()

    async def _status(self, request):
        self.num_checks += 1
        await asyncio.sleep(0.02)
        status = WorkerStatus(
            role="both",
            url="",
            pid=1,
            ready=True,
            tokenizer=self._tokenizer,
            index_slots=IndexSlots(total=self._slots),
            capacity_tokens=self._capacity_tokens,
            max_request_tokens=self._capacity_tokens,
        )
        return json_response(Status([status]))

    async def _complete(self, request):
        body = await read_json(request)
        if self.num_refusals_left:
            self.num_refusals_left -= 1
            raise ApiError(429, "the queue is full", code="queue_full")
        self.arrivals.append(name := body.get("user"))
        if name is not None:
            await self._ends[name].wait()
        choices = [{"index": index, "text": self.text(body)} for index in range(body.get("n", 1))]
        if not body.get("stream"):
            return json_response({"choices": choices, "usage": {"total_tokens": 1}})

        async def events():
            for _ in range(body["max_tokens"]):
                yield event({"choices": choices})
            yield DONE

        return await send_events(request, events())


@contextlib.asynccontextmanager
async def client_before(worker, **settings):
    async with (
        asyncio.timeout(PATIENCE_S),
        client_of([], [worker], api_key=None, **settings) as client,
    ):
        yield client


def request_of(num_tokens, **fields):
    """The router expects it to take `num_tokens` of the cache."""
    return {"prompt": [1] * (num_tokens - 1), "max_tokens": 1} | fields


async def num_waiting(client):
    return (await client.get("/status")).json()["router"]["waiting"]


async def send(client, worker, name, num_tokens, **fields):
    """Return a request's task once it has reached the worker, or waits in the router."""
    before = await num_waiting(client)
    body = request_of(num_tokens, user=name, **fields)
    reply = asyncio.create_task(client.post(COMPLETIONS, json=body))
    while name not in worker.arrivals and await num_waiting(client) <= before:
        pass
    return reply


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)
