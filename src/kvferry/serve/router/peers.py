"""Has one worker lend the start of a prompt to the worker that is to compute the rest."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

import msgspec

from kvferry.serve.api.requests import LendRequest, LentPrefix, pack_tokens
from kvferry.serve.router.calls import WorkerLost
from kvferry.serve.router.policy import is_worth_a_loan
from kvferry.serve.router.prefixes import Sketch
from kvferry.serve.router.token_ids import TokenIds
from kvferry.serve.router.worker import Worker, WorkerRefusal

log = logging.getLogger(__name__)

# A holder answers between two steps. It is waited for about as long as computing would take.
_WAIT_S, _WAIT_PER_TOKEN_S, _CPU_FACTOR, _LONGEST_WAIT_S = 0.05, 25e-6, 20, 5.0
_UNLISTED_TOKENS = 512
"""A holder may have this much more than its events show: a partial page, or the latest tokens."""
_MEET_TIMEOUT_S, _MEET_AGAIN_S = 120.0, 30.0


class Loan(NamedTuple):
    """What a worker's events say that it could lend."""

    lender: Worker
    num_tokens: int
    num_spared: int
    """Of those, the tokens that the borrower lacks."""


class Peers:
    def __init__(
        self,
        workers: list[Worker],
        authorization: str,
        spawn: Callable[[Coroutine[Any, Any, None]], object],
        timeout_s: float,
    ) -> None:
        self._workers = workers
        self._authorization = authorization
        self._spawn = spawn
        self._timeout_s = timeout_s

    def best_loan(self, borrower: Worker, prompt: Sketch) -> Loan | None:
        """From the worker that holds most of a prompt, if that is usefully more."""
        held = {
            lender: lender.load.prefixes.held_tokens(prompt)
            for lender in self._workers
            if _can_lend(lender, borrower) and borrower.lenders.get(lender.status.endpoint, True)
        }
        if not held:
            return None
        lender = max(held, key=lambda one: (held[one], one.role != "prefill", -one.load.num_tokens))
        own = borrower.load.prefixes.held_tokens(prompt)
        if not is_worth_a_loan(prompt.num_tokens, own, held[lender]):
            return None
        if lender.status.endpoint not in borrower.lenders:
            self._introduce(borrower, lender)
        return Loan(lender, held[lender], held[lender] - own)

    async def borrow(self, loan: Loan, prompt: TokenIds) -> LentPrefix | None:
        """None if the lender no longer has the prefix, or does not say in time.

        The call outlives the wait, so that a ticket that comes too late can still be declined.
        """
        answer: asyncio.Future[LentPrefix | None] = asyncio.get_running_loop().create_future()
        self._spawn(self._ask(loan, prompt, answer))
        wait_s = _WAIT_S + _WAIT_PER_TOKEN_S * loan.num_spared
        wait_s *= _CPU_FACTOR if loan.lender.status.device == "cpu" else 1
        try:
            await asyncio.wait([answer], timeout=min(wait_s, _LONGEST_WAIT_S))
        except asyncio.CancelledError:
            if not answer.cancel() and (prefix := answer.result()):
                self.decline(loan.lender, prefix)
            raise
        return None if answer.cancel() else answer.result()

    def decline(self, lender: Worker, prefix: LentPrefix) -> None:
        """Free the pages of a loan that nobody will fetch. If this fails, the lease does it."""

        async def send() -> None:
            with contextlib.suppress(WorkerLost, WorkerRefusal):
                await self._admin(lender, "/handoffs/decline", {"ticket": prefix.ticket})

        self._spawn(send())

    def _introduce(self, borrower: Worker, lender: Worker) -> None:
        """At a pair's first loan, find out whether the two can meet. Most pairs never have one."""
        for gone in borrower.lenders.keys() - {one.status.endpoint for one in self._workers}:
            del borrower.lenders[gone]
        borrower.lenders[lender.status.endpoint] = True
        self._spawn(self._meet(borrower, lender))

    async def _meet(self, borrower: Worker, lender: Worker) -> None:
        lenders, endpoint = borrower.lenders, lender.status.endpoint
        try:
            await self._admin(borrower, "/peers/meet", {"endpoint": endpoint}, _MEET_TIMEOUT_S)
        except (WorkerLost, WorkerRefusal) as error:
            reason = error.message if isinstance(error, WorkerRefusal) else error
            log.warning("%s cannot borrow KV from %s: %s", borrower.url, lender.url, reason)
            lenders[endpoint] = False
            await asyncio.sleep(_MEET_AGAIN_S)
            lenders.pop(endpoint, None)

    async def _ask(
        self, loan: Loan, prompt: TokenIds, answer: asyncio.Future[LentPrefix | None]
    ) -> None:
        tokens = prompt.ids[: loan.num_tokens + _UNLISTED_TOKENS]
        prefix = None
        with contextlib.suppress(WorkerLost, WorkerRefusal, ValueError):
            body = LendRequest(pack_tokens(tokens), prompt.salt)
            data = await self._admin(loan.lender, "/cache/lend", body)
            prefix = msgspec.json.decode(data, type=LentPrefix | None)
        if not answer.cancelled():
            answer.set_result(prefix)
        elif prefix:
            self.decline(loan.lender, prefix)

    async def _admin(
        self, worker: Worker, path: str, body: object, timeout_s: float | None = None
    ) -> bytes:
        timeout_s = timeout_s or self._timeout_s
        return await worker.read(path, body, authorization=self._authorization, timeout_s=timeout_s)


def _can_lend(lender: Worker, borrower: Worker) -> bool:
    """A kvferry worker whose events reach the router has its key, and can lend and borrow."""
    pair = lender, borrower
    return (
        lender is not borrower
        and lender.handoff_protocol == borrower.handoff_protocol
        and all(one.is_up and not one.is_foreign and one.load.prefixes.catalog for one in pair)
    )
