"""Which workers get a prompt: who decodes it, who computes it, and who lends them its start."""

from dataclasses import dataclass

from kvferry.serve.router.config import RouterConfig
from kvferry.serve.router.fleet import Fleet
from kvferry.serve.router.jobs import Job
from kvferry.serve.router.peers import Loan
from kvferry.serve.router.policy import Policy
from kvferry.serve.router.prefixes import Prefixes, Sketch
from kvferry.serve.router.worker import Charge, Fallback, Worker

# By default a decode worker computes fewer tokens than this, which stall its streams about as long
# as a step does. Less than the minimum is what any two prompts share, such as a template's opening.
_LOCAL_TOKENS, _MIN_HELD_TOKENS = 256, 64
_SPARE_SEQUENCES = 4
"""A holder keeps its conversations until it has this many more sequences than the idlest worker."""


def adds_little(prompt: Sketch, held_tokens: int) -> bool:
    """Whether a prompt continues what is held, as opposed to being fresh or mostly new."""
    new_tokens = prompt.num_tokens - held_tokens
    return new_tokens < _LOCAL_TOKENS and held_tokens >= max(new_tokens, _MIN_HELD_TOKENS)


@dataclass(eq=False)
class Route:
    """The workers chosen for a job, which counts in their loads until it is done with them."""

    job: Job
    decode: Worker
    number: int
    """The job's place in the order of arrival."""
    prefill: Worker | None = None
    fallback: Fallback | None = None
    loan: Loan | None = None
    """For the worker that computes the prompt."""
    needs_loan: bool = False
    """Whether it skips prefill only because of the loan."""

    def __post_init__(self) -> None:
        job = self.job
        self.cost = Charge(job.num_sequences, self.decode.cost(job) if job.generates else 0)
        """What it takes on the decode worker."""
        self.sent_to: list[Prefixes] = []
        self._charges: dict[Worker, Charge] = {}

    def charge(self, worker: Worker, charge: Charge) -> None:
        self._charges[worker] = charge
        worker.load.num_sequences += charge.num_sequences
        worker.load.num_tokens += charge.num_tokens

    def release(self, worker: Worker | None) -> None:
        if worker in self._charges:
            charge = self._charges.pop(worker)
            worker.load.num_sequences -= charge.num_sequences
            worker.load.num_tokens -= charge.num_tokens

    def close(self) -> None:
        """The workers are done with the job, and their events now say what they kept of it."""
        self.release(self.prefill)
        self.release(self.decode)
        while self.sent_to:
            self.sent_to.pop().settle(self.job.prompt)


class Planner:
    def __init__(self, fleet: Fleet, config: RouterConfig) -> None:
        self._fleet = fleet
        self._policy = Policy(config.policy)
        self._local_tokens = config.local_prefill_tokens

    def plan(self, job: Job, number: int, candidates: list[Worker]) -> Route:
        """`candidates` are the decode workers that have room."""
        prompt, peers = job.prompt, self._fleet.peers
        can_hand_off = self._fleet.is_disaggregated and job.takes_ticket
        may_reuse = not job.scores_prompt
        if can_hand_off and may_reuse and self._local_tokens is None:
            candidates = _holders(candidates, prompt) or candidates
        decode, uncached_tokens = self._policy.assign(candidates, prompt)
        route = Route(job, decode, number)
        route.sent_to.append(decode.load.prefixes)
        if can_hand_off and not self._stays_on_decode(route, uncached_tokens):
            self.add_prefill(route)
        if may_reuse:
            route.loan = peers.best_loan(route.prefill or decode, prompt)
        return route

    def _stays_on_decode(self, route: Route, uncached_tokens: int) -> bool:
        if route.job.scores_prompt:
            return route.job.prompt.num_tokens < (self._local_tokens or 0)
        if self._local_tokens is not None:
            return uncached_tokens < self._local_tokens
        prompt, decode = route.job.prompt, route.decode
        if not self._fleet.sources(decode):
            return False  # It has no choice, and that is to be counted.
        if adds_little(prompt, decode.load.prefixes.held_tokens(prompt)):
            return True
        held = (one.load.prefixes.held_tokens(prompt) for one in self._fleet.decode_workers())
        if adds_little(prompt, max(held, default=0)):
            loan = self._fleet.peers.best_loan(decode, prompt)
            route.needs_loan = loan is not None and adds_little(prompt, loan.num_tokens)
        return route.needs_loan

    def add_prefill(self, route: Route) -> None:
        """Give a route a prefill worker, or the reason why it has none."""
        route.needs_loan = False
        if not (sources := self._fleet.sources(route.decode)):
            route.fallback = self._fleet.fallback(route.decode)
            return
        route.prefill, uncached_tokens = self._policy.assign(sources, route.job.prompt)
        if route.job.scores_prompt:
            uncached_tokens = route.job.prompt.num_tokens
        route.charge(route.prefill, Charge(1, uncached_tokens))
        route.sent_to.append(route.prefill.load.prefixes)


def _holders(workers: list[Worker], prompt: Sketch) -> list[Worker]:
    """Those that hold most of a prompt that adds little, unless they are much the busiest."""
    held = {worker: worker.load.prefixes.held_tokens(prompt) for worker in workers}
    most = max(held.values())
    if not adds_little(prompt, most):
        return []
    limit = min(worker.load.num_sequences for worker in workers) + _SPARE_SEQUENCES
    return [one for one in workers if held[one] == most and one.load.num_sequences < limit]
