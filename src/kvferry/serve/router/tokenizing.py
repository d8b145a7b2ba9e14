"""Gets the tokens of a text or a chat from a worker, because the router has no tokenizer."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvferry.serve.api import RequestLog, off_loop
from kvferry.serve.api.body import QUICK_BYTES
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.http_client import WorkerLost
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.prefixes import PromptSketch
from kvferry.serve.router.worker import CHECK_TIMEOUT_S, Worker, WorkerRefusal

_MAX_CALLS = 32
_BYTES_PER_S = 250_000
"""Sets a call's timeout, after which the router guesses. It is well below a tokenizer's speed."""
_SHORT_TOKENS = 256
_QUICK_TOKENS = 16_384
"""Hashing this many tokens takes about a millisecond. Longer prompts are hashed in a thread."""


class _Reply(Struct):
    tokens: list[int]


class RemoteTokenizer:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._num_calls: Counter[Worker] = Counter()
        # Large prompts have their own limit, so that they can never keep a short one waiting.
        self._small, self._large = asyncio.Semaphore(_MAX_CALLS), asyncio.Semaphore(_MAX_CALLS)

    async def with_tokens(self, job: Job) -> Job:
        """Return the job with its real tokens, or unchanged if they cannot be had."""
        if job.is_plain_text and self._is_worth_asking(job):
            # If the request is bad, the worker that later gets it will give the proper error.
            failures = contextlib.suppress(WorkerLost, WorkerRefusal, ValueError)
            with failures, RequestLog.current().stage("tokenize"):
                async with self._small if job.prompt_bytes <= QUICK_BYTES else self._large:
                    job = await self._ask(job)
        if (tokens := job.prompt.tokens) and job.prompt.num_tokens > _QUICK_TOKENS:
            trackers = [worker.prefixes for worker in self._fleet.workers]

            def prehash() -> None:
                for tracker in trackers:
                    tracker.prehash(tokens)

            await asyncio.to_thread(prehash)
        return job

    def _is_worth_asking(self, job: Job) -> bool:
        """False for a short prompt and a single idle worker: the tokens could change nothing."""
        workers = self._fleet.workers
        has_one_idle_worker = len(workers) == 1 and not workers[0].load.num_sequences
        return not (has_one_idle_worker and job.prompt.num_tokens < _SHORT_TOKENS)

    async def _ask(self, job: Job) -> Job:
        able = [one for one in self._fleet.workers if one.is_up and one.is_useful_tokenizer]
        if not able:
            return job
        worker = min(able, key=self._busyness)
        self._num_calls[worker] += 1
        try:
            data = await worker.read(
                "/tokenize",
                job.tokenize_body(),
                authorization=job.authorization,
                timeout_s=CHECK_TIMEOUT_S + job.prompt_bytes / _BYTES_PER_S,
                headers=RequestLog.current().headers(),
            )
        finally:
            self._num_calls -= Counter([worker])

        def read() -> PromptSketch:
            tokens = msgspec.json.decode(data, type=_Reply).tokens
            return PromptSketch.of_tokens(tokens, job.salt, job.model)

        prompt = await off_loop(len(data), read)
        return replace(job, prompt=prompt, tokenizer=worker.status.tokenizer)

    def _busyness(self, worker: Worker) -> tuple[Any, ...]:
        """A sort key. Prefill workers are preferred because they are not busy streaming tokens."""
        return self._num_calls[worker], worker.role != "prefill", worker.load.num_sequences
