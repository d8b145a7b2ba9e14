import asyncio
import time

from kvferry.serve.router.countdown import Countdown


def test_time_in_which_the_loop_was_held_up_does_not_count():
    async def main():
        zero = asyncio.Event()
        Countdown(0.5, zero.set)
        time.sleep(0.6)
        await asyncio.sleep(0.01)
        assert not zero.is_set()
        await asyncio.wait_for(zero.wait(), 30)

    asyncio.run(main())
