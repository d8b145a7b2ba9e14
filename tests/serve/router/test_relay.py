import asyncio

import pytest

from kvferry.serve.api import DONE, event
from kvferry.serve.router.relay import whole_events

ROLE = event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
WORD = event({"choices": [{"delta": {"content": "café"}}]})


def regroup(data, piece_bytes):
    async def parts():
        for start in range(0, len(data), piece_bytes):
            yield data[start : start + piece_bytes]

    async def collect():
        return [part async for part in whole_events(parts(), delay_opening=True)]

    return asyncio.run(collect())


def test_the_role_is_held_back_until_there_is_output():
    assert regroup(b": ping\n\n" + ROLE + WORD + WORD + DONE, 1) == [
        b": ping\n\n" + ROLE + WORD,
        WORD,
        DONE,
    ]


@pytest.mark.parametrize("piece_bytes", [1, 7, 64, 10_000])
def test_no_byte_is_lost_and_no_event_is_cut(piece_bytes):
    parts = regroup(ROLE + WORD * 3 + DONE, piece_bytes)
    assert b"".join(parts) == ROLE + WORD * 3 + DONE
    assert all(part.endswith(b"\n\n") for part in parts)
