"""Who waits in the router, for how long, and who may pass."""

import asyncio

import pytest

from kvferry.serve.api import DONE
from tests.serve.router.held_worker import (
    COMPLETIONS,
    HeldWorker,
    client_before,
    num_waiting,
    request_of,
    send,
    until,
)


async def statuses(*replies):
    return {reply.status_code for reply in await asyncio.gather(*replies)}


@pytest.mark.parametrize(
    ("num_tokens", "n"), [(900, 1), (10, 8), (10, 128)], ids=["pages", "slots", "beyond-all-slots"]
)
def test_small_prompts_pass_a_large_one_and_cannot_starve_it(num_tokens, n):
    async def main():
        worker = HeldWorker()
        async with client_before(worker) as client:
            old = await send(client, worker, "old", 500)
            large = await send(client, worker, "large", num_tokens, n=n)
            small = await send(client, worker, "small", 400)
            assert (worker.arrivals, await num_waiting(client)) == (["old", "small"], 1)

            worker.end("old")  # The large one still does not fit beside the small one.
            await until(lambda: "large" in worker.arrivals)
            worker.end("large", "small")
            assert await statuses(old, large, small) == {200}

    asyncio.run(main())


def test_only_one_overtaken_prompt_at_a_time_waits_on_a_worker():
    async def main():
        worker = HeldWorker()
        async with client_before(worker) as client:
            sizes = {"old": 500, "first": 900, "second": 900, "small": 400}
            replies = [await send(client, worker, *one) for one in sizes.items()]
            worker.end("old")
            await until(lambda: "first" in worker.arrivals)
            assert await num_waiting(client) == 1

            worker.end("small")
            await replies[-1]
            assert await num_waiting(client) == 1, "the first has its room now"
            worker.end("first", "second")
            assert await statuses(*replies) == {200}
            assert worker.arrivals == ["old", "small", "first", "second"]

    asyncio.run(main())


def test_a_client_that_leaves_the_queue_never_reaches_a_worker():
    async def main():
        worker = HeldWorker(slots=1)
        async with client_before(worker) as client:
            running, left = [await send(client, worker, name, 10) for name in ("running", "left")]
            left.cancel()
            while await num_waiting(client):
                pass
            worker.end("running")
            assert await statuses(running, client.post(COMPLETIONS, json=request_of(10))) == {200}
            assert worker.arrivals == ["running", None]

    asyncio.run(main())


def test_a_stream_that_is_not_read_gives_up_its_room_and_loses_nothing():
    async def main():
        worker = HeldWorker(slots=1)
        worker.text = lambda body: "a" * 2**16  # 500 of these overflow every socket's buffers.
        async with client_before(worker) as client:
            body = request_of(10, max_tokens=500, stream=True)
            async with client.stream("POST", COMPLETIONS, json=body) as unread:
                assert await statuses(client.post(COMPLETIONS, json=request_of(10))) == {200}
                assert (await client.get("/status")).json()["router"]["requests"] == 1
                data = await unread.aread()
        assert (data.count(b'"text"'), data.endswith(DONE)) == (500, True)

    asyncio.run(main())


def test_an_admitted_request_waits_out_a_workers_full_queue():
    async def main():
        worker = HeldWorker()
        worker.num_refusals_left = 5
        async with client_before(worker) as client:
            assert await statuses(client.post(COMPLETIONS, json=request_of(10))) == {200}
            assert "kvferry_router_retries_total 0.0" in (await client.get("/metrics")).text
        assert worker.num_refusals_left == 0

    asyncio.run(main())
