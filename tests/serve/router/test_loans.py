"""What the router tells kvferry workers about loans and hand-offs, shown with stand-ins."""

import asyncio
import contextlib

import pytest
from aiohttp import web

from kvferry.cache.chain import HashChain
from kvferry.serve.api import ApiError, IndexSlots, Status, WorkerStatus, json_response, make_app
from kvferry.serve.api.changes import Change, ChangeKind, encode_change, shorten
from kvferry.serve.api.status import GroupShape
from tests.serve.router.harness import answering, client_of
from tests.serve.router.held_worker import COMPLETIONS, PATIENCE_S, until

SIZE = 16
CACHED = list(range(320))
REQUEST = {"prompt": [*CACHED, 1, 2, 3], "max_tokens": 1}
LENT = {"ticket": "lent", "num_tokens": len(CACHED)}


class StandIn:
    """Reports `cached` in its events, and records the `kv_transfer_params` that it gets."""

    def __init__(self, role, cached=(), lends=None, refuses=False):
        self.params, self.declined = [], []
        self._role, self._cached, self._refuses = role, cached, refuses
        self.app = make_app()
        self.app.router.add_get("/status", self._status)
        for path, handler in {
            COMPLETIONS: self._complete,
            "/cache/watch": self._watch,
            "/cache/lend": answering(lends),
            "/handoffs/decline": self._decline,
            "/handoffs/wait": answering({}),
            "/peers/meet": answering({}),
        }.items():
            self.app.router.add_post(path, handler)

    async def _status(self, request):
        status = WorkerStatus(
            role=self._role,
            url="",
            pid=1,
            ready=True,
            device="cpu",
            endpoint=self._role,
            source=self._role,
            groups=[GroupShape()],
            tokens_per_page=SIZE,
            index_slots=IndexSlots(total=8),
            capacity_tokens=1000,
            max_request_tokens=1000,
        )
        return json_response(Status([status]))

    async def _watch(self, request):
        chain = HashChain(None, None, ())
        chain.tokens.extend(self._cached)
        chain.advance(SIZE)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(encode_change(Change(ChangeKind.STORED, 0, shorten(chain.hashes[1:]))))
        await asyncio.Event().wait()

    async def _complete(self, request):
        self.params.append((await request.json()).get("kv_transfer_params"))
        if self._refuses:
            raise ApiError(400, "no")
        return json_response({"choices": [], "kv_transfer_params": {"source": self._role}})

    async def _decline(self, request):
        self.declined.append(await request.json())
        return json_response({})


@contextlib.asynccontextmanager
async def client_of_pair(prefill, decode, **settings):
    async with (
        asyncio.timeout(PATIENCE_S),
        client_of([prefill], [decode], api_key=None, **settings) as client,
    ):
        for _ in range(2):  # The first events come just after the stream's headers.
            while "guesses" in (await client.get("/status")).text:
                await asyncio.sleep(0.01)
        yield client


def test_a_short_continuation_goes_only_to_the_decode_worker_that_has_its_prefix():
    async def main():
        prefill, decode = StandIn("prefill"), StandIn("decode", CACHED)
        async with client_of_pair(prefill, decode) as client:
            assert (await client.post(COMPLETIONS, json=REQUEST)).status_code == 200
        assert (prefill.params, decode.params) == ([], [None])

    asyncio.run(main())


@pytest.mark.parametrize("lends", [LENT, None], ids=["lent", "missed"])
def test_prefill_borrows_from_decode_and_both_are_called_with_one_label(lends):
    async def main():
        prefill, decode = StandIn("prefill"), StandIn("decode", CACHED, lends)
        async with client_of_pair(prefill, decode, local_prefill_tokens=0) as client:
            assert (await client.post(COMPLETIONS, json=REQUEST)).status_code == 200
        (sent,), (received,) = prefill.params, decode.params
        assert (sent.get("prefix"), sent["generation_first"]) == (lends, True)
        assert (received["source"], received["label"]) == ("prefill", sent["label"])

    asyncio.run(main())


def test_a_refused_request_declines_its_loan_and_its_handoff():
    async def main():
        prefill, decode = StandIn("prefill"), StandIn("decode", CACHED, LENT, refuses=True)
        async with client_of_pair(prefill, decode, local_prefill_tokens=0) as client:
            assert (await client.post(COMPLETIONS, json=REQUEST)).status_code == 400
            await until(lambda: prefill.declined and decode.declined)
        assert prefill.declined == [{"label": prefill.params[0]["label"]}]
        assert decode.declined == [{"ticket": "lent"}]

    asyncio.run(main())
