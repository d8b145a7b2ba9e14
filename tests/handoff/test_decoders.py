"""Damaged tickets and control messages are refused, and never disturb a transceiver."""

import base64
from collections import Counter
from contextlib import suppress

import msgspec
import pytest

from kvferry.handoff import Cause, Prompt, issue_ticket, messages
from kvferry.handoff.outcome import HandoffError
from kvferry.handoff.ticket import Endpoint, Ticket
from kvferry.transport import load_key
from kvferry.transport.key import sign
from tests.fuzz import damaged
from tests.handoff.test_layouts import hand_off
from tests.remote import eventually

KEY = b"sixteen bytes key"
ENDPOINT = "[::1]:4242/" + "ab" * 16


def seal(body):
    return base64.urlsafe_b64encode(body + sign(KEY, "ticket", body)).decode()


def decoded(message, decoder, count=400):
    """What survives decoding, of many damaged copies of a message."""
    for data in damaged(msgspec.msgpack.encode(message), count):
        with suppress(ValueError, RecursionError, msgspec.MsgspecError):
            yield decoder.decode(data)


def test_no_damaged_ticket_opens():
    data = base64.urlsafe_b64decode(issue_ticket(KEY, "model", Prompt([1, 2]), [ENDPOINT]))
    for broken in set(damaged(data)) - {data}:
        with pytest.raises(HandoffError, match="damaged"):
            Ticket.open(base64.urlsafe_b64encode(broken).decode(), KEY)


def test_a_signed_ticket_that_is_malformed_or_newer_is_refused_by_name():
    body = base64.urlsafe_b64decode(issue_ticket(KEY, "model", Prompt([1, 2]), [ENDPOINT]))[:-32]
    assert str(Ticket.open(seal(body), KEY).sources[0]) == ENDPOINT
    with pytest.raises(HandoffError, match="unknown ticket version 2"):
        Ticket.open(seal(b"\x02" + body[1:]), KEY)
    outcomes = Counter()
    for broken in damaged(body):
        try:
            outcomes[type(Ticket.open(seal(broken), KEY))] += 1
        except HandoffError as error:
            outcomes[error.failure.cause] += 1
    assert set(outcomes) == {Ticket, Cause.BAD_TICKET}


@pytest.mark.parametrize(
    "text", ["", "host", "host:80", "host:0/" + "0" * 32, "h:1/zz", ":1/" + "0" * 32]
)
def test_what_is_no_endpoint_is_refused(text):
    with pytest.raises(ValueError, match="host:port/life"):
        Endpoint.parse(text)


class Sink:
    send = close = choose_transport = staticmethod(lambda *_: None)


def test_a_source_survives_whatever_decodes(rank):
    source = rank()
    logic, turn, heard = source.tx._source, source.tx._ledger, 0
    want = messages.Want(0, 3, (messages.Planes(0, bytes(8)),))
    pages = source.allocate(20)
    for model in (want, messages.Done(0, 9), messages.Claim(1, bytes(16), 0, 2)):
        for message in decoded(model, messages.TO_SOURCE):
            ticket, connection = source.tx.issue(Prompt(range(20))), Sink()
            source.tx.publish(offer := source.tx.offer(ticket), pages, 20)
            eventually(lambda: logic._by_handoff[offer].ready)
            with turn:
                logic.accepted(connection)
                logic.heard(connection, messages.Claim(0, Ticket.open(ticket, load_key()).id, 0, 1))
                logic.heard(connection, message)
                logic.lost(connection)
            source.outcome(offer)
            heard += 1
    assert heard > 50
    hand_off([source], [rank()], 20)


def test_a_receiver_survives_whatever_profile_decodes(rank, monkeypatch):
    receiver, refusals = rank(), 0
    logic = receiver.tx._receiver
    with monkeypatch.context() as patch:
        patch.setattr(receiver.tx._sockets, "dial", lambda endpoint: Sink())
        for message in decoded(receiver.tx._profile, messages.TO_RECEIVER, 3000):
            with receiver.tx._ledger:
                meeting = logic.meet(Endpoint.parse(ENDPOINT))
                logic.heard(*logic._connections, message)
                refusals += meeting.done()
                logic.close()
    assert refusals > 5
    hand_off([rank()], [receiver], 20)
