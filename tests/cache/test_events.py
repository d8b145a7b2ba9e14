import msgspec
import pytest

from kvferry.cache import Cleared, EventPublisher, PageMoved, PageRemoved, PageStored, Tier
from kvferry.errors import KVFerryError
from kvferry.memory import Content
from tests.cache.contents import group, make_manager, page_bytes, prompt, serve


def churn(on_events):
    """Two pages are stored, move down, and one is dropped; then all are cleared."""
    manager = make_manager(pages=2, host_size_bytes=page_bytes(), on_events=on_events)
    serve(manager, prompt(1, 8), salt="tenant", adapter="lora", contents=[Content(5, 7, b"\xab")])
    serve(manager, prompt(2, 7))
    manager.clear()
    manager.poll()
    manager.poll()


def test_events_follow_whole_pages_through_the_tiers():
    batches = []
    churn(batches.append)
    ((first, second, moved, removed, third, cleared),) = batches
    assert first == PageStored(0, first.hash, None, tuple(prompt(1, 4)), "tenant", "lora")
    assert (second.parent, len(second.hash)) == (first.hash, 32)
    assert moved == PageMoved(0, first.hash, Tier.DEVICE, Tier.HOST, 4)
    assert removed == PageRemoved(0, second.hash, Tier.DEVICE)
    assert (third.tokens, cleared) == (tuple(prompt(2, 4)), Cleared())


def test_events_are_published_in_vllms_format():
    zmq = pytest.importorskip("zmq")
    with (
        EventPublisher("tcp://127.0.0.1:*", topic="kv", groups=[group()]) as publisher,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
    ):
        subscriber.subscribe(b"")
        subscriber.connect(publisher.endpoint)
        numbers = []
        while not subscriber.poll(50):  # A subscription takes a moment to arrive.
            churn(publisher)
        churn(publisher)
        for _ in range(2):
            topic, number, payload = subscriber.recv_multipart()
            numbers.append(int.from_bytes(number, "big"))
    assert (topic, len(number), numbers[1] - numbers[0]) == (b"kv", 8, 1)
    _, (stored, offloaded, removed, _, cleared), rank = msgspec.msgpack.decode(payload)
    hashes = stored["block_hashes"]
    assert stored == {
        "type": "BlockStored",
        "block_hashes": hashes,
        "parent_block_hash": None,
        "token_ids": prompt(1, 8),
        "block_size": 4,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": "lora",
        "extra_keys": [["lora", "tenant"], ["lora", "ab"]],
        "group_idx": 0,
        "kv_cache_spec_kind": "full_attention",
    }
    assert (offloaded["block_hashes"], offloaded["medium"]) == (hashes[:1], "CPU")
    assert removed == {
        "type": "BlockRemoved",
        "block_hashes": hashes,
        "medium": "GPU",
        "group_idx": 0,
    }
    assert (cleared, rank) == ({"type": "AllBlocksCleared"}, 0)


def test_a_busy_or_malformed_endpoint_is_named():
    pytest.importorskip("zmq")
    with EventPublisher("tcp://127.0.0.1:*") as first:
        for endpoint in (first.endpoint, "5557"):
            with pytest.raises(KVFerryError, match=endpoint):
                EventPublisher(endpoint)
