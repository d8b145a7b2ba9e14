"""A wrong argument raises an error that names it, changes nothing, and never gives wrong KV."""

import copy
import math
import pickle
import threading
import warnings
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvferry.errors import KVFerryError
from kvferry.handoff import Cause, Payload, Prompt, Receipt, Transceiver, issue_ticket
from kvferry.memory import KVMemory
from kvferry.transport import Address, load_key
from tests.handoff.faults import held_copy
from tests.handoff.ranks import Gate, is_received, prompt
from tests.handoff.test_layouts import hand_off
from tests.memory.misuse import ODD_VALUES, REFUSALS
from tests.remote import eventually

pytestmark = pytest.mark.usefixtures("small_probe")

WRONG_PAGES = [
    (None, "pages must be a list of pages for each layer group"),
    (3, "pages must be a list of pages for each layer group"),
    ([1, 2, 3], "one for each layer group"),
    ([7], "one for each layer group"),
    ({0: [1, 2, 3]}, "one for each layer group"),
    ([[1, 2, 3]] * 2, "one for each layer group"),
    ([[[1, 2, 3]]], r"flat list, not one of shape \[1, 3\]"),
    ([[1, [2], 3]], "flat list"),
    ([{1, 2, 3}], "list of whole numbers, not set"),
    ([[1, 2.5, 3]], "whole number, not float 2.5"),
    ([["1", "2", "3"]], "whole number, not str"),
    ([torch.ones(3, dtype=torch.bool)], "list of whole numbers"),
    ([[1, 2, 2**70]], "fit in 64 bits"),
    ([[1, 2]], "pages are missing for tokens 0 to 40"),
    ([[1, -1, 3]], "pages are missing"),
    ([np.array([1, 2, 2**64 - 3], np.uint64)], "pages are missing"),
    ([[1, 2, 1]], "page 1 is named twice"),
    ([[0, 0, 0]], "page 0 is named twice"),
]


@pytest.mark.parametrize(("pages", "words"), WRONG_PAGES)
def test_wrong_pages_are_refused_and_the_right_ones_still_work(pair, pages, words):
    source, receiver = pair
    ticket, offer = source.offer(40, written=0)
    intake = receiver.expect(ticket, 40)
    with pytest.raises((ValueError, TypeError), match=words):
        source.tx.publish(offer, pages, 40, payload=Payload(1))
    with pytest.raises((ValueError, TypeError), match=words):
        receiver.tx.receive(intake, pages)
    source.publish(offer, 40)
    receiver.receive(intake)
    assert is_received(receiver, intake)
    receipt = receiver.outcome(intake)
    assert (receipt.payload, receiver.written_bytes()) == (None, receipt.size_bytes)


@pytest.mark.parametrize(
    ("pages", "start"), [([4, 5, 4], 16), ([4, 5, 4], 32), ([4, 4, 5], 20), ([4, 5, 5], 28)]
)
def test_kv_is_not_received_over_the_prefix_that_is_kept(pair, pages, start):
    source, receiver = pair
    intake = receiver.expect(source.offer(40)[0], 40)
    with pytest.raises(ValueError, match="named twice"):
        receiver.tx.receive(intake, [pages], start)


def test_a_page_of_another_open_hand_off_is_refused_until_that_is_released(pair):
    source, receiver = pair
    first, second = (receiver.expect(source.offer(40, seed)[0], 40, seed) for seed in (0, 1))
    receiver.place(first, [[1, 2, 3]])
    receiver.place(second, [[4, 5, 3]])
    relayed = receiver.offer(16, written=0)[1]
    with held_copy() as hold:
        receiver.receive(first)
        hold.wait()
        for _ in ("while it is open", "while it is quarantined"):
            with pytest.raises(ValueError, match="page 3 is in a hand-off that is not released"):
                receiver.receive(second)
            with pytest.raises(ValueError, match="page 2 is in a hand-off that is not released"):
                receiver.tx.publish(relayed, [[2]], 16)
            receiver.cancel(first)
    receiver.outcome(first)
    receiver.tx.publish(relayed, [[4]], 16)
    with pytest.raises(ValueError, match="page 4 is in a hand-off that is not released"):
        receiver.receive(second)
    receiver.cancel(relayed)
    receiver.outcome(relayed)
    receiver.receive(second)
    assert is_received(receiver, second)


def test_received_kv_is_not_overwritten_before_poll_has_reported_it(pair):
    source, receiver = pair
    tickets, offers = zip(*(source.offer(16, seed) for seed in (0, 1)), strict=True)
    first, second = receiver.fetch(tickets[0], 16), receiver.expect(tickets[1], 16, 1)
    source.outcome(offers[0])
    eventually(lambda: receiver.tx._tracker.progress.received)
    with pytest.raises(ValueError, match="not released"):
        receiver.tx.receive(second, receiver.sequences[first][0])
    assert is_received(receiver, first)


def test_a_later_chunk_cannot_move_the_pages_of_an_earlier_one(pair):
    source, receiver = pair
    ticket, offer = source.offer(40, written=20)
    [pages] = source.sequences[offer][0]
    for wrong in (pages[::-1], pages[1:]):  # the latter is the new chunk's pages alone
        with pytest.raises(ValueError, match="pages of the first 20 tokens have changed"):
            source.tx.publish(offer, [wrong], 40)
    source.publish(offer, 40)
    assert is_received(receiver, receiver.fetch(ticket, 40))


def test_a_ring_of_window_pages_is_refused_only_if_it_is_too_small(rank):
    source, receiver = (rank(windows=dict.fromkeys(range(4), 32)) for _ in "ab")
    intake = receiver.expect(source.offer(100)[0], 100)
    with pytest.raises(ValueError, match="page 6 is named twice"):
        receiver.tx.receive(intake, [[6] * 7])
    receiver.place(intake, [[6, 7] * 4])
    receiver.receive(intake)
    assert is_received(receiver, intake)


@pytest.mark.parametrize("storage", ["pool", "head-major"])
@pytest.mark.parametrize("side", ["source", "receiver"])
def test_a_page_past_the_end_fails_and_names_the_side_that_gave_it(rank, storage, side):
    source, receiver = (rank(storage=storage, num_pages=256) for _ in "ab")  # they fill the pool
    for page in (256, 257, 2**31, 2**62):
        ticket, offer = source.offer(20, written=20 * (side == "receiver"))
        intake = receiver.expect(ticket, 20)
        if side == "source":
            source.tx.publish(offer, [[0, page]], 20)
        receiver.tx.receive(intake, [[0, page if side == "receiver" else 1]])
        for failure in (source.outcome(offer), receiver.outcome(intake)):
            assert failure.detail.startswith(f"at the {side}, page {page} is outside")
    assert receiver.written_bytes() == 0


def refusal_of(layers, pages, **options):
    """What `receive` raises, for tensors that are described whatever the warnings."""
    with warnings.catch_warnings(action="ignore"):
        memory = KVMemory.from_tensors(layers, **options)
    with Transceiver(memory, "model") as tx:
        intake = tx.expect(tx.issue(prompt(32)), prompt(32))
        try:
            tx.receive(intake, pages)
        except ValueError as error:
            return str(error)
    return None


def test_tensors_that_share_memory_cannot_be_received_into():
    k, both = torch.zeros(12, 2, 16, 8), torch.zeros(2, 8, 2, 16, 8)
    for layers in (
        [(k, k)],
        [both] * 2,
        [both[:, :1].expand(both.shape)],
        [both[:, :, :1].expand(both.shape)],
        [(k[:8], k[4:])],
    ):
        assert "overlaps itself" in str(refusal_of(layers, [[0, 4]]))
    assert refusal_of([(k[:6], k[6:])], [[0, 4]]) is None


def test_layer_groups_that_share_memory_need_pages_of_their_own():
    both, windows = torch.zeros(2, 8, 2, 16, 8), [None, 64]
    assert "page 1 is named for two" in refusal_of([both] * 2, [[0, 1], [1, 2]], windows=windows)
    assert refusal_of([both] * 2, [[0, 1], [2, 3]], windows=windows) is None


def test_an_id_of_the_other_side_or_of_another_transceiver_is_refused(pair):
    source, receiver = pair
    ticket, offer = source.offer(16)
    intake, own_offer = receiver.expect(ticket, 16), receiver.offer(16, written=0)[1]
    for wrong in (offer, own_offer, 0, -1, intake + 1000):
        with pytest.raises(
            ValueError, match=f"{wrong} did not come from this transceiver's `expect`"
        ):
            receiver.tx.receive(wrong, [[1]])
    for wrong in (offer, intake):
        with pytest.raises(ValueError, match="did not come from this transceiver's `offer`"):
            receiver.tx.publish(wrong, [[1]], 16)
    with pytest.raises(TypeError, match="handoff must be a whole number, not str"):
        receiver.tx.receive(ticket, [[1]])
    for wrong in (offer, None):
        with pytest.warns(RuntimeWarning, match="nothing is cancelled"):
            receiver.tx.cancel(wrong)
    receiver.receive(intake)
    assert is_received(receiver, intake)


@pytest.mark.parametrize("number", [np.int64, np.array, torch.tensor, float])
def test_an_id_that_went_through_an_array_still_cancels(pair, number):
    source, _ = pair
    offer = source.offer(16)[1]
    source.tx.cancel(number(offer))
    assert source.poll().failed[offer].cause is Cause.CANCELLED


def test_calls_out_of_order_are_refused(pair):
    source, receiver = pair
    ticket, offer = source.offer(40)
    with pytest.raises(ValueError, match="on offer already"):
        source.tx.offer(ticket)
    with pytest.raises(ValueError, match="does not name this transceiver"):
        receiver.tx.offer(ticket)
    intake, gate = receiver.expect(ticket, 40), Gate()
    for start in (-1, 41):
        with pytest.raises(ValueError, match=f"from 0 to 40, not {start}"):
            receiver.receive(intake, start)
    receiver.receive(intake, after=gate)
    with pytest.raises(ValueError, match="being received already"):
        receiver.tx.receive(intake, [[0, 1, 2]])
    gate.open()
    assert is_received(receiver, intake)
    with pytest.warns(RuntimeWarning, match="has been received already"):
        receiver.tx.receive(intake, [[0, 1, 2]])
    assert isinstance(source.outcome(offer), Receipt)  # A receiver can finish before its source.
    assert "used already" in source.outcome(source.tx.offer(ticket)).detail


class Answering:
    """An event that gives these answers, raising those that are errors, and repeats the last."""

    def __init__(self, *answers):
        self._answers = list(answers)

    def query(self):
        answer = self._answers.pop(0) if len(self._answers) > 1 else self._answers[0]
        if isinstance(answer, Exception):
            raise answer
        return answer


@pytest.mark.parametrize("side", ["source", "receiver"])
@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ([RuntimeError("no device")], "no device"),
        ([False, False, RuntimeError("no device")], "no device"),
        ([np.array([True, False])], "ambiguous"),
    ],
)
def test_an_event_that_raises_fails_the_hand_off_and_names_its_side(pair, side, answers, words):
    source, receiver = pair
    event = {"after": Answering(*answers)}
    ticket, offer = source.offer(16, **(event if side == "source" else {}))
    intake = receiver.fetch(ticket, 16, **(event if side == "receiver" else {}))
    for failure in (source.outcome(offer), receiver.outcome(intake)):
        assert (failure.detail.startswith(f"the {side}"), words in failure.detail) == (True, True)
    assert receiver.written_bytes() == 0


@pytest.mark.parametrize("wrong", [True, 0.5, threading.Event(), lambda: True])
def test_what_is_no_event_or_no_payload_is_refused(pair, wrong):
    source, receiver = pair
    ticket, offer = source.offer(16, written=0)
    with pytest.raises(TypeError, match="after must be an event with `query`"):
        source.publish(offer, 16, after=wrong)
    with pytest.raises(TypeError, match="payload must be a Payload"):
        source.publish(offer, 16, payload=wrong)
    with pytest.raises(TypeError, match="after must be an event with `query`"):
        receiver.fetch(ticket, 16, after=wrong)


@pytest.mark.filterwarnings("ignore:.*is taken as the number")
@pytest.mark.parametrize(
    "fields",
    [(np.int64(0), ()), (0.0, ()), (True, ()), (None, range(3)), (5, [1, 2]), (5, np.arange(2))],
)
def test_a_payload_that_can_be_made_can_be_sent(pair, fields):
    source, receiver = pair
    intake = receiver.fetch(source.offer(16, payload=Payload(*fields))[0], 16)
    assert is_received(receiver, intake)
    payload = receiver.outcome(intake).payload
    assert (payload.first_token, payload.draft_tokens) == (fields[0], tuple(fields[1]))


@pytest.mark.parametrize(
    "fields", [(-1,), (2**32,), ("",), ([],), (0.5,), (1, [None]), (1, 2), (1, range(1025))]
)
def test_a_payload_of_other_things_than_tokens_is_refused(fields):
    with pytest.raises((ValueError, TypeError), match="token"):
        Payload(*fields)


@pytest.mark.parametrize(
    ("wrong", "words"),
    [
        (Prompt(torch.arange(16)[None]), r"shape \[1, 16\]"),
        (Prompt([[1, 2], [3]]), "flat list"),
        (Prompt("some text"), "tokens must be a list of whole numbers, not str"),
        (Prompt(iter(range(16))), "tokens must be a list of whole numbers"),
        (Prompt([0.5]), "whole number, not float"),
        (Prompt(range(2**28)), "fewer than 268435456 tokens"),
        (list(range(16)), "prompt must be a Prompt, not list"),
    ],
)
def test_what_is_no_prompt_is_refused_and_spoils_no_ticket(pair, wrong, words):
    source, receiver = pair
    ticket, _ = source.offer(16)
    for call in (
        lambda: source.tx.issue(wrong),
        lambda: issue_ticket(load_key(), "model", wrong, [source.endpoint()]),
        lambda: receiver.tx.expect(ticket, wrong),
    ):
        with pytest.raises((ValueError, TypeError), match=words):
            call()
    assert is_received(receiver, receiver.fetch(ticket, 16))


@pytest.mark.parametrize("label", [None, 7, b"label"])
def test_a_label_that_is_not_text_is_refused(pair, label):
    source, _ = pair
    with pytest.raises(TypeError, match="label"):
        source.tx.labelled(source.tx.issue(Prompt(())), label, Prompt([1, 2]))


def test_a_ticket_names_every_source_rank_once(rank):
    half, receiver = rank(heads=range(1), rank=0, num_ranks=2), rank()
    endpoint = half.endpoint()
    with pytest.raises(ValueError, match="call issue_ticket with every rank's endpoint"):
        half.tx.issue(prompt(16))
    with pytest.raises(TypeError, match="one endpoint for each source rank"):
        issue_ticket(load_key(), "model", prompt(16), endpoint)
    for endpoints in ([], [endpoint] * 2, [endpoint, endpoint.replace("127.0.0.1", "localhost")]):
        with pytest.raises(ValueError, match="distinct endpoints"):
            issue_ticket(load_key(), "model", prompt(16), endpoints)
    ticket, offer = half.offer(16, ticket=issue_ticket(load_key(), "model", prompt(16), [endpoint]))
    for failure in (receiver.outcome(receiver.fetch(ticket, 16)), half.outcome(offer)):
        assert "does not name every source rank" in failure.detail


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"memory": torch.zeros(2, 8, 2, 16, 8)}, "memory must be a KVMemory"),
        ({"model_id": b"model"}, "model_id must be text"),
        ({"rank": 1}, "rank 1 of 1"),
        ({"rank": "0"}, "rank must be a whole number"),
        ({"num_ranks": 257}, "1 to 256 ranks"),
        ({"transport": "rdma"}, "unknown transport 'rdma'"),
        ({"address": "127.0.0.1:0"}, "address must be an Address"),
        ({"address": Address(port=1 << 16)}, "cannot listen on 127.0.0.1 port 65536"),
        ({"key": "a key that is text"}, "key must be bytes"),
        ({"lease_s": 0}, "lease_s"),
        ({"lease_s": None}, "lease_s"),
        ({"timeout_s": math.nan}, "timeout_s"),
        ({"timeout_s": "10"}, "timeout_s"),
        ({"on_progress": threading.Event()}, "on_progress must be a function"),
    ],
)
def test_a_transceiver_that_is_refused_leaves_nothing_behind(pair, options, words):
    threads, num_fds = set(threading.enumerate()), psutil.Process().num_fds()
    with pytest.raises((ValueError, TypeError, KVFerryError), match=words):
        Transceiver(**{"memory": pair[0].memory, "model_id": "model"} | options)
    eventually(lambda: threads >= set(threading.enumerate()))
    eventually(lambda: psutil.Process().num_fds() <= num_fds)


def test_a_model_id_from_an_array_serves_as_well_as_plain_text(rank, pair):
    hand_off([pair[0]], [rank(model_id=np.str_("model"))], 16)


def test_a_transceiver_has_no_copies(pair):
    tx = pair[0].tx
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="cannot be pickled or deep-copied"):
            duplicate(tx)
    with pytest.warns(RuntimeWarning, match="the same object"):
        assert copy.copy(tx) is tx


CALLS = {
    "issue": ["prompt"],
    "offer": ["ticket"],
    "publish": ["handoff", "pages", "num_tokens", "after", "payload"],
    "expect": ["ticket", "prompt"],
    "receive": ["handoff", "pages", "start", "after"],
    "cancel": ["handoff"],
    "decline": ["ticket"],
    "meet": ["endpoint"],
}
ODD_ARGUMENTS = ODD_VALUES | st.lists(ODD_VALUES, max_size=2) | ODD_VALUES.map(Prompt)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("method", "name"), [(v, name) for v in CALLS for name in CALLS[v]])
@settings(
    max_examples=12,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(odd=ODD_ARGUMENTS)
def test_a_call_with_any_odd_argument_is_refused_or_harmless(pair, method, name, odd):
    source, receiver = pair
    ticket, offer = source.offer(16, written=0)
    intake, start = receiver.expect(ticket, 16), 0
    side, handoff = (source, offer) if method in ("offer", "publish") else (receiver, intake)
    source.write(source.sequences[offer][0], 16)
    right = {"handoff": handoff, "pages": side.sequences[handoff][0], "num_tokens": 16, "start": 0}
    right |= {"ticket": ticket, "prompt": prompt(16)}
    is_refused, is_call_done = True, False
    with ExitStack() as stack:
        stack.callback(lambda: [each.reset() for each in pair])
        with suppress(*REFUSALS):
            getattr(side.tx, method)(
                **{each: right.get(each) for each in CALLS[method]} | {name: odd}
            )
            is_refused, is_call_done = False, method == "receive"
        if not is_refused and (name == "pages" or (method, name) == ("expect", "prompt")):
            receiver.cancel(intake)  # they were other pages, or another prompt
            receiver.outcome(intake)
            source.outcome(offer)
            return
        source.publish(offer, 16)
        if not is_call_done:
            receiver.receive(intake)
        elif name == "start":
            start = int(odd)
        assert is_received(receiver, intake, start)
        assert isinstance(source.outcome(offer), Receipt)
