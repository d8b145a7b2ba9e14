"""Chooses a job's workers: which one decodes, which computes the prompt, and which lends KV."""

from dataclasses import dataclass

from kvferry.serve.api import ApiError
from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.formats import OWN_TOKENIZER_PATHS
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.loans import Loan, Loans
from kvferry.serve.router.policy import Charge, Policy
from kvferry.serve.router.prefixes import PrefixTracker, PromptSketch
from kvferry.serve.router.stored_responses import find_owner
from kvferry.serve.router.worker import Fallback, Worker

_LOCAL_TOKENS = 256
"""By default a decode worker computes fewer tokens than this itself, which takes about one step."""
_MIN_CACHED_TOKENS = 64
"""A shorter match means little: unrelated prompts share the opening of a chat template."""
_SPARE_SEQUENCES = 4
"""A conversation stays on its worker until that has this many more sequences than the idlest."""


def no_worker_ready() -> ApiError:
    return ApiError(503, "no worker is ready: see /status", code="not_ready")


@dataclass(eq=False)
class Route:
    """The workers chosen for a job, and what the job has been charged to their loads."""

    job: Job
    decode: Worker
    number: int
    """The job's place in the order of arrival."""
    prefill: Worker | None = None
    """None if the decode worker computes the prompt."""
    fallback: Fallback | None = None
    """Set if the job should have had a prefill worker, but there is none."""
    loan: Loan | None = None
    """A prefix for the worker that computes the prompt to borrow."""
    needs_loan: bool = False
    """Whether the job skips the prefill worker only because its loan leaves little to compute."""

    def __post_init__(self) -> None:
        job = self.job
        self.cost = Charge(job.num_sequences, self.decode.cost(job) if job.generates else 0)
        """The room that the job takes on the decode worker."""
        self._charges: dict[Worker, Charge] = {}
        self._trackers: list[PrefixTracker] = []
        """The trackers that count the prompt as in flight."""

    def charge(self, worker: Worker, charge: Charge) -> None:
        self._charges[worker] = charge
        worker.load.add(charge)

    def charge_decode(self) -> None:
        self.charge(self.decode, self.cost)

    def release(self, worker: Worker | None) -> None:
        """Take the job off a worker's load, if it is on it."""
        if worker in self._charges:
            worker.load.remove(self._charges.pop(worker))

    def note_assignment(self, worker: Worker) -> None:
        """Remember that the policy has added the prompt to this worker's prefixes."""
        self._trackers.append(worker.prefixes)

    def close(self) -> None:
        """Release both workers. From now on, their events say how much of the prompt they kept."""
        self.release(self.prefill)
        self.release(self.decode)
        while self._trackers:
            self._trackers.pop().finish(self.job.prompt)


class Planner:
    def __init__(self, fleet: Fleet, loans: Loans, config: RouterConfig) -> None:
        self._fleet = fleet
        self._loans = loans
        self._policy = Policy(config.policy)
        self._local_tokens = config.local_prefill_tokens

    def plan(self, job: Job, number: int, candidates: list[Worker]) -> Route:
        """Choose a decode worker from `candidates`, then a prefill worker and a loan if useful."""
        prompt = job.prompt
        can_hand_off = self._fleet.is_disaggregated and job.can_hand_off
        may_reuse = not job.scores_prompt
        if can_hand_off and may_reuse and self._local_tokens is None:
            candidates = _with_longest_prefix(candidates, prompt) or candidates
        decode, uncached_tokens = self._policy.assign(candidates, prompt)
        route = Route(job, decode, number)
        route.note_assignment(decode)
        if can_hand_off and not self._stays_on_decode(route, uncached_tokens):
            self._add_prefill(route)
        if may_reuse:
            route.loan = self._loans.find(route.prefill or decode, prompt)
        return route

    def revise(self, route: Route, lent_tokens: int) -> None:
        """Give a route a prefill worker after all, if it relied on a loan that has fallen short."""
        if route.needs_loan and not _adds_little(route.job.prompt, lent_tokens):
            self._add_prefill(route)

    async def choose_unqueued(self, job: Job) -> Worker:
        """Choose the one worker for a job that does not queue: see `Job.is_queued`."""
        workers = self._fleet.foreign_decode_workers()
        if job.path in OWN_TOKENIZER_PATHS:
            workers += [one for one in self._fleet.workers if one.status.tokenizer]
        if job.response_id is not None:
            # Only the owner has the conversation's history, and it probably has its KV too.
            return await find_owner(workers, job.response_id, job.authorization)
        if ready := [worker for worker in workers if worker.is_up]:
            return min(ready, key=lambda one: one.load.num_sequences)
        raise no_worker_ready()

    def _stays_on_decode(self, route: Route, uncached_tokens: int) -> bool:
        """Whether so little is left to compute that the decode worker should do it.

        Sets `route.needs_loan` if that is true only with a loan.
        """
        if route.job.scores_prompt:
            return route.job.prompt.num_tokens < (self._local_tokens or 0)
        if self._local_tokens is not None:
            return uncached_tokens < self._local_tokens
        prompt, decode = route.job.prompt, route.decode
        if not self._fleet.prefills_for(decode):
            return False  # `_add_prefill` records the fallback, so that the metrics count it.
        if _adds_little(prompt, decode.prefixes.cached_tokens(prompt)):
            return True
        cached = (one.prefixes.cached_tokens(prompt) for one in self._fleet.decode_workers())
        if _adds_little(prompt, max(cached, default=0)):
            loan = self._loans.find(decode, prompt)
            route.needs_loan = loan is not None and _adds_little(prompt, loan.num_tokens)
        return route.needs_loan

    def _add_prefill(self, route: Route) -> None:
        """Give a route a prefill worker, or record why there is none."""
        route.needs_loan = False
        if not (prefills := self._fleet.prefills_for(route.decode)):
            route.fallback = self._fleet.fallback(route.decode)
            return
        route.prefill, uncached_tokens = self._policy.assign(prefills, route.job.prompt)
        if route.job.scores_prompt:
            uncached_tokens = route.job.prompt.num_tokens
        route.charge(route.prefill, Charge(1, uncached_tokens))
        route.note_assignment(route.prefill)


def _adds_little(prompt: PromptSketch, cached_tokens: int) -> bool:
    """Whether a prompt is a short continuation of a cached prefix, rather than mostly new."""
    new_tokens = prompt.num_tokens - cached_tokens
    return new_tokens < _LOCAL_TOKENS and cached_tokens >= max(new_tokens, _MIN_CACHED_TOKENS)


def _with_longest_prefix(workers: list[Worker], prompt: PromptSketch) -> list[Worker]:
    """The workers that have most of the prompt cached, if the prompt adds little to that.

    Workers that are much busier than the idlest one are left out.
    """
    cached = {worker: worker.prefixes.cached_tokens(prompt) for worker in workers}
    most = max(cached.values())
    if not _adds_little(prompt, most):
        return []
    limit = min(worker.load.num_sequences for worker in workers) + _SPARE_SEQUENCES
    return [one for one in workers if cached[one] == most and one.load.num_sequences < limit]
