"""Whatever a peer sends, a live transceiver survives, reports no wrong KV, and still serves."""

import itertools
import logging
import math
import random
import socket
import time
from contextlib import suppress

import msgspec
import pytest

from kvferry.handoff import Cause, Failure, Payload, Receipt, messages
from kvferry.handoff.network import DECODER
from kvferry.handoff.ticket import Endpoint, Ticket
from kvferry.transport import handshake, load_key
from kvferry.transport.key import sign
from kvferry.transport.link import LinkSocket
from tests.fuzz import damaged
from tests.handoff.ranks import ticket_for
from tests.handoff.test_layouts import hand_off, shard
from tests.remote import eventually

pytestmark = pytest.mark.usefixtures("small_probe")

NUMBERS = 0, 1, 3, 255, 1 << 20, 1 << 31, (1 << 60) - 1, (1 << 64) - 1, -1
STANDINGS = msgspec.msgpack.Decoder(messages.Standing)


def bent(value):
    """Copies of a message's plain form, each with one part changed and its type kept."""
    if isinstance(value, list | dict):
        yield type(value)()
        if isinstance(value, list):
            yield value + value
        for key in value if isinstance(value, dict) else range(len(value)):
            for other in bent(value[key]):
                copy = value.copy()
                copy[key] = other
                yield copy
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, int):
        yield from (min(value + 4, 1 << 63), value // 2, *NUMBERS)
    elif isinstance(value, float):
        yield from (0.0, 1e-300, math.inf, math.nan)
    elif isinstance(value, bytes):
        yield from (b"", value[:-1], value[:-8], value[8:] + value[:8], value + value)
        yield from (bytes(len(value)), b"\x7f" * len(value), b"\xff" * len(value))
    elif isinstance(value, str):
        yield from ("", "\0")


def variants(message, decoder):
    """Encodings of other messages that the decoder takes, and a few that it does not."""
    data = msgspec.msgpack.encode(message)
    taken, refused = [], []
    for each in map(msgspec.msgpack.encode, bent(msgspec.msgpack.decode(data))):
        with suppress(ValueError, msgspec.MsgspecError):
            decoder.decode(each)
            taken.append(each)
    for each in damaged(data, 30):
        try:
            decoder.decode(each)
        except (ValueError, RecursionError, msgspec.MsgspecError):
            refused.append(each)
        else:
            taken.append(each)
    return taken + refused[:2]


def ending(side, handoff):
    """A damaged message can leave a hand-off waiting for its lease, so it is soon cancelled."""
    deadline = time.monotonic() + 0.15
    while handoff not in side.poll().released and time.monotonic() < deadline:
        time.sleep(0.001)
    side.cancel(handoff)
    return side.outcome(handoff)


@pytest.fixture(autouse=True)
def _nothing_raises(caplog):
    """A handler that raises is logged, and may have left a hand-off half changed."""
    yield
    assert not [each.msg for each in caplog.get_records("call") if each.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("kind", "rounds"),
    [
        *((kind, 12) for kind in ("Abort", "Withdraw", "Decline", "Linked", "Commit")),
        *((kind, 40) for kind in ("Claim", "Grant", "Checksums", "Done", "Profile")),
    ],
)
def test_a_damaged_message_on_a_link(rank, monkeypatch, kind, rounds):
    # Between hosts every hand-off waits for its `Commit`, and `tcp` stands for that.
    options = {"transport": "tcp" if kind == "Commit" else "local", "windows": {1: 24}}
    source, receiver = rank(**options), rank(tokens_per_page=24, **options)
    send, rng, sent, outcomes = LinkSocket.send, random.Random(0), [], set()
    dial, endpoint = handshake.dial, Endpoint.parse(source.endpoint())

    async def dial_the_source(loop, place, *arguments, **options):
        """A damaged profile could name any address, and only this test's own may be dialled."""
        if (place.host, place.life) != (endpoint.host, endpoint.life):
            raise handshake.LinkError("that is not the source")
        return await dial(loop, place, *arguments, **options)

    def send_damaged(link, message, *arguments):
        if type(message).__name__ != kind or (kind == "Profile" and rng.random() < 0.3):
            send(link, message, *arguments)
            return
        choices = variants(message, DECODER)
        random.Random(0).shuffle(choices)
        sent.append(choices[len(sent) % len(choices)])
        send(link, msgspec.Raw(sent[-1]))
        if kind != "Profile":  # a second one would only end the link
            send(link, message)

    with monkeypatch.context() as patch:
        patch.setattr(LinkSocket, "send", send_damaged)
        patch.setattr(handshake, "dial", dial_the_source)
        for seed in range(rounds):
            if kind in ("Profile", "Linked"):
                receiver.hang_up()
            ticket, offer = source.offer(40, seed % 4, written=0)
            if kind != "Checksums":
                source.publish(offer, 40, payload=Payload(1, (2,)))
            intake = receiver.expect(ticket, 40, seed % 4)
            if kind == "Checksums":  # they travel apart only if the claim is there first
                eventually(lambda offer=offer: source.tx._source._by_handoff[offer].claims)
                source.publish(offer, 40)
            if kind in ("Abort", "Withdraw", "Decline"):
                eventually(lambda intake=intake: receiver.is_granted(intake, or_ended=True))
            if kind == "Abort":
                source.cancel(offer)
            elif kind == "Withdraw":
                receiver.cancel(intake)
            elif kind == "Decline":
                receiver.tx.decline(ticket)
            receiver.receive(intake, start=seed % 3 * 10)
            outcome = ending(receiver, intake)
            ending(source, offer)
            outcomes.add(type(outcome))
            if isinstance(outcome, Receipt):
                assert receiver.holds(intake, seed % 3 * 10)
                assert receiver.written_bytes() == outcome.size_bytes
            for each in (source, receiver):
                each.reset()
    assert len(sent) >= rounds // 2
    assert kind not in ("Grant", "Profile") or outcomes == {Receipt, Failure}
    assert kind != "Claim" or Failure in outcomes  # hardly any change to a claim is harmless
    receiver.hang_up()  # the link may still go by a damaged profile
    hand_off([source], [receiver], 40)


def datagram(to, body, key=None):
    return sign(key or load_key(), "standing", to.life + body) + body


def test_a_datagram_that_was_not_signed_for_this_rank_changes_nothing(rank):
    sources, receivers = ([rank(**each) for each in shard(2, 2)] for _ in "ab")
    ours, theirs = (Endpoint.parse(each.endpoint()) for each in sources)
    tickets = [ticket_for(sources, 40) for _ in "ab"]
    offers = [[each.offer(40, ticket=ticket)[1] for each in sources] for ticket in tickets]
    kept, marked = (
        msgspec.msgpack.encode(
            messages.Standing(
                Ticket.open(ticket, load_key()).id, theirs, failure=Failure(Cause.TIMEOUT, "mark")
            )
        )
        for ticket in tickets
    )
    signed = datagram(ours, kept)
    forged = [b"", kept, datagram(theirs, kept), datagram(ours, kept, b"another key"), bytes(60000)]
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for data in (*forged, *(set(damaged(signed, 60)) - {signed})):
            udp.sendto(data, (ours.host, ours.port))
            time.sleep(0.001)
        # Datagrams are read in order, so this one's effect shows that the others have been read.
        udp.sendto(datagram(ours, marked), (ours.host, ours.port))
    assert sources[0].outcome(offers[1][0]).detail == "mark"
    intakes = [each.fetch(tickets[0], 40) for each in receivers]
    for receiver, intake in zip(receivers, intakes, strict=True):
        assert isinstance(receiver.outcome(intake), Receipt)


def test_a_damaged_standing_with_a_good_signature(rank, monkeypatch):
    sources, receivers = ([rank(**each) for each in shard(2, 2)] for _ in "ab")
    hand_off(sources, receivers, 40)
    ours, theirs = (Endpoint.parse(each.endpoint()) for each in sources)
    # A damaged sender could be any address, so answers go only to this test's own ranks.
    tell = sources[0].tx._network.send_standing
    monkeypatch.setattr(
        sources[0].tx._network,
        "send_standing",
        lambda to, standing: to == theirs and tell(to, standing),
    )
    ranks, outcomes = frozenset([1]), set()
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        for number in itertools.count():
            ticket = ticket_for(sources, 40)
            standing = messages.Standing(
                Ticket.open(ticket, load_key()).id, theirs, 2, ranks, ranks, False, Payload(1)
            )
            if number == len(choices := variants(standing, STANDINGS)) or number > 200:
                break
            offers = [each.offer(40, ticket=ticket)[1] for each in sources]
            udp.sendto(datagram(ours, choices[number]), (ours.host, ours.port))
            intakes = [each.fetch(ticket, 40) for each in receivers]
            for each, handoff in zip(receivers + sources, intakes + offers, strict=True):
                outcomes.add(type(outcome := ending(each, handoff)))
                assert each in sources or isinstance(outcome, Failure) or each.holds(handoff)
                each.reset()
    assert outcomes == {Receipt, Failure}
    hand_off(sources, receivers, 40)
