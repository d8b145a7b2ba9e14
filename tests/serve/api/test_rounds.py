import asyncio

from kvferry.serve.api import Rounds


def test_those_who_ask_during_a_round_share_the_next_even_if_one_leaves():
    async def main():
        started, go, numbers = asyncio.Event(), asyncio.Event(), iter(range(9))

        async def work():
            number = next(numbers)
            started.set()
            await go.wait()
            return number

        rounds = Rounds(work)
        first = asyncio.create_task(rounds.next())
        await started.wait()
        leaver, *later = [asyncio.create_task(rounds.next()) for _ in range(4)]
        await asyncio.sleep(0)
        leaver.cancel()
        go.set()
        assert await asyncio.gather(first, *later) == [0, 1, 1, 1]
        assert await rounds.next() == 2

    asyncio.run(main())
