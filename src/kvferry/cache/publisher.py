"""Cache events over ZeroMQ, in vLLM's format, for routers that index vLLM's caches."""

import time
from collections.abc import Iterable
from itertools import count
from typing import Any, Self

import msgspec

from kvferry.cache.config import Tier
from kvferry.cache.events import CacheEvent, Cleared, PageMoved, PageRemoved, PageStored
from kvferry.errors import KVFerryError, import_extra
from kvferry.memory import LayerGroup
from kvferry.memory.arguments import wrong_type
from kvferry.memory.lifetime import Lifetime, Unique

_MEDIA = {Tier.DEVICE: "GPU", Tier.HOST: "CPU", Tier.DISK: "STORAGE"}
_MAX_QUEUED_BATCHES = 10_000

_Message = dict[str, Any]


class EventPublisher(Unique):
    """Publishes a manager's events over ZeroMQ, in vLLM's format. Pass it as `on_events`.

    It binds a PUB socket at `endpoint`, such as `tcp://127.0.0.1:5557`, and never blocks. It needs
    the extra `events`, and raises `KVFerryError` if that is missing or the address cannot be bound.

    A message is three frames: `topic`, an 8-byte big-endian sequence number, and the msgpack of
    `[time, events, rank]`. A subscriber that falls far behind misses messages, and sees the gap in
    their numbers. Events carry prompts' token ids and salts: bind to a private address.

    Given the manager's `groups`, it adds the kind of layer to each stored page's event. llm-d needs
    that, because it indexes only the pages that it knows to have full attention.
    """

    def __init__(self, endpoint: str, topic: str = "", groups: Iterable[LayerGroup] = ()) -> None:
        for name, value in (("endpoint", endpoint), ("topic", topic)):
            if not isinstance(value, str):
                raise wrong_type(name, "a string", value)
        self._kinds = dict(enumerate(map(_kind, groups)))
        zmq = import_extra("zmq", "events")
        self._lifetime = Lifetime("event publisher")
        self._topic = topic.encode()
        self._numbers = count()
        self._context = zmq.Context()
        self._socket = self._context.socket(zmq.PUB)
        self._socket.sndhwm = _MAX_QUEUED_BATCHES
        self._socket.ipv6 = "[" in endpoint
        try:
            self._socket.bind(endpoint)
        except zmq.ZMQError as error:
            self.close()
            raise KVFerryError(
                f"cannot publish cache events on {endpoint!r}: {zmq.strerror(error.errno)}; "
                "give a free address such as tcp://127.0.0.1:5557"
            ) from error
        self.endpoint: str = self._socket.last_endpoint.decode()
        """The address that was bound, with the port filled in if it was `*`."""

    def __call__(self, events: list[CacheEvent]) -> None:
        self._lifetime.check()
        messages: list[_Message] = []
        for event in events:
            for message in _translate(event):
                if not (messages and _merge(messages[-1], message)):
                    messages.append(message)
                    if message["type"] == "BlockStored":
                        message.update(self._kinds.get(message["group_idx"], {}))
        payload = msgspec.msgpack.encode([time.time(), messages, 0])
        self._socket.send_multipart([self._topic, next(self._numbers).to_bytes(8, "big"), payload])

    def close(self) -> None:
        """Close the socket. Idempotent, and in a forked child it does nothing."""
        if self._lifetime.is_open:
            self._lifetime.is_closed = True
            self._context.destroy(linger=100)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _kind(group: LayerGroup) -> _Message:
    if not isinstance(group, LayerGroup):
        raise wrong_type("each of groups", "a LayerGroup", group)
    if group.window:
        return {
            "kv_cache_spec_kind": "sliding_window",
            "kv_cache_spec_sliding_window": group.window,
        }
    return {"kv_cache_spec_kind": "mamba" if group.state else "full_attention"}


def _translate(event: CacheEvent) -> list[_Message]:
    match event:
        case PageStored():
            salt = event.salt if event.parent is None else None
            # A lone surrogate is legal in JSON, and so in a request, but not in msgpack.
            names = (str(key) for key in (event.adapter, salt) if key)
            keys = [name.encode(errors="replace").decode() for name in names]
            digests = [content.digest.hex() for content in event.contents]
            message = _stored(event.group, event.hash, Tier.DEVICE, len(event.tokens))
            message.update(
                parent_block_hash=event.parent and _short(event.parent),
                token_ids=list(event.tokens),
                lora_name=keys[0] if event.adapter else None,
                extra_keys=[keys + digests or None],
            )
            return [message]
        case PageMoved():
            # vLLM has no event for a move. Its own offloading sends a second BlockStored for the
            # same hash, without tokens.
            return [
                _stored(event.group, event.hash, event.target, event.num_tokens),
                _removed(event.group, event.hash, event.source),
            ]
        case PageRemoved():
            return [_removed(event.group, event.hash, event.tier)]
        case Cleared():
            return [{"type": "AllBlocksCleared"}]
    raise wrong_type("each of events", "a CacheEvent", event)


def _stored(group: int, page_hash: bytes, tier: Tier, block_size: int) -> _Message:
    return {
        "type": "BlockStored",
        "block_hashes": [_short(page_hash)],
        "parent_block_hash": None,
        "token_ids": [],
        "block_size": block_size,
        "lora_id": None,
        "medium": _MEDIA[tier],
        "lora_name": None,
        "group_idx": group,
    }


def _removed(group: int, page_hash: bytes, tier: Tier) -> _Message:
    return {
        "type": "BlockRemoved",
        "block_hashes": [_short(page_hash)],
        "medium": _MEDIA[tier],
        "group_idx": group,
    }


def _short(page_hash: bytes) -> int:
    """vLLM publishes the low 64 bits of a hash."""
    return int.from_bytes(page_hash[-8:], "big")


def _merge(last: _Message, message: _Message) -> bool:
    """Fold `message` into `last` if it continues it, as vLLM lists many blocks in one event."""
    fields = "type", "medium", "group_idx", "block_size"
    if any(last.get(field) != message.get(field) for field in fields):
        return False
    if message["type"] == "BlockStored":
        if not last["token_ids"] or message["parent_block_hash"] != last["block_hashes"][-1]:
            return False
        last["token_ids"] += message["token_ids"]
        last["extra_keys"] += message["extra_keys"]
    if "block_hashes" in message:
        last["block_hashes"] += message["block_hashes"]
    return True
