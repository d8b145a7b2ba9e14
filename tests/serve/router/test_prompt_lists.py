"""A list of prompts takes memory for its own size, and not for that times its length."""

import asyncio
import json
import tracemalloc

from tests.serve.router.held_worker import COMPLETIONS, HeldWorker, client_before

MIB = 2**20


def list_of(num_prompts, **fields):
    return {"prompt": [[number] for number in range(num_prompts)], "max_tokens": 1} | fields


def post_for_peak(worker, body, write):
    """The most that the router, the stand-in and the client have allocated at once."""

    async def main():
        async with client_before(worker) as client:
            tracemalloc.start()
            try:
                async with client.stream("POST", COMPLETIONS, json=body) as reply:
                    assert reply.status_code == 200
                    async for data in reply.aiter_bytes():
                        write(data)
                return tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()

    return asyncio.run(main())


def test_a_shared_field_is_not_held_once_for_each_prompt():
    worker, reply = HeldWorker(slots=256), bytearray()
    peak_bytes = post_for_peak(worker, list_of(64, note="x" * 4 * MIB), reply.extend)
    assert len(json.loads(reply)["choices"]) == 64
    assert peak_bytes < 128 * MIB


def test_a_large_joined_reply_is_whole_and_in_order_without_being_held(tmp_path):
    def text_of(number):
        return f"{number:04}" * (MIB // 8)

    worker = HeldWorker(slots=6)
    worker.text = lambda body: text_of(*body["prompt"])
    with open(tmp_path / "reply", "w+b") as file:
        peak_bytes = post_for_peak(worker, list_of(100, n=3), file.write)
        file.seek(0)
        reply = json.load(file)
    assert [choice["index"] for choice in reply["choices"]] == list(range(300))
    assert all(one["text"] == text_of(one["index"] // 3) for one in reply["choices"])
    assert reply["usage"] == {"total_tokens": 100}
    assert peak_bytes < 100 * MIB, "the reply has 150 MiB"


def test_a_list_longer_than_the_queue_is_served_once_it_is_let_in():
    async def main():
        async with client_before(HeldWorker(slots=2), max_queue=4) as client:
            return await client.post(COMPLETIONS, json=list_of(40))

    assert len(asyncio.run(main()).json()["choices"]) == 40
