"""Gets the real tokens of a text or a conversation from a worker. The router has no tokenizer."""

import asyncio
import contextlib
from collections import Counter
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from kvferry.serve.api import RequestLog, off_loop
from kvferry.serve.api.body import QUICK_BYTES
from kvferry.serve.router.calls import WorkerLost
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.prefixes import Sketch
from kvferry.serve.router.worker import CHECK_TIMEOUT_S, Worker, WorkerRefusal

_MAX_CALLS = 32
_BYTES_PER_S = 250_000
"""Well below a tokenizer's speed. After a deadline at this rate, the router guesses."""
_SHORT_TOKENS = 256
_QUICK_TOKENS = 16_384
"""This many are hashed in about a millisecond."""


class _Reply(Struct):
    tokens: list[int]


class Tokenizing:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._num_calls: Counter[Worker] = Counter()
        # Large prompts queue apart, so that however many come, they keep no short one waiting.
        self._small, self._large = asyncio.Semaphore(_MAX_CALLS), asyncio.Semaphore(_MAX_CALLS)

    async def with_tokens(self, job: Job) -> Job:
        """The job with its real tokens. If they cannot be had, the job as it is, with its guess."""
        if job.is_plain_text and self._is_worth_asking(job):
            # A bad request is refused again, and with its own route's words, when it is sent on.
            failures = contextlib.suppress(WorkerLost, WorkerRefusal, ValueError)
            with failures, RequestLog.current().stage("tokenize"):
                async with self._small if job.prompt_bytes <= QUICK_BYTES else self._large:
                    job = await self._ask(job)
        if (tokens := job.prompt.tokens) and job.prompt.num_tokens > _QUICK_TOKENS:
            catalogs = [worker.load.prefixes.catalog for worker in self._fleet.workers]
            await asyncio.to_thread(lambda: [one.prepare(tokens) for one in catalogs if one])
        return job

    def _is_worth_asking(self, job: Job) -> bool:
        """A short prompt for a lone, idle worker has one way to go, whatever its tokens are."""
        workers = self._fleet.workers
        is_settled = len(workers) == 1 and not workers[0].load.num_sequences
        return not (is_settled and job.prompt.num_tokens < _SHORT_TOKENS)

    async def _ask(self, job: Job) -> Job:
        # vLLM admits whatever it is sent, so its tokens are of use only beside its events.
        able = [one for one in self._fleet.workers if one.is_up]
        able = [one for one in able if one.status.tokenizer or (one.is_foreign and one.events)]
        if not able:
            return job
        worker = min(able, key=self._busyness)
        self._num_calls[worker] += 1
        try:
            data = await worker.read(
                "/tokenize",
                job.for_tokenizer(),
                authorization=job.authorization,
                timeout_s=CHECK_TIMEOUT_S + job.prompt_bytes / _BYTES_PER_S,
                headers=RequestLog.current().headers(),
            )
        finally:
            self._num_calls -= Counter([worker])

        def read() -> Sketch:
            tokens = msgspec.json.decode(data, type=_Reply).tokens
            return Sketch.of_tokens(tokens, job.salt, job.model)

        prompt = await off_loop(len(data), read)
        return replace(job, prompt=prompt, tokenizer=worker.status.tokenizer)

    def _busyness(self, worker: Worker) -> tuple[Any, ...]:
        """A worker that streams no tokens has the most time for this."""
        return self._num_calls[worker], worker.role != "prefill", worker.load.num_sequences
