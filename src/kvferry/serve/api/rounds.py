"""Work that any number of clients may ask for at once, such as a status or a scrape."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

_T = TypeVar("_T")


class Rounds(Generic[_T]):
    """Runs `work` one round at a time. All who ask during a round share the next one.

    So a crowd costs two rounds, and no answer is older than its question.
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
