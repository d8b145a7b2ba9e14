"""Every rank ends up with exactly its own KV, whatever the two sides' layouts, or refuses."""

import itertools

import pytest

from kvferry.errors import KVFerryError
from kvferry.handoff import Cause, Receipt, issue_ticket
from kvferry.transport import load_key
from tests.handoff.ranks import prompt
from tests.transport.owner import BACKENDS

TOKEN_BYTES = 4 * 2 * 2 * 8 * 4
STORAGES = ["pool", "head-major", "token-major"]


def shard(num_heads=2, tensor_parallel=1, stages=(range(4),), **options):
    """Options for each rank. With more ranks than heads, neighbours hold the same one."""
    per_rank = max(num_heads // tensor_parallel, 1)
    firsts = [index * num_heads // tensor_parallel for index in range(tensor_parallel)]
    shards = list(itertools.product(stages, firsts))
    return [
        {"layers": layers, "heads": range(first, first + per_rank), "rank": index}
        | {"num_ranks": len(shards), **options}
        for index, (layers, first) in enumerate(shards)
    ]


def hand_off(sources, receivers, num_tokens, start=0):
    """Returns the receivers' receipts, having checked what each of them now holds."""
    endpoints = [source.endpoint() for source in sources]
    ticket = issue_ticket(load_key(), "model", prompt(num_tokens), endpoints)
    offers = [source.offer(num_tokens, ticket=ticket)[1] for source in sources]
    intakes = [receiver.fetch(ticket, num_tokens, start=start) for receiver in receivers]
    receipts = [each.outcome(intake) for each, intake in zip(receivers, intakes, strict=True)]
    for receiver, intake, receipt in zip(receivers, intakes, receipts, strict=True):
        assert isinstance(receipt, Receipt), receipt
        assert receiver.holds(intake, start)
        assert receiver.written_bytes() == receipt.size_bytes
    sent = [source.outcome(offer) for source, offer in zip(sources, offers, strict=True)]
    assert sum(each.size_bytes for each in sent) == sum(each.size_bytes for each in receipts)
    for each in (*sources, *receivers):
        each.reset()
    return receipts


@pytest.mark.parametrize("transport", BACKENDS[:3])
@pytest.mark.parametrize("storage", ["pool", "token-major"])
def test_kv_crosses_between_processes_over_each_transport(rank, device, transport, storage):
    # Pages of 384,000 bytes straddle the chunks of both pools.
    options = {"transport": transport, "device": str(device), "head_dim": 300, "num_pages": 40}
    source = rank(remote=True, tokens_per_page=20, chunk_size=6 << 20, storage=storage, **options)
    receiver = rank(tokens_per_page=20, chunk_size=4 << 20, **options)
    for start in (0, 333):
        (receipt,) = hand_off([source], [receiver], 777, start)
        assert (receipt.num_tokens, receipt.transport) == (777 - start, transport)
        assert receipt.size_bytes == (777 - start) * 4 * 2 * 2 * 300 * 4
    if storage == "pool" or device.is_cuda:  # plain host memory depends on the right to trace
        assert "socket" not in receiver.tx.links()[0].reason


@pytest.mark.parametrize("num_heads", [1, 2, 8])
def test_any_two_tensor_parallel_sizes(rank, num_heads):
    sides = {size: [rank(**each) for each in shard(num_heads, size)] for size in (1, 2, 4)}
    others = {size: [rank(**each) for each in shard(num_heads, size)] for size in (1, 2, 4)}
    for sources, receivers in itertools.product(sides.values(), others.values()):
        receipts = hand_off(sources, receivers, 33)
        heads_each = max(num_heads // len(receivers), 1)
        assert {each.size_bytes for each in receipts} == {33 * heads_each * TOKEN_BYTES // 2}


def test_uneven_pipelines_with_a_process_for_each_rank(rank, device):
    options = {"remote": True, "device": str(device)}
    sources = shard(4, 2, [range(3), range(3, 5)], storage="token-major", **options)
    receivers = shard(4, 1, [range(1), range(1, 4), range(4, 5)], tokens_per_page=24, **options)
    hand_off([rank(**each) for each in sources], [rank(**each) for each in receivers], 97, 30)


def test_a_replicated_latent_is_sent_once_to_each_rank_and_the_load_is_shared(rank):
    sources, receivers = (
        [rank(**each) for each in shard(1, 2, num_buffers=1, head_dim=144)] for _ in range(2)
    )
    receipts = hand_off(sources, receivers, 40)
    assert [each.size_bytes for each in receipts] == [40 * 4 * 144 * 4] * 2
    for source in sources:
        assert [each.size_bytes for each in source.poll().sent.values()] == [40 * 4 * 144 * 4]


@pytest.mark.parametrize(("theirs", "ours"), list(itertools.product(STORAGES, STORAGES)))
def test_head_major_and_token_major_convert_even_when_their_shapes_look_alike(rank, theirs, ours):
    sources = [rank(**each) for each in shard(8, 2, storage=theirs, tokens_per_page=4)]
    hand_off(sources, [rank(heads=range(8), storage=ours, tokens_per_page=4)], 21)


@pytest.mark.parametrize(("theirs", "ours"), [(16, 32), (32, 16), (16, 24), (1, 7)])
def test_unequal_page_sizes(rank, theirs, ours):
    sides = [rank(tokens_per_page=theirs, num_pages=100)], [rank(tokens_per_page=ours)]
    for num_tokens, start in [(1, 0), (15, 0), (33, 0), (97, 0), (97, 48), (97, 50), (97, 97)]:
        (receipt,) = hand_off(*sides, num_tokens, start)
        assert receipt.size_bytes == (num_tokens - start) * TOKEN_BYTES


@pytest.mark.parametrize("sink_tokens", [0, 4])
def test_windowed_layers_move_only_the_window_and_its_sinks(rank, sink_tokens):
    options = {"windows": {1: 24, 2: 24}, "sink_tokens": sink_tokens}
    sides = [rank(tokens_per_page=8, **options)], [rank(storage="token-major", **options)]
    for num_tokens in range(22, 58, 3):
        (receipt,) = hand_off(*sides, num_tokens)
        windowed = min(num_tokens, 23 + sink_tokens)
        assert receipt.size_bytes == (num_tokens + windowed) * TOKEN_BYTES // 2


def test_opaque_pages_move_whole(rank):
    sides = ([rank(storage="head-major", opaque="packed")] for _ in range(2))
    source, receiver = (side[0] for side in sides)
    ticket, offer = source.offer(40, written=20)
    intake = receiver.expect(ticket, 40)
    with pytest.raises(ValueError, match="multiple of 16"):
        receiver.receive(intake, 5)
    receiver.receive(intake, 16)
    source.publish(offer, 40)
    assert receiver.outcome(intake).size_bytes == 32 * TOKEN_BYTES
    assert receiver.holds(intake, 16)


OPAQUE = {"storage": "head-major", "opaque": "packed"}


@pytest.mark.parametrize(
    ("theirs", "ours", "named"),
    [
        ({}, {"dtype": "float16"}, "dtype"),
        ({"dtype": "bfloat16"}, {"dtype": "float16"}, "dtype"),
        ({}, {"head_dim": 16}, "head_dim"),
        ({}, {"heads": range(1)}, "num_heads"),
        ({}, {"layers": range(3)}, "number of layers"),
        ({}, {"windows": {1: 8}}, "window"),
        ({}, {"num_buffers": 1}, "num_buffers"),
        ({}, {"model_id": "retrained"}, "model_id"),
        (OPAQUE, {}, "opaque"),
        (OPAQUE, OPAQUE | {"tokens_per_page": 32}, "tokens_per_page"),
    ],
)
def test_a_peer_with_other_kv_is_refused_by_the_field(rank, theirs, ours, named):
    source, receiver = rank(**theirs), rank(**ours)
    with pytest.raises(KVFerryError, match=named):
        receiver.tx.meet(source.endpoint())
    ticket, offer = source.offer(20)
    failure = receiver.outcome(receiver.fetch(ticket, 20))
    assert (failure.cause, named in failure.detail) == (Cause.MISMATCH, True)
    assert source.outcome(offer).cause in (Cause.MISMATCH, Cause.PEER_LOST)
    assert receiver.written_bytes() == 0


def test_heads_that_no_source_rank_holds_are_named(rank):
    sources = [rank(**each) for each in shard(2, 2)]
    receiver = rank(heads=range(4))
    ticket = issue_ticket(load_key(), "model", prompt(9), [each.endpoint() for each in sources])
    failure = receiver.outcome(receiver.fetch(ticket, 9))
    assert failure.detail == "no source rank holds head 2 of layer 0, for k"


@pytest.mark.parametrize("num_layers", [4, 16])
def test_scattered_pages_take_one_launch_however_many_layers(rank, num_layers, monkeypatch):
    from kvferry.memory.copier import Copier

    source, receiver = (
        rank(layers=range(num_layers), num_pages=256, tokens_per_page=2) for _ in "ab"
    )
    receiver.tx.meet(source.endpoint())
    launches, copy_span = [], Copier.copy_span
    monkeypatch.setattr(Copier, "copy_span", lambda *args: launches.append(1) or copy_span(*args))
    hand_off([source], [receiver], 512)
    assert len(launches) == 1
