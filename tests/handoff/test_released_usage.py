"""Programs that were right on the first release. They use nothing that it lacked."""

import array
import math
import socket
from contextlib import ExitStack

import numpy as np
import pytest
import torch

from kvferry.handoff import Cause, Payload, Prompt, Receipt, issue_ticket
from kvferry.memory import NO_PAGE
from kvferry.transport import Address, load_key
from tests.handoff.ranks import Gate, is_received, prompt, ticket_for
from tests.handoff.test_layouts import hand_off, shard

pytestmark = [
    pytest.mark.usefixtures("small_probe"),
    pytest.mark.filterwarnings("error::RuntimeWarning"),
]

LISTS = {
    "tuple": tuple,
    "range": lambda numbers: range(numbers[0], numbers[-1] + 1),
    "array": lambda numbers: array.array("i", numbers),
    "uint8": lambda numbers: np.array(numbers, np.uint8),
    "big-endian": lambda numbers: np.array(numbers, ">i4"),
    "strided": lambda numbers: np.repeat(numbers, 2)[::-1][::2][::-1],
    "float": lambda numbers: np.array(numbers, float),
    "tensor": lambda numbers: torch.tensor(numbers, dtype=torch.int32),
    "scalars": lambda numbers: list(torch.tensor(numbers)),
}


@pytest.mark.parametrize("form", LISTS.values(), ids=LISTS)
def test_tokens_and_pages_may_be_any_kind_of_list(pair, form):
    source, receiver = pair
    ticket = source.tx.issue(Prompt(form(list(range(40)))))
    offer, intake = source.offer(40, ticket=ticket, written=0)[1], receiver.expect(ticket, 40)
    source.write([[4, 5, 6]], 40)
    source.tx.publish(offer, (form([4, 5, 6]),), torch.tensor(40))
    receiver.place(intake, [[1, 2, 3]])
    receiver.tx.receive(intake, iter([form([1, 2, 3])]), np.uint8(3))
    assert is_received(receiver, intake, 3)


@pytest.mark.parametrize("filler", [NO_PAGE, 0, 10**9])
def test_a_padded_page_table_serves_and_may_change_after_the_call(pair, filler):
    source, receiver = pair
    ticket, offer = source.offer(40, written=0)
    intake, gate = receiver.expect(ticket, 40), Gate()
    theirs, ours = torch.tensor([[0, 5, 6, filler, filler]]), np.array([[filler, 2, 3, filler]])
    source.write([[0, 5, 6]], 40)
    source.tx.publish(offer, theirs, 64, after=gate)
    receiver.tx.receive(intake, ours, 16, after=gate)
    theirs[:], ours[:] = 9, 9
    gate.open()
    receiver.place(intake, [[1, 2, 3]])
    assert is_received(receiver, intake, 16)


@pytest.mark.parametrize("publishes", [False, True])
def test_a_prompt_of_no_tokens(pair, publishes):
    source, receiver = pair
    offer = source.tx.offer(ticket := source.tx.issue(Prompt([])))
    if publishes:
        source.tx.publish(offer, [[]], 0, payload=Payload(4))
    receiver.tx.receive(intake := receiver.tx.expect(ticket, Prompt(())), [[]])
    receipt = receiver.outcome(intake)
    assert (receipt.num_tokens, receipt.payload) == (0, Payload(4) if publishes else None)
    assert source.outcome(offer).size_bytes == 0


def test_a_receiver_that_lacks_nothing_needs_no_pages(pair):
    source, receiver = pair
    ticket, offer = source.offer(40, payload=Payload(4))
    receiver.tx.receive(intake := receiver.expect(ticket, 40), [[]], 40)
    receipt = receiver.outcome(intake)
    assert (receipt.num_tokens, receipt.size_bytes, receipt.payload) == (0, 0, Payload(4))
    assert source.outcome(offer).num_tokens == 0


@pytest.mark.parametrize("calls", [[(0, 1), (40, None)], [(40, None), (40, 1)], [(9, 2), (40, 1)]])
def test_the_last_payload_before_receive_arrives(pair, calls):
    source, receiver = pair
    ticket, offer = source.offer(40, written=0)
    intake, pages = receiver.expect(ticket, 40), source.sequences[offer][0]
    source.write(pages, 40)
    for num_tokens, token in calls:
        source.tx.publish(offer, pages, num_tokens, payload=token and Payload(token))
    receiver.receive(intake)
    assert receiver.outcome(intake).payload == Payload(1)


def test_a_payload_that_follows_the_last_chunk_while_its_event_is_open_arrives(pair):
    source, receiver = pair
    ticket, offer = source.offer(40, after=(gate := Gate()))
    intake = receiver.fetch(ticket, 40)
    source.tx.publish(offer, source.sequences[offer][0], 40, payload=Payload(1))
    gate.open()
    assert receiver.outcome(intake).payload == Payload(1)


def test_one_set_of_pages_may_be_on_offer_many_times_and_a_kept_prefix_may_be_shared(pair):
    source, receiver = pair
    source.write(pages := [[4, 5, 6]], 40)
    intakes = []
    for number in range(3):
        ticket, offer = source.offer(40, written=0)
        source.tx.publish(offer, pages, 40)
        intakes.append(intake := receiver.expect(ticket, 40))
        receiver.place(intake, [[0, 10 + number, 20 + number]])
        receiver.receive(intake, 16 * bool(number))
    assert all(is_received(receiver, each) for each in intakes)


@pytest.mark.parametrize("transport", ["auto", "local", "tcp"])
def test_a_transceiver_may_hand_off_to_itself(rank, transport):
    alone = rank(transport=transport)
    ticket, offer = alone.offer(40)
    assert is_received(alone, alone.fetch(ticket, 40))
    assert alone.outcome(offer).transport == transport.replace("auto", "local")
    assert len(alone.tx.links()) == 2


def test_calls_for_a_hand_off_that_has_failed_do_nothing(pair):
    source, receiver = pair
    ticket, offer = source.offer(40, written=0)
    intake = receiver.expect(ticket, 40)
    source.cancel(offer)
    assert receiver.outcome(intake).cause is Cause.CANCELLED
    source.publish(offer, 40)
    receiver.receive(intake)
    receiver.cancel(intake)
    receiver.tx.decline(ticket)
    assert (receiver.written_bytes(), bool(receiver.tx.poll())) == (0, False)


def test_pages_may_be_named_again_as_soon_as_a_waiting_hand_off_is_cancelled(pair):
    source, receiver = pair
    first = receiver.fetch(source.offer(40, written=0)[0], 40)
    receiver.cancel(first)
    second = receiver.expect(source.offer(40)[0], 40)
    receiver.place(second, receiver.sequences[first][0])
    receiver.receive(second)
    assert is_received(receiver, second)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
@pytest.mark.parametrize("num_ranks", [1, 2])
def test_fixed_ports_are_used_and_are_free_again_after_close(rank, transport, num_ranks):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab"]
        port, data_port = (each.getsockname()[1] for each in held)
    receiver, address = rank(transport="tcp"), Address("127.0.0.1", port, "localhost", data_port)
    first, *others = shard(2, num_ranks, transport=transport)
    others = [rank(**each) for each in others]
    for _ in range(2):
        source = rank(address=address, **first)
        assert source.endpoint().startswith(f"localhost:{port}/")
        hand_off([source, *others], [receiver], 20)
        socket.create_connection(("127.0.0.1", data_port)).close()
        source.tx.close()


def test_a_scheduler_may_list_the_ranks_in_any_order_and_deadlines_may_be_endless(rank):
    options = {"lease_s": math.inf, "timeout_s": 10**6}
    sources, receivers = ([rank(**each) for each in shard(2, 2, **options)] for _ in "ab")
    hand_off(sources[::-1], receivers, 20)
    endpoints = tuple(each.endpoint() for each in sources)
    ticket = issue_ticket(bytearray(load_key()), "model", prompt(20), endpoints)
    intakes = [each.fetch(ticket, 20) for each in receivers]
    for source in sources:
        source.offer(20, ticket=ticket)
    assert all(map(is_received, receivers, intakes))


def test_ranks_may_meet_every_source_rank_and_close_as_soon_as_they_are_done(rank):
    sources, receivers = ([rank(**each) for each in shard(2, 2)] for _ in "ab")
    assert {r.meet(s.endpoint()).transport for r in receivers for s in sources} == {"local"}
    ticket = ticket_for(sources, 20)
    offers = [each.offer(20, ticket=ticket)[1] for each in sources]
    intakes = [each.fetch(ticket, 20) for each in receivers]
    for each, handoff in zip(sources + receivers, offers + intakes, strict=True):
        assert isinstance(each.outcome(handoff), Receipt)
        each.tx.close()
    assert all(each.holds(intake) for each, intake in zip(receivers, intakes, strict=True))
