import asyncio
import json
import random
from contextlib import asynccontextmanager

import aiohttp
import pytest
from aiohttp import web

from kvferry.errors import KVFerryError
from kvferry.serve import api
from kvferry.serve.api.limits import MAX_BODY_BYTES, MAX_NESTING


@asynccontextmanager
async def client_of(events=None, api_key=None):
    app = api.make_app(api_key)
    routes = web.RouteTableDef()

    @routes.post("/v1/echo")
    async def echo(request):
        return api.json_response(dict(await api.read_json(request)))

    @routes.post("/v1/hang")
    async def hang(request):
        async def forever():
            try:
                yield api.event("first")
                events.put_nowait("started")
                await asyncio.Event().wait()
            finally:
                events.put_nowait("cleaned up")

        send = api.send_events if request.query["stream"] == "True" else api.send_json
        return await send(request, forever())

    @routes.post("/v1/break")
    async def break_midway(request):
        async def broken():
            yield api.event("first")
            raise api.ApiError(502, "it broke")

        return await api.send_events(request, broken())

    app.add_routes(routes)
    listener = api.listen("127.0.0.1", 0)
    async with api.serving(app, listener), aiohttp.ClientSession(api.url_of(listener)) as client:
        yield client


def post_all(*bodies, path="/v1/echo", api_key=None, **options):
    async def run():
        async with client_of(api_key=api_key) as client:
            replies = [await client.post(path, data=body, **options) for body in bodies]
            return [(reply.status, await reply.text()) for reply in replies]

    return asyncio.run(run())


def test_a_body_that_is_no_json_object_gets_a_400_in_openais_shape():
    for status, text in post_all(b"", b"{", b"[1]", b'{"a": "\xff"}', b'{"a": "\\ud800"}'):
        assert status == 400
        assert set(json.loads(text)["error"]) == {"message", "type", "param", "code"}


def test_a_body_past_the_limit_gets_a_413_with_or_without_a_length():
    async def chunked():
        for _ in range(17):
            yield b" " * 2**20

    with_length, without = post_all(memoryview(b" " * (MAX_BODY_BYTES + 1)), chunked())
    assert with_length[0] == without[0] == 413


def test_nesting_is_limited_and_brackets_in_text_do_not_count():
    rng = random.Random(0)

    def nested(depth):
        value = "".join(rng.choices('[]{}"\\', k=200))
        for _ in range(depth):
            value = {"".join(rng.choices('[{"\\', k=5)): value}
        return json.dumps(value).encode()

    replies = post_all(*[nested(MAX_NESTING + extra) for extra in (0, 1) * 10], b"[" * 10**6)
    assert [status for status, _ in replies] == [200, 400] * 10 + [400]
    assert "nested deeper" in replies[-1][1]


@pytest.mark.parametrize(("sent", "status"), [("Bearer k3y", 200), ("Bearer é", 401), ("k3y", 401)])
def test_the_api_key_is_a_bearer_token(sent, status):
    assert post_all(b"{}", api_key="k3y", headers={"authorization": sent})[0][0] == status


def test_an_error_in_a_stream_is_its_last_event():
    [(status, text)] = post_all(b"", path="/v1/break")
    first, error, done = [line.removeprefix("data: ") for line in text.split("\n\n")[:-1]]
    assert (status, first, done) == (200, '"first"', "[DONE]")
    assert json.loads(error)["error"]["message"] == "it broke"


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_cancels_the_route(stream):
    async def run():
        events = asyncio.Queue()
        async with client_of(events) as client, asyncio.timeout(30):

            async def ask():
                async with client.post(f"/v1/hang?stream={stream}") as reply:
                    await reply.read()

            asking = asyncio.create_task(ask())
            assert await events.get() == "started"
            asking.cancel()
            assert await events.get() == "cleaned up"

    asyncio.run(run())


def test_a_busy_port_is_named():
    with api.listen("127.0.0.1", 0) as first:
        port = first.getsockname()[1]
        with pytest.raises(KVFerryError, match=f"port {port}: Address already in use"):
            api.listen("127.0.0.1", port)
