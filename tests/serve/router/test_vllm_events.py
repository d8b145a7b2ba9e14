"""The router before stand-ins for vLLM that publish KV events, and lose some when told to."""

import asyncio
import contextlib
from array import array

import msgspec
import pytest

from kvferry.errors import KVFerryError
from kvferry.serve.router.prefixes import EventsAddress, Subscription, TokenIds, VllmCatalog
from tests.serve.router.held_worker import PATIENCE_S, until

zmq = pytest.importorskip("zmq")
zmq_asyncio = pytest.importorskip("zmq.asyncio")

SIZE = 4
PROMPT = list(range(100, 141))


def stored(first, end, **fields):
    """Blocks `[first, end)` of the prompt. The fields are in the order of vLLM's arrays."""
    return {
        "type": "BlockStored",
        "block_hashes": list(range(first + 1, end + 1)),
        "parent_block_hash": first or None,
        "token_ids": PROMPT[first * SIZE : end * SIZE],
        "block_size": SIZE,
        "lora_id": None,
        "medium": "GPU",
    } | fields


def removed(block, **fields):
    return {"type": "BlockRemoved", "block_hashes": [block + 1], "medium": "GPU"} | fields


def batch(*events):
    return msgspec.msgpack.encode([0.5, events, 0])


def held_blocks(catalog, salt=None, model=None):
    return catalog.cached_tokens(TokenIds(array("I", PROMPT), salt, model)) // SIZE


def catalog_of(*events):
    catalog = VllmCatalog()
    catalog.apply(batch(*events))
    return catalog


@pytest.mark.parametrize("encode", [dict, lambda one: list(one.values())], ids=["maps", "arrays"])
def test_a_prefix_is_held_up_to_a_block_that_is_in_no_medium(encode):
    offloaded = stored(2, 3, token_ids=[], medium="CPU")
    events = stored(0, 4), stored(4, 8), offloaded, removed(2), removed(6)
    catalog = catalog_of(*map(encode, events))
    assert held_blocks(catalog) == 6
    catalog.apply(batch(encode({"type": "AllBlocksCleared"})))
    assert held_blocks(catalog) == 0


def test_salts_and_adapters_keep_blocks_apart():
    salted = catalog_of(stored(0, 2, extra_keys=[["pepper"], None]))
    assert (held_blocks(salted, "pepper"), held_blocks(salted)) == (2, 0)
    adapted = catalog_of(stored(0, 2, lora_name="pirate", extra_keys=[["pirate"], ["pirate"]]))
    assert (held_blocks(adapted, model="pirate"), held_blocks(adapted, model="base")) == (2, 0)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ({"kv_cache_spec_kind": "sliding_window", "kv_cache_spec_sliding_window": 9}, 4),
        ({"kv_cache_spec_kind": "mamba"}, 6),
        ({"kv_cache_spec_kind": "chunked_local_attention"}, 0),
    ],
)
def test_a_prefix_is_held_only_where_every_group_can_resume(kind, expected):
    sparse = stored(0, 8, block_hashes=[3, 4, 6], group_idx=0, **kind)
    full = stored(0, 8, group_idx=1, kv_cache_spec_kind="full_attention")
    assert held_blocks(catalog_of(sparse, full)) == expected


class Publisher:
    def __init__(self, context):
        self.batches = []
        self.events, self.replays = context.socket(zmq.XPUB), context.socket(zmq.ROUTER)
        for socket in (self.events, self.replays):
            socket.bind("tcp://127.0.0.1:*")

    async def publish(self, payload, is_lost=False):
        if not is_lost:
            await self.events.send_multipart([b"", len(self.batches).to_bytes(8), payload])
        self.batches.append(payload)

    async def answer_replays(self):
        while True:
            client, _, first = await self.replays.recv_multipart()
            for number, payload in list(enumerate(self.batches))[int.from_bytes(first) :]:
                await self.replays.send_multipart([client, b"", b"", number.to_bytes(8), payload])
            await self.replays.send_multipart([client, b"", b"", b"\xff" * 8, b""])


@contextlib.asynccontextmanager
async def subscribed(*, can_replay, history=()):
    context = zmq_asyncio.Context()
    publisher, catalog = Publisher(context), VllmCatalog()
    publisher.batches += history
    sockets = (publisher.events, publisher.replays)[: 1 + can_replay]
    address = EventsAddress.parse(",".join(one.last_endpoint.decode() for one in sockets))
    works = Subscription(address, catalog).run(), publisher.answer_replays()
    tasks = [asyncio.create_task(work) for work in works]
    try:
        async with asyncio.timeout(PATIENCE_S):
            await publisher.events.recv()  # This is the subscription.
            yield publisher, catalog
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        context.destroy(linger=0)


def test_batches_from_before_the_subscription_and_in_a_gap_are_replayed():
    async def main():
        async with subscribed(can_replay=True, history=[batch(stored(0, 2))]) as (server, catalog):
            await until(lambda: held_blocks(catalog) == 2)
            await server.publish(batch(stored(2, 4)), is_lost=True)
            await server.publish(batch(stored(4, 6)))
            await until(lambda: held_blocks(catalog) == 6)
            assert catalog.is_complete

    asyncio.run(main())


@pytest.mark.parametrize("is_lost", [True, False], ids=["lost", "unreadable"])
def test_nothing_is_relied_on_after_a_batch_is_missed_until_a_restart(is_lost):
    async def main():
        async with subscribed(can_replay=False) as (server, catalog):
            await server.publish(batch(stored(0, 4)))
            await until(lambda: held_blocks(catalog) == 4)
            await server.publish(b"\xc1", is_lost)
            await server.publish(batch(stored(4, 6)))
            await until(lambda: not catalog.is_complete)
            assert held_blocks(catalog) == 0
            server.batches.clear()
            await server.publish(batch(stored(0, 1)))
            await until(lambda: catalog.is_complete)
            assert held_blocks(catalog) == 1

    asyncio.run(main())


@pytest.mark.parametrize("text", ["5557", "tcp://*:5557", "tcp://127.0.0.1", "ipc://a,ipc://b,"])
def test_an_address_that_cannot_be_dialled_is_refused(text):
    with pytest.raises(KVFerryError, match="write it like"):
        EventsAddress.parse(text)
