"""Shares one computation, such as a status or a metrics scrape, among concurrent callers."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Rounds(Generic[_T]):
    """Runs `work` once at a time. Callers that arrive while it runs share the next result.

    So any number of simultaneous callers cost at most two rounds, and no caller gets a result from
    a round that began before its call.
    """

    def __init__(self, work: Callable[[], Awaitable[_T]]) -> None:
        self._work = work
        self._running = asyncio.Lock()
        self._next: asyncio.Task[_T] | None = None

    async def next(self) -> _T:
        if self._next is None:
            self._next = asyncio.create_task(self._run())
        return await asyncio.shield(self._next)

    async def _run(self) -> _T:
        async with self._running:
            self._next = None
            return await self._work()
