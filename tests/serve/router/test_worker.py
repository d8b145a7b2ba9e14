import asyncio
import json

import pytest

from kvferry.serve.api import IndexSlots, WorkerStatus
from kvferry.serve.api.body import decode_body
from kvferry.serve.router.formats import CHAT, COMPLETIONS
from kvferry.serve.router.http_client import WorkerLost
from kvferry.serve.router.jobs import split_request
from kvferry.serve.router.worker import Worker


def closed_worker(**status):
    worker = Worker("decode", "http://127.0.0.1:0", 0, "token")
    worker.http.close()
    worker.update(WorkerStatus(role="decode", url=worker.url, pid=1, **status))
    return worker


def test_a_call_to_a_worker_that_has_left_is_lost():
    with pytest.raises(WorkerLost, match="has left"):
        asyncio.run(closed_worker().read("/handoffs/decline", {"label": "a"}))


def test_a_worker_that_reports_no_handoff_protocol_speaks_the_first():
    assert closed_worker().handoff_protocol == 1
    assert closed_worker(handoff_protocol=2).handoff_protocol == 2


@pytest.mark.parametrize(
    ("shape", "cost"),
    [
        ({}, 1000),
        ({"windows": {100: 1}}, 100),
        ({"windows": {100: 0.5}}, 550),
        ({"state_tokens": 300}, 1300),
    ],
)
def test_a_job_takes_room_for_its_state_and_none_for_what_a_window_hides(shape, cost):
    worker = closed_worker(capacity_tokens=2000, index_slots=IndexSlots(total=8), **shape)
    body = decode_body(json.dumps({"prompt": [1] * 990, "max_tokens": 10}).encode())
    (job,) = split_request(COMPLETIONS, body, None)
    worker.load.num_sequences, worker.load.num_tokens = 1, 2000 - cost
    assert worker.has_room(job)
    worker.load.num_tokens += 1
    assert not worker.has_room(job)


def test_no_number_of_choices_overflows_the_load():
    body = decode_body(json.dumps({"messages": [], "n": 10**400}).encode())
    (job,) = split_request(CHAT, body, None)
    assert float(job.expected_tokens) < 1e6
    assert job.decode_body(None)["n"] == body.raw["n"], "the worker refuses it, by its own limit"
