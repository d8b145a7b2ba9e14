"""Which worker gets a prompt."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, TypeVar

from kvferry.serve.router.config import PolicyName

# A token in a queue delays this prompt alone. A token computed again also delays every prompt
# behind it, and pushes another out of the cache.
_QUEUE_WEIGHT = 0.25
# Without a memory of past work, idle workers would lose every prompt to whichever of them first
# cached a common system prompt, and their caches would stay empty.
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


@dataclass(eq=False)
class Load(Generic[_Known]):
    """What the router has sent to one worker."""

    prefixes: _Known
    num_sequences: int = 0
    """Unfinished ones."""
    num_tokens: int = 0
    """Of those sequences: tokens to compute on a prefill worker, or to hold on a decode worker."""
    recent_tokens: float = 0.0
    """Uncached prompt tokens, fading with each prompt that is routed."""
    last_turn: int = -1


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
    """Picks the worker of least cost, and among equals the one that has waited longest."""

    def __init__(self, name: PolicyName) -> None:
        self._cost = _COSTS[name]
        self._turns = itertools.count()

    def assign(self, workers: Sequence[_Worker], prompt: object) -> tuple[_Worker, int]:
        """Choose a worker and note the prompt as cached there. Also return the tokens it lacked."""
        chosen = min(workers, key=lambda one: (self._cost(one.load, prompt), one.load.last_turn))
        uncached_tokens = chosen.load.prefixes.uncached_tokens(prompt)
        for worker in workers:
            worker.load.recent_tokens *= 1 - 1 / _RECENT_PROMPTS
        chosen.load.recent_tokens += uncached_tokens
        chosen.load.last_turn = next(self._turns)
        chosen.load.prefixes.add(prompt)
        return chosen, uncached_tokens


def is_worth_a_loan(prompt_tokens: int, own_tokens: int, lent_tokens: int) -> bool:
    """Whether a worker that holds `own_tokens` of a prompt should fetch a peer's longer prefix."""
    least = max(_MIN_LOAN_TOKENS, _MIN_LOAN_SHARE * (prompt_tokens - own_tokens))
    return lent_tokens - own_tokens >= least
