import asyncio

from tests.serve.router.held_worker import HeldWorker, client_before


def test_a_crowd_that_asks_for_the_status_does_not_become_a_crowd_on_the_worker():
    async def main():
        worker = HeldWorker()
        async with client_before(worker) as client:
            before = worker.num_checks
            replies = await asyncio.gather(*(client.get("/status") for _ in range(80)))
            assert all(reply.json()["workers"][0]["ready"] for reply in replies)
            assert worker.num_checks - before < 40

    asyncio.run(main())
