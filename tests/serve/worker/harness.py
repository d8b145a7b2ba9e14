"""Real workers on loopback, as threads of the test's process so that it can add faults to them."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from unittest import mock

import httpx
import msgspec

from kvferry.serve.api import Status, listen, url_of
from kvferry.serve.config import WorkerConfig
from kvferry.serve.worker import loading, process
from kvferry.transport import load_key
from kvferry.transport.key import derive_token
from tests.serve.clean import is_clean

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "ignore_eos": True, "return_token_ids": True, "max_tokens": 8}
# Far below the leases that tests use to show that no lease had to expire.
PATIENCE_S = 30

_DEFAULTS = {"device": "cpu", "dtype": "float32", "cache_tokens": 4096, "lease_s": 120}
_HTTP = httpx.Client(timeout=2 * PATIENCE_S, trust_env=False)


def prompt_of(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


def wait_until(condition, describe=lambda: "the condition"):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline, f"timed out: {describe()}"
        time.sleep(0.01)


def _wake(parts):
    """An idle engine would otherwise take up to a quarter of a second to notice a shutdown."""
    parts.engine.with_cache(lambda _: None)


class RunningWorker:
    def __init__(self, url, parts, shutdown, ended):
        self.url, self.parts, self.shutdown, self.ended = url, parts, shutdown, ended

    def get(self, path):
        return _HTTP.get(self.url + path)

    def post(self, body, path=COMPLETIONS, **options):
        return _HTTP.post(self.url + path, json=body, **options)

    def stream(self, body, path=COMPLETIONS):
        return _HTTP.stream("POST", self.url + path, json=body | {"stream": True})

    @contextmanager
    def abandoned(self, body):
        """Send a request, and hang up when the block ends."""
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request("POST", COMPLETIONS, json.dumps(body))
            yield

    def admin(self, path, **body):
        token = derive_token(load_key(None), "admin")
        return self.post(body, path, headers={"authorization": f"Bearer {token}"})

    def prefill(self, body, path=COMPLETIONS, **params):
        """Do a proxy's first step, and return the request that it would send to decode."""
        asked = {"do_remote_decode": True, "remote_host": None} | params
        reply = self.post(body | {"stream": False, "kv_transfer_params": asked}, path)
        assert reply.status_code == 200, reply.text
        return body | {"kv_transfer_params": reply.json()["kv_transfer_params"]}

    def tokens(self, body):
        reply = self.post(body)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["token_ids"]

    @property
    def status(self):
        return msgspec.json.decode(self.get("/status").content, type=Status).workers[0]

    def drain(self):
        self.shutdown.drain()
        _wake(self.parts)

    def wait_until_clean(self):
        wait_until(lambda: is_clean(self.status), lambda: self.status)

    @contextmanager
    def before_each_step(self, hook):
        engine = self.parts.engine
        run_step = engine._run_step

        def hooked(step):
            hook(step)
            return run_step(step)

        with mock.patch.object(engine, "_run_step", hooked):
            yield


@contextmanager
def running(model, role="both", **options):
    """Unless the test stopped it, the worker must end clean."""
    config = WorkerConfig(model=model, role=role, **_DEFAULTS | options)
    shutdown, ready, loaded = process.Shutdown(), threading.Event(), []

    @contextmanager
    def load(*arguments):
        with loading.load(*arguments) as parts:
            loaded.append(parts)
            yield parts

    with listen("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as thread:
        url = url_of(listener)
        with mock.patch.object(process, "load", load):
            ended = thread.submit(process.serve_worker, config, listener, shutdown, ready.set)
            ended.add_done_callback(lambda _: ready.set())
            ready.wait()
        try:
            if ended.done():
                ended.result()
            worker = RunningWorker(url, loaded[0], shutdown, ended)
            yield worker
            if not shutdown.at_once and shutdown.draining_since_s is None:
                worker.wait_until_clean()
        finally:
            shutdown.stop()
            if loaded:
                _wake(loaded[0])
        ended.result()


def events_of(reply):
    *events, done = [line.removeprefix("data: ") for line in reply.text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(each) for each in events]
