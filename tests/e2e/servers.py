"""Real kvferry processes for tests, and a client's view of them."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import httpx
import msgspec
import psutil
import pytest

from kvferry.serve.api import Status
from kvferry.transport.key import derive_token, load_key
from tests.forks import preloading
from tests.serve.clean import is_clean

_FORKS = preloading(
    __name__,
    "kvferry.cli",
    "kvferry.engine.model",
    "kvferry.serve.launch",
    "kvferry.serve.router.app",
    "kvferry.serve.worker",
    "llguidance.hf",
    "pydantic.type_adapter",  # Typer parses flags with it, where it is installed.
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
)
_HTTP = httpx.Client(
    timeout=120, trust_env=False, limits=httpx.Limits(max_connections=None, keepalive_expiry=0)
)
_READY_LINES = {"worker": "serves .* on", "router": "routing at", "serve": "Serving .* at"}


def eventually(condition, timeout_s=60, what=None):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"after {timeout_s} s: {what() if what else condition}"
        time.sleep(0.05)
    return value


def at_once(function, arguments):
    arguments = list(arguments)
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def is_running(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def greedy(prompt, max_tokens=8, **fields):
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return body | {"return_token_ids": True} | fields


def chunks_of(response):
    pending = b""
    for data in response.iter_bytes():
        *events, pending = (pending + data).split(b"\n\n")
        for event in events:
            if event.startswith(b"data: {"):
                yield json.loads(event.removeprefix(b"data: "))


def tokens_of(chunks):
    return [token for one in chunks for choice in one["choices"] for token in choice["token_ids"]]


def allow_files(count):
    """Raise this process's limit of open files, for a test that opens many connections."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        pytest.skip(f"the hard limit of open files is below {count}")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def send_unread(server, body):
    """Send a request on a connection of its own, whose small buffer soon holds the reply back."""
    data = json.dumps(body).encode()
    head = f"POST /v1/completions HTTP/1.1\r\nhost: test\r\ncontent-length: {len(data)}\r\n\r\n"
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(120)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(head.encode() + data)
    return connection


def reply_on(connection):
    reply = HTTPResponse(connection)
    reply.begin()
    return reply


def status_of(connection):
    with reply_on(connection) as reply:
        return reply.status


def hang_up(server, body, after_s):
    """Send a request, and leave after that long, or with None at its first token."""
    with send_unread(server, body | {"stream": True}) as connection:
        if after_s is None:
            assert connection.recv(12) == b"HTTP/1.1 200"
        else:
            time.sleep(after_s)


def slow_steps():
    """A worker's `prepare`, with which a long answer outlasts the test."""
    from kvferry.engine.model import ModelRunner

    launch = ModelRunner.launch
    ModelRunner.launch = lambda *arguments: time.sleep(0.05) or launch(*arguments)


def _run_forked(arguments, log, env, prepare):
    from kvferry.cli import main

    os.environ.update(env)
    with open(log, "ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    sys.argv = ["kvferry", *arguments]
    main()


class Server:
    """One run of the `kvferry` command."""

    def __init__(self, arguments, log, *, fork=True, env=None, prepare=None):
        self._command = arguments[0]
        self._log = log
        log.touch()
        env = os.environ | (env or {})
        if fork:
            process = _FORKS.Process(target=_run_forked, args=(arguments, log, env, prepare))
            process.start()
            self._poll = lambda: process.exitcode
        else:
            with log.open("ab") as file:
                command = [sys.executable, "-m", "kvferry", *arguments]
                process = subprocess.Popen(command, env=env, stdout=file, stderr=file)
            self._poll = process.poll
        self.pid = process.pid
        self._url = None

    @property
    def output(self):
        return self._log.read_text(errors="replace")

    @property
    def url(self):
        """Waits for the line that the command prints once it serves."""

        def announced():
            assert self._poll() is None, self.output
            return re.search(rf"{_READY_LINES[self._command]} (http://\S+)\s", self.output)

        self._url = self._url or eventually(announced, 240, lambda: self.output)[1]
        return self._url

    @property
    def port(self):
        return httpx.URL(self.url).port

    def signal(self, number):
        if self._poll() is None:
            os.kill(self.pid, number)

    def exit_code(self, timeout_s=120):
        eventually(lambda: self._poll() is not None, timeout_s, lambda: self.output)
        return self._poll()

    def kill(self):
        self.signal(signal.SIGKILL)
        self.exit_code()

    def get(self, path):
        return _HTTP.get(self.url + path)

    def post(self, body, path="/v1/completions", **options):
        return _HTTP.post(self.url + path, json=body, **options)

    def admin(self, path, body):
        token = derive_token(load_key(None), "admin")
        return self.post(body, path, headers={"authorization": f"Bearer {token}"})

    def stream(self, body, path="/v1/completions", **options):
        return _HTTP.stream("POST", self.url + path, json=body | {"stream": True}, **options)

    def tokens(self, prompt, max_tokens=8, **fields):
        response = self.post(greedy(prompt, max_tokens, **fields))
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def workers(self, role=None):
        workers = msgspec.json.decode(self.get("/status").content, type=Status).workers
        return [worker for worker in workers if role in (None, worker.role)]

    def status(self, role=None):
        (worker,) = self.workers(role)
        return worker

    def metric(self, name):
        found = re.search(rf"^{re.escape(name)} (\S+)$", self.get("/metrics").text, re.MULTILINE)
        return float(found[1]) if found else 0.0

    def wait_ready(self):
        eventually(lambda: all(one.ready for one in self.workers()), 120, self.workers)
        return self

    def wait_clean(self, timeout_s=20):
        """The default is shorter than a lease, so an expiry cannot pass for a release."""
        eventually(lambda: all(map(is_clean, self.workers())), timeout_s, self.workers)


class Servers(contextlib.ExitStack):
    """Starts commands, and kills what is left of them."""

    def __init__(self, folder, model):
        super().__init__()
        self._folder = folder
        self._model = model
        self._started = []

    def __exit__(self, *details):
        super().__exit__(*details)
        for server in self._started:
            last_lines = server.output.splitlines()[-50:]
            print(f"--- {server.pid}", *(line[:400] for line in last_lines), sep="\n")
            assert "Traceback" not in server.output

    def run(self, *arguments, **options):
        log = self._folder / f"{len(self._started)}.log"
        server = Server([str(argument) for argument in arguments], log, **options)
        self._started.append(server)
        self.callback(server.kill)
        return server

    def worker(self, role, *flags, model=None, **options):
        """Later flags win over these defaults."""
        defaults = ("--port", 0, "--device", "cpu", "--threads", 1, "--cache-tokens", 8192)
        model = model or self._model
        return self.run("worker", model, "--role", role, *defaults, *flags, **options)

    def router(self, prefill, decode, *flags):
        members = [f"--prefill={worker.url}" for worker in prefill]
        members += [f"--decode={worker.url}" for worker in decode]
        return self.run("router", "--port", 0, *members, *flags)

    def pair(self, *flags, routing=(), **options):
        """A ready router, its prefill worker and its decode worker."""
        prefill, decode = (self.worker(role, *flags, **options) for role in ("prefill", "decode"))
        return self.router([prefill], [decode], *routing).wait_ready(), prefill, decode
