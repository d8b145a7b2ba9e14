"""Unequal buffers and recurrent state reach every rank byte for byte, or the peers refuse."""

import itertools
from contextlib import ExitStack, closing

import pytest
import torch

from kvferry.errors import KVFerryError
from kvferry.handoff import Cause, Failure, Payload, Prompt, Receipt
from kvferry.memory import Content, record_event
from tests.handoff.hybrid import KINDS, MIXER, ROLES, HybridRank, Kind, shards
from tests.handoff.ranks import GUARD, SMALL_PROBE_BYTES, is_received, prompt, ticket_for
from tests.handoff.test_layouts import hand_off
from tests.remote import Remote, eventually
from tests.transport.owner import BACKENDS

pytestmark = pytest.mark.usefixtures("small_probe")

STATE = 3
"""The number of the state group on a rank that has every layer."""


class RemoteRank(HybridRank):
    def __init__(self, **options):
        pytest.MonkeyPatch().setattr("kvferry.handoff.trial.PROBE_BYTES", SMALL_PROBE_BYTES)
        super().__init__(**options)


@pytest.fixture
def hybrid(device):
    with ExitStack() as stack:

        def make(remote=False, **options):
            options["device"] = str(device)
            return stack.enter_context(
                Remote(RemoteRank, **options) if remote else closing(HybridRank(**options))
            )

        yield make


def check_hand_offs(sources, receivers, cases):
    for num_tokens, start in cases:
        receipts = hand_off(sources, receivers, num_tokens, start)
        expected = [each.size_bytes(num_tokens, start) for each in receivers]
        assert [each.size_bytes for each in receipts] == expected
    return receipts


@pytest.mark.parametrize("transport", BACKENDS[:3])
@pytest.mark.parametrize("storage", ["pool", "fused"])
def test_every_buffer_crosses_between_processes_over_each_transport(hybrid, transport, storage):
    source = hybrid(remote=True, transport=transport, storage=storage)
    receivers = [hybrid(**each) for each in shards(2, transport=transport, tokens_per_page=12)]
    receipts = check_hand_offs([source], receivers, [(77, 0), (77, 41), (77, 77)])
    assert {each.transport for each in receipts} == {transport}


@pytest.mark.parametrize("transport", BACKENDS[:3])
def test_a_state_of_several_slices_arrives_whole(hybrid, transport, monkeypatch):
    monkeypatch.setattr("kvferry.handoff.receiver._MAX_SLICE_BYTES", 0)  # leaves the least, 4 MiB
    kinds = {"recurrent": Kind(8, 300, "float32", 301, is_state=True)}
    sides = ([hybrid(transport=transport, kinds=kinds, num_pages=2)] for _ in range(2))
    (receipt,) = check_hand_offs(*sides, [(20, 0)])
    assert receipt.size_bytes > 8 << 20


def test_sharded_and_replicated_buffers_between_any_two_tensor_parallel_sizes(hybrid):
    sources = [[hybrid(**each) for each in shards(width, storage="fused")] for width in (1, 2, 4)]
    receivers = [[hybrid(**each) for each in shards(width)] for width in (1, 2, 4)]
    for sides in itertools.product(sources, receivers):
        check_hand_offs(*sides, [(33, 5)])


def test_uneven_pipelines_with_stages_that_hold_only_state_or_none(hybrid):
    first = shards(2, [range(1), range(1, 3), range(3, 6)], storage="token-major")
    second = shards(1, [range(2), range(2, 5), range(5, 6)], tokens_per_page=7)
    sides = [[hybrid(**each) for each in side] for side in (first, second)]
    check_hand_offs(*sides, [(50, 0), (50, 50)])
    check_hand_offs(*reversed(sides), [(50, 23)])


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (("pool", 16), ("head-major", 24)),
        (("head-major", 32), ("token-major", 5)),
        (("token-major", 1), ("fused", 37)),
    ],
)
def test_state_is_sent_whole_whatever_the_pages_and_the_prefix_already_held(hybrid, theirs, ours):
    sides = ([hybrid(storage=s, tokens_per_page=n, num_pages=64)] for s, n in (theirs, ours))
    check_hand_offs(*sides, [(1, 0), (1, 1), (37, 0), (64, 32), (64, 37), (64, 63), (64, 64)])


def test_buffers_are_paired_by_role_whatever_their_order_and_grouping(hybrid):
    backwards = {layer: ROLES[layer][::-1] for layer in (0, 1, 2)}
    source, receiver = hybrid(), hybrid(roles=backwards)
    assert len(receiver.memory.layouts) > len(source.memory.layouts)
    check_hand_offs([source], [receiver], [(40, 3)])


def test_state_waits_for_the_last_chunk_and_may_change_pages_until_then(hybrid):
    source, receiver = hybrid(), hybrid(storage="fused")
    ticket, offer = source.offer(50, written=20)
    intake = receiver.fetch(ticket, 50)
    pages = source.sequences[offer][0]
    source.write(pages, 50, end=49)
    source.tx.publish(offer, [*pages[:STATE], []], 49, record_event(source.device))
    latent, last_page = receiver.buffers[2, "latent"], receiver.sequences[intake][0][1][3]
    eventually(lambda: latent.view(torch.int32)[last_page, 0, 0, 0] != GUARD)
    assert all((receiver.buffers[0, role].view(torch.int32) == GUARD).all() for role in MIXER)

    source.place(offer, [*pages[:STATE], [int(source.free[STATE].pop())]])
    source.publish(offer, 50, payload=Payload(7))
    assert is_received(receiver, intake)
    assert receiver.outcome(intake).payload == Payload(7)


def test_a_payload_that_follows_the_last_chunk_does_not_send_the_state_again(hybrid):
    source, receiver = hybrid(), hybrid()
    ticket, offer = source.offer(20)
    source.tx.publish(offer, source.sequences[offer][0], 20, payload=Payload(7))
    receipt = receiver.outcome(receiver.fetch(ticket, 20))
    assert (receipt.payload, receipt.size_bytes) == (Payload(7), receiver.size_bytes(20))


def test_state_that_has_run_past_the_ticket_is_not_published(hybrid):
    source, receiver = hybrid(), hybrid()
    ticket, offer = source.offer(20, written=0)
    intake = receiver.fetch(ticket, 20)
    with pytest.raises(ValueError, match="state after 21 tokens cannot be sent for a ticket of 20"):
        source.publish(offer, 21)
    source.publish(offer, 20)
    assert is_received(receiver, intake)


@pytest.mark.parametrize(
    "asked", [prompt(19), prompt(21), Prompt(range(20), contents=[Content(2, 9, b"an image")])]
)
def test_state_is_not_given_for_another_position_or_other_contents(hybrid, asked):
    source, receiver = hybrid(), hybrid()
    ticket, offer = source.offer(20)
    intake = receiver.tx.expect(ticket, asked)
    receiver.tx.receive(intake, receiver.allocate(len(asked.tokens)))
    assert receiver.outcome(intake).cause is Cause.BAD_TICKET
    assert not isinstance(source.outcome(offer), Receipt)
    assert receiver.written_bytes() == 0


def test_wrong_pages_for_state_are_refused_and_the_hand_off_goes_on(hybrid):
    source, receiver = hybrid(), hybrid()
    busy = receiver.fetch(source.offer(20, 1, written=0)[0], 20, 1)
    ticket, offer = source.offer(20, written=0)
    intake = receiver.expect(ticket, 20)
    ours, theirs = receiver.sequences[intake][0], source.sequences[offer][0]
    for wrong, message in [
        ([], "expected 4 list"),
        ([[]], "missing for the state of layer group 3"),
        ([[-1]], "missing for the state of layer group 3"),
        ([[0, 1]], "it has 1 page, not 2"),
    ]:
        with pytest.raises(ValueError, match=message):
            source.tx.publish(offer, theirs[:STATE] + wrong, 20)
        with pytest.raises(ValueError, match=message):
            receiver.tx.receive(intake, ours[:STATE] + wrong, 20)
    with pytest.raises(ValueError, match="not released"):
        receiver.tx.receive(intake, ours[:STATE] + receiver.sequences[busy][0][STATE:], 20)
    source.publish(offer, 20)
    receiver.receive(intake)
    assert is_received(receiver, intake)


def test_a_state_page_past_the_end_fails_the_hand_off(hybrid):
    source, receiver = hybrid(), hybrid(storage="fused")
    intake = receiver.expect(source.offer(20)[0], 20)
    receiver.tx.receive(intake, [*receiver.sequences[intake][0][:STATE], [16]])
    assert receiver.outcome(intake).cause is Cause.COPY_FAILED
    assert receiver.written_bytes() == 0


@pytest.mark.parametrize("transport", BACKENDS[:3])
def test_one_changed_bit_in_any_buffer_is_caught(hybrid, transport, device):
    source, receiver = (hybrid(transport=transport) for _ in range(2))
    for role, kind in KINDS.items():
        layer, group = (2, 1) if role in ROLES[2] else (3, STATE * kind.is_state)
        ticket, offer = source.offer(32)
        intake = receiver.expect(ticket, 32)
        eventually(lambda: receiver.is_granted(intake))  # noqa: B023
        page = source.sequences[offer][0][group][-1]
        source.buffers[layer, role].view(torch.int32)[page, -1, -1, -1] ^= 1
        if device.is_cuda:
            torch.cuda.synchronize()
        receiver.receive(intake, 32 if kind.is_state else 21)
        assert receiver.outcome(intake).cause is Cause.CORRUPT, role
        assert source.outcome(offer).cause is Cause.CORRUPT
        source.reset()
        receiver.reset()


def test_the_checksum_tells_apart_two_buffers_of_one_shape(hybrid, device):
    source, receiver = hybrid(), hybrid()
    intake = receiver.expect(source.offer(32)[0], 32)
    eventually(lambda: receiver.is_granted(intake))
    first, second = (source.buffers[1, role].view(torch.int32) for role in ("k_scales", "v_scales"))
    first[:], second[:] = second.clone(), first.clone()
    if device.is_cuda:
        torch.cuda.synchronize()
    receiver.receive(intake)
    assert receiver.outcome(intake).cause is Cause.CORRUPT


def changed(role, **fields):
    return {"kinds": {role: KINDS[role]._replace(**fields)}}


@pytest.mark.parametrize(
    ("ours", "named"),
    [
        (changed("v", head_dim=48), "head_dim of layer 1's v differs: 48 at the receiver, 32 at"),
        (changed("k", dtype="float8_e5m2"), "dtype of layer 1's k"),
        (changed("v_scales", dtype="bfloat16"), "dtype of layer 1's v_scales"),
        (changed("recurrent", num_rows=8), "num_rows of layer 0's recurrent"),
        (changed("recurrent", num_heads=4), "num_heads of layer 0's recurrent"),
        (changed("shift", is_state=False), "state of layer 0's shift"),
        ({"roles": {2: ["latent"]}}, "num_buffers of layer 2 differs: ['latent'] at the receiver"),
        ({"roles": {2: ["latent", "k"]}}, "roles of layer 2 differs: ['k', 'latent']"),
        ({"roles": {0: [], 5: []}}, "state of layer 0 differs: False at the receiver"),
    ],
)
def test_a_peer_with_other_buffers_is_refused_by_the_field(hybrid, ours, named):
    source, receiver = hybrid(), hybrid(**ours)
    with pytest.raises(KVFerryError) as refusal:
        receiver.meet(source.endpoint())
    assert named in str(refusal.value)
    failure = receiver.outcome(receiver.fetch(source.offer(20)[0], 20))
    assert (failure.cause, named in failure.detail) == (Cause.MISMATCH, True)
    assert receiver.written_bytes() == 0


@pytest.mark.parametrize(
    ("theirs", "ours", "detail"),
    [
        ({5: []}, {}, "no source rank holds head 0 of layer 5, for conv"),
        ({}, {5: []}, "state of layer 5 differs: False at the receiver, True at the source"),
    ],
)
def test_state_that_one_side_left_out_is_named_with_sharded_sources_too(
    hybrid, theirs, ours, detail
):
    sources, receiver = [hybrid(**each) for each in shards(2, roles=theirs)], hybrid(roles=ours)
    ticket = ticket_for(sources, 9)
    for source in sources:
        source.offer(9, ticket=ticket)
    assert receiver.outcome(receiver.fetch(ticket, 9)) == Failure(Cause.MISMATCH, detail)
