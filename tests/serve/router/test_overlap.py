"""The router calls decode beside an idle prefill server, once it knows where that keeps its KV."""

import asyncio

import pytest

from kvferry.serve.api import DONE, ApiError
from tests.serve.router.harness import client_of
from tests.serve.router.test_foreign_workers import CHAT, HANDLE, REQUEST, ROLE, WORD, StandIn

OURS = {"do_remote_prefill": True, "ticket": "t", "source": "here", "handoff_protocol": 2}
PUSH = HANDLE | {"transfer_mode": "push", "remote_num_tokens": 9}
ANSWER = ROLE + WORD + DONE


def params_of(stand_in):
    return [body["kv_transfer_params"] for body in stand_in.bodies]


def converse(prefill, decode, *changes, **options):
    """Ask once, and once more after each change. Return the last reply."""

    async def main():
        async with client_of([prefill], [decode], **options) as client:
            client.headers["authorization"] = "Bearer secret"
            for change in ({}, *changes):
                vars(prefill).update(change)
                reply = await client.post(CHAT, json=REQUEST)
            return reply

    return asyncio.run(main())


def until_called(decode, count):
    async def wait():
        while len(decode.bodies) < count:
            await asyncio.sleep(0.01)

    return wait


def test_decode_gets_the_label_while_prefill_still_runs():
    prefill, decode = StandIn(params=OURS), StandIn()
    assert converse(prefill, decode, {"work": until_called(decode, 2)}).content == ANSWER
    first, second = params_of(prefill)
    assert "label" not in first
    place = {"do_remote_prefill": True, "source": "here", "handoff_protocol": 2}
    assert params_of(decode)[1:] == [place | {"label": second["label"]}]


def test_nixls_push_mode_gets_one_request_id_and_nothing_of_an_earlier_prompt():
    prefill, decode = StandIn(params=PUSH), StandIn()
    assert converse(prefill, decode, {"work": until_called(decode, 2)}).content == ANSWER
    assert prefill.request_ids == decode.request_ids
    place = {"do_remote_prefill": True, "transfer_mode": "push", "remote_engine_id": "e"}
    assert params_of(decode)[1] == place | {"remote_request_id": decode.request_ids[1]}


@pytest.mark.parametrize(
    ("params", "options"), [(HANDLE, {}), (OURS, {"handoff_order": "context-first"})]
)
def test_otherwise_decode_gets_what_prefill_answered(params, options):
    decode = StandIn()
    converse(StandIn(params=params), decode, {}, **options)
    first, second = params_of(decode)
    assert first == second


def test_a_wrong_guess_is_put_right_and_not_made_again():
    prefill, decode = StandIn(params=OURS), StandIn()
    moved = {"params": OURS | {"source": "there"}, "work": until_called(decode, 2)}
    assert converse(prefill, decode, moved, {}).content == ANSWER
    assert ["label" in params for params in params_of(decode)] == [False, True, False, False]
    assert len(prefill.bodies) == 3


def test_decode_is_called_again_without_a_ticket_if_prefill_issues_none():
    prefill, decode = StandIn(params=OURS), StandIn()
    reply = converse(prefill, decode, {"params": None, "work": until_called(decode, 2)})
    assert reply.content == ANSWER
    assert decode.bodies[2:] == [REQUEST]


def test_the_client_gets_prefills_error_and_not_what_decode_made_of_it():
    prefill, decode = StandIn(params=OURS), StandIn()
    refusal = ApiError(400, "no such tool")
    reply = converse(prefill, decode, {"error": refusal, "work": until_called(decode, 2)})
    assert (reply.status_code, reply.json()) == (400, refusal.body())


def test_a_prompt_that_queues_behind_another_holds_no_decode_pages_meanwhile():
    prefill, decode = StandIn(params=OURS), StandIn()

    async def main():
        async with client_of([prefill], [decode], api_key=None) as client:
            client.headers["authorization"] = "Bearer secret"
            await client.post(CHAT, json=REQUEST)
            prefill.work = until_called(prefill, 3)
            await asyncio.gather(*(client.post(CHAT, json=REQUEST) for _ in range(2)))

    asyncio.run(main())
    assert sorted("label" in params for params in params_of(decode)) == [False, False, True]
