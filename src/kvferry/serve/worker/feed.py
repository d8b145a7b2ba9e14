"""Streams the cache's journal to each router that watches this worker."""

import asyncio
import contextlib
from collections.abc import Iterator

from aiohttp import web

from kvferry.cache.journal import Entries, Entry
from kvferry.serve.api.changes import Change, ChangeKind, encode_change, shorten
from kvferry.serve.worker.loading import Parts

# While requests run, changes are gathered for this long, so that few writes compete with tokens.
_GATHER_S = 0.02
_IDLE_S = 0.25
_MAX_NAMES = 4096
"""The most page names in one write. More would block this event loop, and the router's."""
_STALL_S = 10.0
"""A router that reads nothing for this long is cut off, so that its changes cannot pile up."""


class CacheFeed:
    """Use this only on the event loop. The engine's thread only appends to each stream's queue."""

    def __init__(self) -> None:
        self._watchers: set[asyncio.Event] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def send(self, *, at_once: bool) -> None:
        """Have new changes sent within `_GATHER_S`, or with `at_once` before any pending reply.

        The router then knows that a sequence is cached before its client can send the next turn.
        """
        if at_once:
            for wakeup in self._watchers:
                wakeup.set()
        elif self._watchers and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_GATHER_S, self._end_gathering)

    async def close(self, app: web.Application) -> None:
        self._is_closed = True
        self.send(at_once=True)

    async def stream(self, request: web.Request, parts: Parts) -> web.StreamResponse:
        entries, wakeup = Entries(), asyncio.Event()
        response = web.StreamResponse(headers={"content-type": "application/octet-stream"})
        self._watchers.add(wakeup)
        try:
            await asyncio.wrap_future(
                parts.engine.with_cache(lambda _: parts.journal.open(entries))
            )
            await response.prepare(request)
            while not self._is_closed:
                wakeup.clear()
                for number, data in enumerate(take_changes(entries)):
                    if number:
                        await asyncio.sleep(0)
                    async with asyncio.timeout(_STALL_S):
                        await response.write(data)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_IDLE_S):
                        await wakeup.wait()
        except (ConnectionError, TimeoutError):
            if request.transport is not None:
                request.transport.abort()
        finally:
            self._watchers.discard(wakeup)
            parts.engine.with_cache(lambda _: parts.journal.close(entries))
        return response

    def _end_gathering(self) -> None:
        self._timer = None
        self.send(at_once=True)


def take_changes(entries: Entries) -> Iterator[bytes]:
    """Empty `entries`, and yield their changes in as few writes as `_MAX_NAMES` allows."""
    frames, num_names = [], 0
    while entries:
        for change, count in _changes(entries.popleft()):
            frames.append(encode_change(change))
            num_names += count
            if num_names >= _MAX_NAMES:
                yield b"".join(frames)
                frames, num_names = [], 0
    if frames:
        yield b"".join(frames)


def _changes(entry: Entry | None) -> Iterator[tuple[Change, int]]:
    if entry is None:
        yield Change(ChangeKind.CLEARED), 0
        return
    kind = ChangeKind.STORED if entry.is_stored else ChangeKind.REMOVED
    for start in range(0, len(entry.hashes), _MAX_NAMES):
        part = slice(start, start + _MAX_NAMES)
        hashes, parents = entry.hashes[part], entry.parents[part]
        yield Change(kind, entry.group, shorten(hashes), shorten(parents)), len(hashes)
