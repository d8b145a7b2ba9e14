"""Responses, Anthropic's messages and the tokenizer's routes, before stand-ins for vLLM."""

import asyncio

import pytest

from kvferry.serve.api import (
    MESSAGES,
    RESPONSES,
    ApiError,
    Status,
    WorkerStatus,
    event,
    json_response,
    make_app,
    parse_events,
    send_events,
)
from tests.serve.router.harness import answering, client_of

BEARER = {"authorization": "Bearer secret"}
HANDLE = {"do_remote_prefill": True, "remote_engine_id": "e"}
TOKENIZER_PATHS = ["/tokenize", "/detokenize", f"{MESSAGES}/count_tokens"]
STORED = f"{RESPONSES}/resp_1"
CALLS = [("POST", path) for path in (RESPONSES, MESSAGES, f"{STORED}/cancel", *TOKENIZER_PATHS)]
CALLS.append(("GET", STORED))
BREAK, HANG = object(), object()


def named(kind, **fields):
    return f"event: {kind}\n".encode() + event({"type": kind, **fields})


OPENING = {
    RESPONSES: named("response.created", sequence_number=0)
    + named("response.in_progress", sequence_number=1),
    MESSAGES: named("message_start"),
}
WORD = {
    RESPONSES: named("response.output_text.delta", sequence_number=2),
    MESSAGES: named("content_block_delta"),
}


class StandIn:
    """It answers every route but /status, and records all calls but searches for a response."""

    def __init__(self, *events, stored=(), error=None):
        self.calls, self.is_healthy = [], True
        self._events, self._stored, self._error = events, stored, error
        self.app = make_app()
        self.app.router.add_get("/health", self._health)
        self.app.router.add_route("*", "/{path:.*}", self._answer)

    @property
    def bodies(self):
        return [body for _, body in self.calls]

    async def _health(self, request):
        return json_response({}, 200 if self.is_healthy else 503)

    async def _answer(self, request):
        path, query = request.path, dict(request.query)
        if request.headers.get("authorization") != BEARER["authorization"]:
            raise ApiError(401, "vLLM reads no other header")
        if request.method == "GET" and path.rpartition("/")[2] not in self._stored:
            raise ApiError(404, "not here")
        body = await request.json() if request.method == "POST" else query
        if request.method == "POST" or query:
            self.calls.append((path, body))
        if self._error:
            return json_response(self._error, 400)
        if body.get("stream") and self._events:
            return await send_events(request, self._stream())
        return json_response({"path": path, "kv_transfer_params": HANDLE})

    async def _stream(self):
        for data in self._events:
            if data is BREAK:
                await asyncio.sleep(0.2)
                raise ConnectionAbortedError
            if data is HANG:
                await asyncio.Event().wait()
            yield data


class OwnWorker:
    def __init__(self):
        status = WorkerStatus(role="both", url="", pid=1, ready=True, max_request_tokens=4096)
        self.app = make_app()
        self.app.router.add_get("/status", answering(Status(workers=[status])))


def ask(prefills, decodes, path, *bodies, method="POST", headers=BEARER, **settings):
    """Send each body in turn, and return the last reply."""

    async def main():
        async with client_of(prefills, decodes, **settings) as client:
            for body in bodies or [{}]:
                reply = await client.request(method, path, json=body, headers=headers)
            return reply

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("path", "kept", "changed", "for_prefill"),
    [
        (
            RESPONSES,
            {"input": "Hello", "tools": [{"type": "function", "name": "tides"}]},
            {"max_output_tokens": 50, "store": True, "background": True, "stream_options": {}},
            {"max_output_tokens": 1, "store": False, "background": False},
        ),
        (
            MESSAGES,
            {"messages": [], "system": "Be brief.", "thinking": {"type": "enabled"}},
            {"max_tokens": 50, "min_tokens": 5, "stop_sequences": ["."]},
            {"max_tokens": 1, "stop_sequences": ["{"]},
        ),
    ],
)
def test_prefill_is_asked_for_one_token_and_decode_for_the_rest(path, kept, changed, for_prefill):
    prefill, decode = StandIn(), StandIn(OPENING[path], WORD[path])
    body = kept | changed | {"stream": True}
    reply = ask([prefill], [decode], path, body | {"kv_transfer_params": {"remote_host": "forged"}})
    assert reply.content == OPENING[path] + WORD[path]
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert decode.calls == [(path, body | {"kv_transfer_params": HANDLE})]
    assert prefill.bodies[0].pop("kv_transfer_params")["do_remote_decode"]
    assert prefill.calls == [(path, kept | for_prefill | {"stream": False})]


def test_a_response_with_a_tool_that_vllm_runs_itself_gets_no_ticket():
    prefill, decode, body = StandIn(), StandIn(), {"tools": [{"type": "code_interpreter"}]}
    ask([prefill], [decode], RESPONSES, body)
    assert (prefill.bodies, decode.bodies) == ([], [body])


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
def test_a_stream_that_breaks_after_its_opening_events_moves_to_another_worker(path):
    broken, spare = StandIn(OPENING[path], BREAK), StandIn(OPENING[path], WORD[path])
    reply = ask([StandIn()], [broken, spare], path, {"stream": True})
    assert (reply.content, len(broken.calls)) == (OPENING[path] + WORD[path], 1)


@pytest.mark.parametrize(
    ("path", "kind", "fields"),
    [
        (RESPONSES, "server_error", {"type": "error", "code": "worker_lost", "sequence_number": 3}),
        (MESSAGES, "overloaded_error", {"type": "error"}),
    ],
)
def test_a_stream_that_breaks_later_ends_with_its_apis_error_event(path, kind, fields):
    seen, spare = OPENING[path] + WORD[path], StandIn()
    content = ask([], [StandIn(seen, BREAK), spare], path, {"stream": True}).content
    name, data = content.removeprefix(seen).strip().split(b"\n")
    (error,) = parse_events(data)
    assert (name, error["error"]["type"], spare.calls) == (b"event: error", kind, [])
    assert fields.items() <= error.items()


def test_a_background_stream_shows_its_id_before_its_first_token():
    async def main():
        async with client_of([StandIn()], [StandIn(OPENING[RESPONSES], HANG)]) as client:
            body = {"stream": True, "background": True}
            async with client.stream("POST", RESPONSES, json=body, headers=BEARER) as reply:
                return await anext(reply.aiter_bytes())

    assert asyncio.run(main()) == OPENING[RESPONSES]


def test_a_follow_up_goes_without_prefill_to_the_worker_that_has_the_response():
    prefill, other, store = StandIn(), StandIn(), StandIn(stored=["resp_1"])
    body = {"input": "Why?", "previous_response_id": "resp_1"}
    ask([prefill], [other, store], RESPONSES, body, body)
    assert (prefill.bodies, other.bodies, store.bodies) == ([], [], [body, body])


@pytest.mark.parametrize(("method", "path"), [("GET", STORED), ("POST", f"{STORED}/cancel")])
def test_a_response_is_retrieved_and_cancelled_where_it_is_stored(method, path):
    other = StandIn()
    reply = ask([], [other, StandIn(stored=["resp_1"])], path, method=method)
    assert (reply.json()["path"], other.calls) == (path, [])


def test_a_stored_stream_is_resumed_where_the_client_says():
    store = StandIn(WORD[RESPONSES], stored=["resp_1"])
    reply = ask([], [store], f"{STORED}?stream=true&starting_after=1", method="GET")
    assert reply.content == WORD[RESPONSES]
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert store.bodies == [{"stream": "true", "starting_after": "1"}]


@pytest.mark.parametrize("response_id", ["resp_2", "", "..", "../../health", "resp_1?x"])
def test_an_unknown_response_is_a_404_that_says_how_to_store_one(response_id):
    store = StandIn(stored=["resp_1", ""])
    reply = ask([], [store], RESPONSES, {"previous_response_id": response_id})
    assert (reply.status_code, store.calls) == (404, [])
    assert "VLLM_ENABLE_RESPONSES_API_STORE" in reply.json()["error"]["message"]


def test_a_previous_response_id_must_be_a_string():
    reply = ask([], [StandIn()], RESPONSES, {"previous_response_id": 1})
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "previous_response_id")


def test_a_response_is_not_called_unknown_while_a_worker_cannot_be_asked():
    async def main():
        store = StandIn(stored=["resp_1"])
        async with client_of([], [StandIn(), store]) as client:
            store.is_healthy = False
            while (await client.get("/status")).json()["workers"][1]["ready"]:
                await asyncio.sleep(0.01)
            return await client.get(STORED, headers=BEARER)

    assert asyncio.run(main()).status_code == 503


@pytest.mark.parametrize("path", TOKENIZER_PATHS)
def test_the_tokenizers_routes_go_to_one_worker_and_are_never_streamed(path):
    prefill, decode, body = StandIn(), StandIn(), {"prompt": "Hello", "stream": True}
    assert ask([prefill], [decode], path, body).headers["content-type"] == "application/json"
    assert (prefill.calls, decode.calls) == ([], [(path, body)])


def with_billing_line(text, turn):
    lines = (f"x-anthropic-billing-header: {turn}", text)
    return {"system": [{"type": "text", "text": line} for line in lines]}


@pytest.mark.parametrize(
    ("path", "make_body"),
    [
        (RESPONSES, lambda text, turn: {"instructions": text, "input": str(turn)}),
        (
            RESPONSES,
            lambda text, turn: {"input": [{"role": "user", "content": text}] if turn > 1 else text},
        ),
        (MESSAGES, lambda text, turn: {"messages": [{"role": "user", "content": f"{text}{turn}"}]}),
        (MESSAGES, with_billing_line),
    ],
)
def test_prompts_that_share_a_prefix_share_a_worker(path, make_body):
    decodes = [StandIn(), StandIn()]
    words = ["ebb ", "flow", "flow", "ebb "]
    bodies = [make_body(word * 500, turn) for turn, word in enumerate(words)]
    ask([], decodes, path, *bodies, policy="kv-aware")
    assert [decode.bodies for decode in decodes] == [bodies[::3], bodies[1:3]]


@pytest.mark.parametrize(("method", "path"), CALLS)
def test_every_route_is_guarded(method, path):
    decode = StandIn(stored=["resp_1"])
    reply = ask([], [decode], path, method=method, headers={"x-api-key": "guess"})
    assert reply.status_code == 401
    assert "missing or wrong key" in reply.json()["error"]["message"]
    assert (reply.json().get("type") == "error") == path.startswith(MESSAGES)


@pytest.mark.parametrize(
    ("api_key", "headers"),
    [
        (None, {"x-api-key": "secret"}),
        (None, BEARER | {"x-api-key": "other"}),
        ("secret", {"x-api-key": "secret"}),
        ("secret", BEARER | {"x-api-key": "other"}),
        ("secret", {"authorization": "Bearer other", "x-api-key": "secret"}),
    ],
)
def test_anthropics_key_header_reaches_workers_as_a_bearer(api_key, headers):
    assert ask([StandIn()], [StandIn()], MESSAGES, headers=headers, api_key=api_key).is_success


def test_a_workers_refusal_keeps_its_shape():
    refusal = {"error": {"message": "max_tokens is required", "code": 400}}
    reply = ask([StandIn(error=refusal)], [StandIn()], MESSAGES)
    assert (reply.status_code, reply.json()) == (400, refusal)


@pytest.mark.parametrize(("method", "path"), CALLS)
def test_kvferrys_own_workers_give_a_404_that_names_the_route(method, path):
    reply = ask([], [OwnWorker()], path, method=method)
    assert reply.status_code == 404
    assert f"{method} {path} needs vLLM workers" in reply.json()["error"]["message"]


@pytest.mark.parametrize("path", [RESPONSES, "/tokenize"])
def test_a_mixed_fleet_sends_these_routes_to_vllm(path):
    foreign = StandIn()
    ask([], [OwnWorker(), foreign], path, {}, {})
    assert len(foreign.calls) == 2


@pytest.mark.parametrize("path", [MESSAGES, "/tokenize"])
def test_a_mixed_fleet_whose_vllm_is_down_answers_503(path):
    async def main():
        foreign = StandIn()
        async with client_of([], [OwnWorker(), foreign]) as client:
            foreign.is_healthy = False
            while (await client.get("/status")).json()["workers"][1]["ready"]:
                await asyncio.sleep(0.01)
            return await client.post(path, json={}, headers=BEARER)

    assert asyncio.run(main()).status_code == 503
