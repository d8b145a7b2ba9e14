import asyncio

from kvferry.serve.api import listen, make_app, serving, url_of
from kvferry.serve.config import WorkerConfig
from kvferry.serve.launch import launch
from tests.serve.router.harness import answering


class Flaky:
    """Its second start fails."""

    role = "both"

    def __init__(self, url):
        self.deaths, self.is_back = asyncio.Queue(), asyncio.Event()
        self._url, self._starts = url, 0

    async def start(self):
        self._starts += 1
        if self._starts == 2:
            raise OSError("too many open files")
        if self._starts == 3:
            self.is_back.set()
        return self._url

    async def wait(self):
        return await self.deaths.get()

    async def stop(self):
        pass


def test_a_restart_that_fails_is_logged_and_tried_again(caplog):
    async def main():
        app, listener = make_app(), listen("127.0.0.1", 0)
        app.router.add_get("/health", answering({}))
        worker = Flaky(url_of(listener))

        async def place():
            return [worker]

        async with serving(app, listener), launch(place, WorkerConfig(model="m"), lambda _: None):
            worker.deaths.put_nowait("it died")
            await asyncio.wait_for(worker.is_back.wait(), 10)

    asyncio.run(main())
    assert "too many open files'); starting another in 1 s" in caplog.text
