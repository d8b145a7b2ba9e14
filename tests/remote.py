"""An object that lives in a process of its own, for tests that need a real peer."""

import os
import signal
import time
import traceback

import psutil

from tests.forks import preloading

_context = preloading(
    __name__, "hypothesis", "kvferry.handoff", "kvferry.memory.host_kernels", "pytest", "torch"
)


class Remote:
    """`Remote(cls, *args).method(...)` runs in the other process, and returns or raises here."""

    def __init__(self, cls, *args, **kwargs):
        self._pipe, theirs = _context.Pipe()
        job = (theirs, dict(os.environ), cls, args, kwargs)
        self.process = _context.Process(target=_serve, args=job, daemon=True)
        self.process.start()
        theirs.close()
        self.result()

    def __getattr__(self, method):
        def call(*args, **kwargs):
            self.start(method, *args, **kwargs)
            return self.result()

        return call

    def start(self, method, *args, **kwargs):
        self._pipe.send((method, args, kwargs))

    def result(self):
        error, value = self._pipe.recv()
        if error:
            raise RuntimeError(f"in the other process:\n{error}")
        return value

    def signal(self, number):
        os.kill(self.process.pid, number)
        if number == signal.SIGSTOP:
            eventually(lambda: psutil.Process(self.process.pid).status() == psutil.STATUS_STOPPED)

    def kill(self):
        if not self._pipe.closed:
            self.process.kill()
            self.process.join()
            self.process.close()
            self._pipe.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def _serve(pipe, environment, cls, args, kwargs):
    os.environ.update(environment)
    target = method = None
    try:
        while True:
            try:
                if target is None:
                    target, value = cls(*args, **kwargs), None
                else:
                    value = getattr(target, method)(*args, **kwargs)
                pipe.send((None, value))
            except Exception:
                pipe.send((traceback.format_exc(), None))
            method, args, kwargs = pipe.recv()
    except EOFError:
        os._exit(0)


def eventually(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value
