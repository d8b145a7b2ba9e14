"""The routing policies, which pick one worker for a prompt from those that could take it.

There is no I/O here, so `kvferry.replay` runs the same code against simulated workers.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from kvferry.serve.router.config import PolicyName

# A token in a worker's queue costs less than a cache miss. Waiting for it delays only this prompt,
# while recomputing a token also delays every later prompt, and evicts another token.
_QUEUE_WEIGHT = 0.25
# Recent work has a cost too. Otherwise, in an idle fleet, the first worker to cache a common system
# prompt would get every request, and the other caches would stay empty.
_RECENT_PROMPTS = 64
_RECENT_WEIGHT = 0.1
# A loan costs a call and a hand-off, so it must spare this many tokens, and this share of the work.
_MIN_LOAN_TOKENS, _MIN_LOAN_SHARE = 16, 1 / 16

_Prompt = TypeVar("_Prompt", contravariant=True)


class Prefixes(Protocol[_Prompt]):
    """What one worker has cached. The policy passes prompts through, so they may be of any type."""

    def uncached_tokens(self, prompt: _Prompt, /) -> int:
        """How many of the prompt's tokens the worker lacks."""

    def add(self, prompt: _Prompt, /) -> None:
        """Note that the prompt was just sent to the worker, which will soon have it cached."""


_Known = TypeVar("_Known", bound=Prefixes[Any])


class Charge(NamedTuple):
    """What one or more jobs add to a worker's load."""

    num_sequences: int
    num_tokens: int


@dataclass(eq=False)
class Load(Generic[_Known]):
    """What the router has sent to one worker."""

    prefixes: _Known
    num_sequences: int = 0
    """The sequences that have not finished."""
    num_tokens: int = 0
    """Those sequences' tokens: to compute on a prefill worker, or to cache on a decode worker."""
    recent_tokens: float = 0.0
    """The uncached tokens of its recent prompts. This decays with each prompt that is routed."""
    last_assignment: int = -1
    """The number of the last assignment that chose this worker."""

    def add(self, charge: Charge) -> None:
        self.num_sequences += charge.num_sequences
        self.num_tokens += charge.num_tokens

    def remove(self, charge: Charge) -> None:
        self.num_sequences -= charge.num_sequences
        self.num_tokens -= charge.num_tokens


class _Loaded(Protocol):
    load: Load[Any]


_Worker = TypeVar("_Worker", bound=_Loaded)


def _kv_aware_cost(load: Load[Any], prompt: object) -> float:
    uncached_tokens: int = load.prefixes.uncached_tokens(prompt)
    return uncached_tokens + _QUEUE_WEIGHT * load.num_tokens + _RECENT_WEIGHT * load.recent_tokens


_COSTS: dict[PolicyName, Callable[[Load[Any], object], float]] = {
    "round-robin": lambda load, prompt: 0,
    "least-loaded": lambda load, prompt: load.num_tokens,
    "kv-aware": _kv_aware_cost,
}


class Policy:
    """Picks the worker with the lowest cost. A tie goes to the one that was chosen longest ago."""

    def __init__(self, name: PolicyName) -> None:
        self._cost = _COSTS[name]
        self._assignments = itertools.count()

    def assign(self, workers: Sequence[_Worker], prompt: object) -> tuple[_Worker, int]:
        """Choose a worker and add the prompt to its prefixes. Also return how much it lacked."""
        chosen = min(
            workers, key=lambda one: (self._cost(one.load, prompt), one.load.last_assignment)
        )
        uncached_tokens = chosen.load.prefixes.uncached_tokens(prompt)
        for worker in workers:
            worker.load.recent_tokens *= 1 - 1 / _RECENT_PROMPTS
        chosen.load.recent_tokens += uncached_tokens
        chosen.load.last_assignment = next(self._assignments)
        chosen.load.prefixes.add(prompt)
        return chosen, uncached_tokens


def is_worth_a_loan(prompt_tokens: int, own_tokens: int, lent_tokens: int) -> bool:
    """Whether a worker with `own_tokens` of a prompt cached should borrow a peer's prefix."""
    least = max(_MIN_LOAN_TOKENS, _MIN_LOAN_SHARE * (prompt_tokens - own_tokens))
    return lent_tokens - own_tokens >= least
