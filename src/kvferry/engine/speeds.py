"""Measures prefill and peer fetches, to decide whether fetching a prefix beats computing it."""

from collections import deque
from collections.abc import Callable

from kvferry.handoff import Receipt

# Smaller steps and fetches are dominated by fixed costs, so they say nothing about speed.
_MIN_STEP_TOKENS = 256
_MIN_RECEIPT_BYTES = 16 << 20
# Computing also delays other requests, so a fetch is given up only if it is clearly slower.
_SLACK_FACTOR, _SLACK_S = 2, 0.05
_RETRY_AFTER_S = 60.0
"""After this long, a link that was too slow is tried again."""


class Speeds:
    def __init__(self, token_bytes: int, clock: Callable[[], float]) -> None:
        self._token_bytes, self._clock = token_bytes, clock
        self._in_flight: deque[int] = deque()
        self._started_at_s = 0.0
        self._compute_s_per_token: float | None = None
        self._fetch_s_per_token = self._fetched_at_s = 0.0

    def note_launch(self, num_tokens: int) -> None:
        if not self._in_flight:
            self._started_at_s = self._clock()
        self._in_flight.append(num_tokens)

    def note_end(self) -> None:
        """Note that the oldest step in flight has ended, which is when the next one starts."""
        num_tokens, now_s = self._in_flight.popleft(), self._clock()
        if num_tokens >= _MIN_STEP_TOKENS:
            self._compute_s_per_token = (now_s - self._started_at_s) / num_tokens
        self._started_at_s = now_s

    def forget_launches(self) -> None:
        self._in_flight.clear()

    def note_fetch(self, receipt: Receipt) -> None:
        if receipt.size_bytes >= _MIN_RECEIPT_BYTES:
            self._fetch_s_per_token = receipt.seconds / receipt.size_bytes * self._token_bytes
            self._fetched_at_s = self._clock()

    def is_worth_fetching(self, num_tokens: int) -> bool:
        if self._compute_s_per_token is None or self._clock() - self._fetched_at_s > _RETRY_AFTER_S:
            return num_tokens > 0
        slowest_s = _SLACK_FACTOR * self._compute_s_per_token * num_tokens + _SLACK_S
        return num_tokens > 0 and self._fetch_s_per_token * num_tokens < slowest_s
