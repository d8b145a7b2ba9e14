"""Hand-offs that stall, break or are refused, between real workers.

Leases are long unless a test is about them, so a worker that ends clean did not wait one out.
"""

import threading
import time
from unittest import mock

import msgspec
import pytest

from kvferry.handoff.messages import Grant, Renew
from kvferry.transport.link import LinkSocket
from tests.handoff.faults import held_copy
from tests.serve.worker.harness import GREEDY, prompt_of, running, wait_until
from tests.tiny_models import reference_tokens

STRICT = {"on_handoff_failure": "fail"}
PATIENT = {"handoff_timeout_s": 120}


def ask(length, seed=0):
    return GREEDY | {"prompt": prompt_of(length, seed)}


@pytest.fixture
def answer(llama):
    return lambda request: reference_tokens(llama, request["prompt"], request["max_tokens"])


@pytest.fixture(scope="module")
def prefill(llama):
    with running(llama, "prefill", max_batch_tokens=32) as worker:
        yield worker


@pytest.fixture(scope="module")
def small_decode(llama):
    with running(llama, "decode", cache_tokens=128, **STRICT, **PATIENT) as worker:
        yield worker


def test_one_index_slot_prefills_many_prompts_while_every_transfer_is_held_up(
    llama, answer, background
):
    with (
        running(llama, "prefill", max_batch_size=1) as prefill,
        running(llama, "decode", **STRICT, **PATIENT) as decode,
    ):
        with held_copy() as hold:
            requests, replies = [], []
            for seed in range(5):
                requests.append(prefill.prefill(ask(40, seed)))
                replies.append(background(decode.tokens, requests[-1]))
                hold.wait()
            status = prefill.status
            assert (status.index_slots.total, status.index_slots.used) == (1, 0)
            assert (status.handoffs.open, status.pages.held) == (5, 15)
        assert [reply.result() for reply in replies] == list(map(answer, requests))


def test_a_hand_off_that_ends_leaves_the_next_owner_of_its_slot_alone(llama, answer, background):
    with (
        running(llama, "prefill", max_batch_size=1, max_batch_tokens=16) as prefill,
        running(llama, "decode", **STRICT, **PATIENT) as decode,
        held_copy() as hold,
    ):
        first = background(decode.tokens, prefill.prefill(ask(40)))
        hold.wait()
        opens = []

        def finish_the_first_midway(step):
            if step.starts[0] == 32:
                hold.released.set()
                first.result()
            opens.append(prefill.parts.engine.stats().open_handoffs)

        with prefill.before_each_step(finish_the_first_midway):
            second = prefill.prefill(ask(100))
        assert (opens[0], opens[-1]) == (1, 0)
        assert (first.result(), decode.tokens(second)) == (answer(ask(40)), answer(second))


def test_cancels_during_a_held_transfer_leak_nothing_though_prefill_dies(
    llama, small_decode, answer
):
    for seed in range(3):  # more pages, in all, than decode has
        with running(llama, "prefill") as prefill, held_copy() as hold:
            request = prefill.prefill(ask(100, seed))
            with small_decode.abandoned(request):
                hold.wait()
            wait_until(lambda: small_decode.status.handoffs.quarantined)
            assert small_decode.status.pages.held == 7
            prefill.parts.transceiver.close()  # it dies, and its memory outlives it as in a peer
            wait_until(lambda: small_decode.status.transport is None)
            hold.released.set()
            small_decode.wait_until_clean()
    with running(llama, "prefill") as prefill:
        assert small_decode.tokens(prefill.prefill(ask(100))) == answer(ask(100))


@pytest.mark.parametrize(
    ("change", "status"),
    [({"max_tokens": 100}, 400), ({"n": 0}, 400), ({"model": "other"}, 404), ({"tools": [1]}, 400)],
)
def test_a_request_that_decode_rejects_frees_prefill(prefill, small_decode, change, status):
    assert small_decode.post(prefill.prefill(ask(100)) | change).status_code == status
    prefill.wait_until_clean()


def test_a_prompt_between_the_two_length_limits_frees_prefill(llama, prefill):
    with running(llama, "decode", max_model_len=64) as decode:
        reply = decode.post(prefill.prefill(ask(100)))
    assert "maximum context length is 64 tokens" in reply.json()["error"]["message"]
    prefill.wait_until_clean()
    assert "lease_expired" not in prefill.status.handoffs.failures


def test_a_prompt_larger_than_either_pool_is_refused_and_the_next_is_served(
    llama, prefill, small_decode, answer
):
    assert small_decode.post(prefill.prefill(ask(300))).status_code == 400
    with running(llama, "prefill", cache_tokens=64) as small_prefill:
        reply = small_prefill.post(ask(100) | {"kv_transfer_params": {"do_remote_decode": True}})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, "prompt")
        assert small_decode.tokens(small_prefill.prefill(ask(64))) == answer(ask(64))
    prefill.wait_until_clean()


@pytest.mark.parametrize(("halfway", "renewed"), [(False, False), (True, False), (True, True)])
def test_a_read_that_outlasts_its_lease_never_gives_other_text(
    llama, answer, background, halfway, renewed
):
    """Without checksums, so that only the lease protects the reader."""
    options, send = {"lease_s": 2, "checksum": False}, LinkSocket.send

    def send_but_renewals(link, message, *arguments):
        if renewed or not (isinstance(message, Renew) and hold.reached.is_set()):
            send(link, message, *arguments)

    with (
        running(llama, "prefill", cache_tokens=128, **options) as prefill,
        running(llama, "decode", **options, **PATIENT) as decode,
        held_copy(halfway) as hold,
        mock.patch.object(LinkSocket, "send", send_but_renewals),
    ):
        decode.admin("/peers/meet", endpoint=prefill.status.endpoint)
        reply = background(decode.tokens, prefill.prefill(ask(60)))
        hold.wait()
        if renewed:
            time.sleep(2.5)
        for seed in range(1, 4):
            prefill.tokens(ask(50 if renewed else 120, seed))
        hold.released.set()
        assert reply.result() == answer(ask(60))
        handoffs = decode.status.handoffs
        assert handoffs.completed + handoffs.recomputed == 1
        assert renewed or handoffs.failures == {"lease_expired": 1}


def test_pages_in_transfer_are_not_evicted_for_other_prompts(llama, answer, background):
    with (
        running(llama, "prefill", cache_tokens=128, checksum=False) as prefill,
        running(llama, "decode", checksum=False, **STRICT, **PATIENT) as decode,
    ):
        requests = [ask(60, seed) for seed in range(6)]

        def through(request):
            return decode.tokens(prefill.prefill(request))

        with held_copy() as hold:
            replies = [background(through, requests[0])]
            hold.wait()
            replies += [background(through, request) for request in requests[1:]]
            wait_until(lambda: (prefill.status.handoffs.open, prefill.status.waiting) == (2, 4))
        assert [reply.result() for reply in replies] == list(map(answer, requests))


def test_a_ticket_is_good_for_its_own_prompt_and_once(llama, prefill, answer):
    with running(llama, "decode") as decode:
        for change in (ask(40, seed=1), {"cache_salt": "other"}):
            request = prefill.prefill(ask(40)) | change
            assert decode.tokens(request) == answer(request)
        request = prefill.prefill(ask(50))
        assert decode.tokens(request) == answer(request)
        decode.admin("/cache/clear")
        assert decode.tokens(request) == answer(request)
        assert decode.tokens(request | {"kv_transfer_params": {"ticket": "AA"}}) == answer(request)
        handoffs = decode.status.handoffs
        assert (handoffs.completed, handoffs.recomputed) == (1, 4)
        assert handoffs.failures == {"bad_ticket": 4}
    prefill.wait_until_clean()


def test_a_late_write_cannot_land_in_another_requests_pages(llama, prefill, answer, background):
    with running(llama, "decode", cache_tokens=128, handoff_timeout_s=2, **STRICT) as decode:
        decode.admin("/peers/meet", endpoint=prefill.status.endpoint)
        with held_copy() as hold:
            timed_out = decode.post(prefill.prefill(ask(100)))
            hold.wait()
            assert "timeout" in timed_out.json()["error"]["message"]
            reply = background(decode.tokens, ask(100, seed=1))
            wait_until(lambda: decode.status.waiting)
            status = decode.status
            assert (status.handoffs.quarantined, status.index_slots.used) == (1, 0)
        assert reply.result() == decode.tokens(ask(100, seed=1)) == answer(ask(100, seed=1))


def test_decode_hears_at_once_that_a_prefill_chunk_failed(prefill, small_decode, answer):
    def fail_the_second_chunk(step):
        if step.starts[0] >= 32:
            wait_until(lambda: small_decode.status.index_slots.used)
            raise RuntimeError("the second chunk")

    request = ask(100, seed=7)
    with prefill.before_each_step(fail_the_second_chunk):
        reply = small_decode.post(prefill.prefill(request, generation_first=True))
    assert (reply.status_code, reply.json()["error"]["code"]) == (502, "handoff_failed")
    assert small_decode.tokens(prefill.prefill(request)) == answer(request)


@pytest.mark.parametrize("stream", [False, True])
def test_a_grant_that_is_a_page_short_is_an_error_and_no_token(prefill, small_decode, stream):
    send = LinkSocket.send

    def send_short(link, message, *arguments):
        if isinstance(message, Grant):
            message = msgspec.structs.replace(message, pages=(message.pages[0][:-8],))
        send(link, message, *arguments)

    with mock.patch.object(LinkSocket, "send", send_short):
        reply = small_decode.post(prefill.prefill(ask(90)) | {"stream": stream})
    assert reply.status_code == 502
    assert "(corrupt)" in reply.json()["error"]["message"]
    small_decode.wait_until_clean()


def test_a_disconnect_during_prefill_leaves_no_ticket_behind(prefill):
    request = ask(200) | {"kv_transfer_params": {"do_remote_decode": True}}
    go = threading.Event()
    with prefill.before_each_step(lambda _: wait_until(go.is_set)):
        with prefill.abandoned(request):
            wait_until(lambda: prefill.status.index_slots.used)
        wait_until(lambda: prefill.parts.engine._between_steps)
        go.set()
    prefill.wait_until_clean()
