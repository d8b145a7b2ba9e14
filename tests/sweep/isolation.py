"""Judges each type in a forked process, so that a crash or a hang costs only that type."""

import multiprocessing
import tempfile
import time
from multiprocessing.connection import wait

from tests.sweep.verdicts import Verdict, judge

TIMEOUT_S = 120


def judge_apart(model_types, jobs):
    """Yield each type with its verdict as it is reached, with up to `jobs` under way."""
    waiting, running = list(reversed(model_types)), {}
    try:
        while waiting or running:
            while waiting and len(running) < jobs:
                trial = _Trial(waiting.pop())
                running[trial.answer] = trial
            ready = wait(list(running), timeout=1)
            for answer, trial in list(running.items()):
                if answer in ready or time.monotonic() > trial.deadline:
                    verdict = trial.verdict()
                    running.pop(answer).close()
                    yield trial.model_type, verdict
    finally:
        for trial in running.values():
            trial.close()


class _Trial:
    def __init__(self, model_type):
        context = multiprocessing.get_context("fork")
        self.model_type = model_type
        self.deadline = time.monotonic() + TIMEOUT_S
        self._folder = tempfile.TemporaryDirectory(prefix="kvferry-sweep-")
        self.answer, sender = context.Pipe(duplex=False)
        with sender:
            self._process = context.Process(
                target=lambda: sender.send(judge(model_type, self._folder.name))
            )
            self._process.start()

    def verdict(self):
        if not self.answer.poll():
            return Verdict("error", f"there was no verdict within {TIMEOUT_S} s")
        try:
            return self.answer.recv()
        except EOFError:
            self._process.join(5)
            return Verdict("error", f"its process ended with status {self._process.exitcode}")

    def close(self):
        self._process.kill()
        self._process.join()
        self.answer.close()
        self._folder.cleanup()
