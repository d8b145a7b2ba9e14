"""Keeps a worker's catalog up to date for as long as the worker is up."""

import asyncio
import contextlib
import logging

from kvferry.errors import KVFerryError
from kvferry.serve.api.changes import read_changes
from kvferry.serve.router.calls import WorkerLost
from kvferry.serve.router.catalog import Catalog
from kvferry.serve.router.vllm_catalog import VllmCatalog
from kvferry.serve.router.vllm_events import EventsAddress, Subscription
from kvferry.serve.router.worker import Worker, WorkerRefusal

log = logging.getLogger(__name__)

_RECONNECT_S = 0.5


def has_events(worker: Worker) -> bool:
    """Releases of kvferry that have no `/cache/watch` report no layer groups."""
    return bool(worker.events if worker.is_foreign else worker.status.groups)


async def follow(worker: Worker, authorization: str) -> None:
    """Until it is cancelled, or the worker refuses. Without a catalog, the router guesses."""
    try:
        if worker.is_foreign and worker.events:
            await _subscribe(worker, worker.events)
        while True:
            with contextlib.suppress(WorkerLost):
                await _watch(worker, authorization)
            await asyncio.sleep(_RECONNECT_S)
    except (WorkerRefusal, KVFerryError, ValueError, IndexError) as error:
        reason = error.message if isinstance(error, WorkerRefusal) else error
        log.warning("guessing what %s has cached, as its events failed: %s", worker.url, reason)


async def _subscribe(worker: Worker, address: EventsAddress) -> None:
    with worker.load.prefixes.following(catalog := VllmCatalog()):
        await Subscription(address, catalog).run()


async def _watch(worker: Worker, authorization: str) -> None:
    catalog = Catalog(worker.status.groups, worker.status.tokens_per_page)
    with worker.call("/cache/watch", {}, authorization=authorization) as call:
        await worker.require_success(call)
        with worker.load.prefixes.following(catalog):
            async for change in read_changes(call):
                catalog.apply(change)
