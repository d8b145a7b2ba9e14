"""The router before stand-ins for vLLM, which record what they get and fail when told to."""

import asyncio

import pytest

from kvferry.errors import KVFerryError
from kvferry.serve.api import (
    DONE,
    ApiError,
    event,
    json_response,
    make_app,
    send_events,
)
from kvferry.serve.router.worker import normalize_url
from tests.serve.router.harness import answering, client_of

CHAT = "/v1/chat/completions"
HANDLE = {"do_remote_prefill": True, "remote_block_ids": [3, 4], "remote_engine_id": "e"}
ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
WORD = event({"choices": [{"delta": {"content": "Paris"}}]})
REQUEST = {
    "messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}],
    "tools": [{"type": "function", "function": {"name": "tides"}}],
    "response_format": {"type": "json_object"},
    "max_completion_tokens": 50,
    "min_tokens": 5,
    "stream": True,
    "stream_options": {"include_usage": True},
}


class StandIn:
    def __init__(self, events=(ROLE, WORD, DONE), error=None, params=HANDLE):
        self.bodies, self.request_ids = [], []
        self.app = make_app(api_key="secret")
        self.app.router.add_get("/health", answering({}))
        self.app.router.add_post(CHAT, self._chat)
        self._events, self.error, self.params = events, error, params
        self.work = lambda: asyncio.sleep(0)

    async def _chat(self, request):
        self.bodies.append(body := await request.json())
        self.request_ids.append(request.headers.get("x-request-id"))
        await self.work()
        if self.error:
            raise self.error
        if not body["stream"]:
            return json_response({"choices": [], "kv_transfer_params": self.params})
        return await send_events(request, self._stream())

    async def _stream(self):
        for data in self._events:
            yield data
        if DONE not in self._events:
            await asyncio.sleep(0.2)
            raise ConnectionAbortedError


def ask(prefills, decodes, body=REQUEST, key="secret", **settings):
    async def main():
        async with client_of(prefills, decodes, **settings) as client:
            return await client.post(CHAT, json=body, headers={"authorization": f"Bearer {key}"})

    return asyncio.run(main())


def test_unknown_fields_reach_both_workers_and_a_clients_params_reach_neither():
    prefill, decode = StandIn(), StandIn()
    forged = {"kv_transfer_params": {"remote_host": "forged"}}
    assert ask([prefill], [decode], REQUEST | forged).content == ROLE + WORD + DONE
    assert decode.bodies == [REQUEST | {"kv_transfer_params": HANDLE}]
    (body,) = prefill.bodies
    params = body.pop("kv_transfer_params")
    assert (params["do_remote_decode"], params["remote_host"]) == (True, None)
    kept = {field: REQUEST[field] for field in ("messages", "tools", "response_format")}
    assert body == kept | {"max_tokens": 1, "stream": False}


@pytest.mark.parametrize(
    ("issued", "passed_on"),
    [
        ({"ticket": "t"}, {"ticket": "t", "handoff_protocol": 1}),
        ({"ticket": "t", "handoff_protocol": 2}, {"versioned_ticket": "t", "handoff_protocol": 2}),
    ],
)
def test_a_ticket_names_its_version_and_a_newer_one_is_hidden_from_version_1(issued, passed_on):
    decode, flag = StandIn(), {"do_remote_prefill": True}
    ask([StandIn(params=flag | issued)], [decode])
    assert decode.bodies == [REQUEST | {"kv_transfer_params": flag | passed_on}]


def test_a_clients_params_are_dropped_without_a_prefill_worker_too():
    decode = StandIn()
    ask([], [decode], REQUEST | {"kv_transfer_params": {"remote_host": "forged"}})
    assert decode.bodies == [REQUEST]


def test_a_stream_that_breaks_before_its_first_token_moves_to_another_worker():
    prefill, broken = StandIn(), StandIn(events=[ROLE])
    assert ask([prefill], [broken, StandIn()]).content == ROLE + WORD + DONE
    assert (len(prefill.bodies), len(broken.bodies)) == (2, 1)


def test_a_stream_that_breaks_later_ends_with_an_error_after_its_last_whole_event():
    spare = StandIn()
    content = ask([StandIn()], [StandIn(events=[ROLE, WORD, WORD[:9]]), spare]).content
    assert content.startswith(ROLE + WORD + b'data: {"error":')
    assert content.endswith(DONE)
    assert not spare.bodies


def test_a_workers_refusal_is_passed_on_and_not_tried_again():
    refusal, spare = ApiError(400, "no such tool", param="tools"), StandIn()
    response = ask([StandIn(error=refusal), spare], [StandIn()])
    assert (response.status_code, response.json()) == (400, refusal.body())
    assert not spare.bodies


def test_attempts_are_limited():
    busy = StandIn(error=ApiError(503, "draining"))
    response = ask([busy], [StandIn()], on_handoff_failure="fail")
    assert (response.status_code, len(busy.bodies)) == (503, 3)
    assert "draining" in response.json()["error"]["message"]


def test_a_wrong_api_key_reaches_no_worker():
    prefill = StandIn()
    assert ask([prefill], [StandIn()], key="guess").status_code == 401
    assert not prefill.bodies


@pytest.mark.parametrize("url", ["http://[::1]:81", "http://[::1]:81/", " http://[::1]:81/v1/"])
def test_a_url_may_end_as_people_write_it(url):
    assert normalize_url(url) == "http://[::1]:81"


@pytest.mark.parametrize("url", ["", "host:81", "ftp://host", "http://host:port", "http://[::1"])
def test_what_is_no_url_is_refused(url):
    with pytest.raises(KVFerryError, match="write it like"):
        normalize_url(url)
