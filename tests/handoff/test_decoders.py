"""Damaged tickets and endpoints are refused."""

import base64
from collections import Counter

import pytest

from kvferry.handoff import Cause, Prompt, issue_ticket
from kvferry.handoff.outcome import HandoffError
from kvferry.handoff.ticket import Endpoint, Ticket
from kvferry.transport.key import sign
from tests.fuzz import damaged

KEY = b"sixteen bytes key"
ENDPOINT = "[::1]:4242/" + "ab" * 16


def seal(body):
    return base64.urlsafe_b64encode(body + sign(KEY, "ticket", body)).decode()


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
