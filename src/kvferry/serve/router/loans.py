"""Loans: a worker that has a prompt's prefix cached hands it to the worker that computes the rest.

The router asks the lender for a ticket and puts it in the borrower's request. The borrower then
fetches the KV from the lender, as in any other hand-off.
"""

import asyncio
import contextlib
import logging
from typing import NamedTuple

import msgspec

from kvferry.serve.api.requests import LendRequest, LentPrefix, pack_tokens
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.http_client import WorkerLost
from kvferry.serve.router.policy import is_worth_a_loan
from kvferry.serve.router.prefixes import PromptSketch, TokenIds
from kvferry.serve.router.worker import Worker, WorkerRefusal

log = logging.getLogger(__name__)

# A lender can answer only between two of its steps. The router waits for about as long as the
# borrower would take to compute the tokens instead.
_WAIT_S, _WAIT_PER_TOKEN_S, _CPU_FACTOR, _LONGEST_WAIT_S = 0.05, 25e-6, 20, 5.0
_UNLISTED_TOKENS = 512
"""The router asks for this many tokens more than the lender's events show.

Events leave out a partly filled page, and lag behind the newest tokens.
"""
_MEET_AGAIN_S = 30.0


class Loan(NamedTuple):
    """A prefix that a worker could lend, according to its events."""

    lender: Worker
    num_tokens: int
    num_spared: int
    """How many of these tokens the borrower lacks, and so is spared from computing."""


class Loans:
    """Finds lenders, and gets tickets from them."""

    def __init__(self, fleet: Fleet, timeout_s: float) -> None:
        self._fleet = fleet
        self._timeout_s = timeout_s

    def find(self, borrower: Worker, prompt: PromptSketch) -> Loan | None:
        """The longest prefix that a peer has cached, if it is enough longer than the borrower's."""
        cached = {
            lender: lender.prefixes.cached_tokens(prompt)
            for lender in self._fleet.workers
            if borrower.can_borrow_from(lender)
        }
        if not cached:
            return None
        lender = max(
            cached, key=lambda one: (cached[one], one.role != "prefill", -one.load.num_tokens)
        )
        own = borrower.prefixes.cached_tokens(prompt)
        if not is_worth_a_loan(prompt.num_tokens, own, cached[lender]):
            return None
        if lender.status.endpoint not in borrower.lenders:
            self._start_meeting(borrower, lender)
        return Loan(lender, cached[lender], cached[lender] - own)

    async def borrow(self, loan: Loan, prompt: TokenIds) -> LentPrefix | None:
        """Get a ticket. Return None if the lender has lost the prefix, or answers too late.

        The call goes on after the wait has ended, so that a late ticket can still be declined.
        """
        answer: asyncio.Future[LentPrefix | None] = asyncio.get_running_loop().create_future()
        self._fleet.spawn(self._ask(loan, prompt, answer))
        wait_s = _WAIT_S + _WAIT_PER_TOKEN_S * loan.num_spared
        wait_s *= _CPU_FACTOR if loan.lender.status.device == "cpu" else 1
        try:
            await asyncio.wait([answer], timeout=min(wait_s, _LONGEST_WAIT_S))
        except asyncio.CancelledError:
            if not answer.cancel() and (prefix := answer.result()):
                self.decline(loan, prefix)
            raise
        return None if answer.cancel() else answer.result()

    def decline(self, loan: Loan, prefix: LentPrefix) -> None:
        """Have the lender unpin a prefix that nobody will fetch."""
        self._fleet.decline(loan.lender, {"ticket": prefix.ticket})

    async def _ask(
        self, loan: Loan, prompt: TokenIds, answer: asyncio.Future[LentPrefix | None]
    ) -> None:
        tokens = prompt.ids[: loan.num_tokens + _UNLISTED_TOKENS]
        prefix = None
        with contextlib.suppress(WorkerLost, WorkerRefusal, ValueError):
            body = LendRequest(pack_tokens(tokens), prompt.salt)
            data = await loan.lender.read_admin("/cache/lend", body, self._timeout_s)
            prefix = msgspec.json.decode(data, type=LentPrefix | None)
        if not answer.cancelled():
            answer.set_result(prefix)
        elif prefix:
            self.decline(loan, prefix)

    def _start_meeting(self, borrower: Worker, lender: Worker) -> None:
        """Have two workers meet. That is left until their first loan, as most pairs have none."""
        for gone in borrower.lenders.keys() - {one.status.endpoint for one in self._fleet.workers}:
            del borrower.lenders[gone]
        borrower.lenders[lender.status.endpoint] = True
        self._fleet.spawn(self._meet(borrower, lender))

    async def _meet(self, borrower: Worker, lender: Worker) -> None:
        lenders, endpoint = borrower.lenders, lender.status.endpoint
        try:
            await borrower.meet(endpoint)
        except (WorkerLost, WorkerRefusal) as error:
            reason = error.message if isinstance(error, WorkerRefusal) else error
            log.warning("%s cannot borrow KV from %s: %s", borrower.url, lender.url, reason)
            lenders[endpoint] = False
            await asyncio.sleep(_MEET_AGAIN_S)
            lenders.pop(endpoint, None)
