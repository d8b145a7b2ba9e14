"""The router counts a text's real tokens, and spares workers from counting them again."""

import asyncio
import base64
from array import array

import pytest

from kvferry.serve.api import ApiError, json_response
from tests.serve.router.harness import client_of
from tests.serve.router.held_worker import COMPLETIONS, HeldWorker, client_before, send

DIGITS = "7" * 1200


class TokenizingWorker(HeldWorker):
    """Each byte is a token, where the router's guess is a token for every four."""

    def __init__(self, tokenizer="bytes", fails=False):
        super().__init__(capacity_tokens=2000, tokenizer=tokenizer)
        self.texts, self.params, self._fails = [], [], fails
        self.text = lambda body: self.params.append(body.get("kv_transfer_params")) or "a"
        self.app.router.add_post("/tokenize", self._tokenize)

    async def _tokenize(self, request):
        self.texts.append(text := (await request.json()).get("prompt"))
        if self._fails:
            raise ApiError(500, "no")
        return json_response({"tokens": list(text.encode())})


@pytest.mark.parametrize(
    ("options", "admitted"),
    [
        ({}, ["first"]),
        ({"fails": True}, ["first", "second"]),
        ({"tokenizer": None}, ["first", "second"]),
    ],
    ids=["counted", "failed", "old-release"],
)
def test_a_text_takes_room_for_its_real_tokens_or_else_for_a_guess(options, admitted):
    async def main():
        worker = TokenizingWorker(**options)
        async with client_before(worker) as client:
            names = "first", "second"
            replies = [await send(client, worker, name, 1, prompt=DIGITS) for name in names]
            assert worker.arrivals == admitted
            worker.end(*names)
            assert {reply.status_code for reply in await asyncio.gather(*replies)} == {200}

    asyncio.run(main())


def test_tokens_are_passed_only_to_a_worker_with_the_same_tokenizer():
    async def main():
        same, other = TokenizingWorker(), TokenizingWorker("words")
        async with client_of([], [same, other], api_key=None) as client:
            for prompt in ("ab", "cd", [1, 2]):
                await client.post(COMPLETIONS, json={"prompt": prompt})
        packed = base64.b64encode(array("I", [97, 98])).decode()
        assert (same.texts, other.texts) == (["ab", "cd"], [])
        assert (same.params, other.params) == ([{"packed_prompt": packed}, None], [None])

    asyncio.run(main())
