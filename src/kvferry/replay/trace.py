"""A trace that can be played any number of times, in memory that does not grow with its rows.

The file is parsed once, into a temporary SQLite database on disk, which also sorts it by time.
"""

import contextlib
import math
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Self

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.replay.formats import read_requests
from kvferry.replay.request import TraceRequest

_HOUR_S = 3600
_MAX_SAMPLES = 8192


class Trace:
    """Iterates over requests by arrival time, and then in the file's order. Times start at 0.

    `path` is a file, a pipe, or a folder of WEKA conversations. Unless `timed`, the timestamps of
    rows are not read, so the rows keep their order.
    """

    def __init__(self, path: Path, timed: bool = True) -> None:
        self.num_requests = self.input_tokens = self.output_tokens = self.longest_tokens = 0
        self.has_prefixes = False
        self.tokens_per_id = 0
        """Prompts diverge from each other only at multiples of this many tokens."""
        self._distinct = _DistinctTokens()
        # With an empty name, SQLite makes a private file and deletes it at once.
        self._database = sqlite3.connect("")
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.close)
            try:
                self._fill(read_requests(path, timed))
            except sqlite3.Error as error:
                raise KVFerryError(
                    f"cannot keep a temporary copy of {path}: {error}. Set TMPDIR to a folder "
                    "with more room"
                ) from error
            if not self.num_requests:
                raise KVFerryError(f"{path} holds no requests")
            on_error.pop_all()
        span = self._database.execute("SELECT min(arrival_s), max(arrival_s) FROM requests")
        self._start_s, self._end_s = span.fetchone()

    @property
    def distinct_tokens(self) -> int:
        """The tokens in a cache that kept every prompt, to within a few percent."""
        return self._distinct.estimate()

    def peak_tokens_per_s(self) -> float:
        """The mean rate of input tokens in the busiest hour, or in all of a shorter trace."""
        query = (
            "SELECT sum(input_tokens) FROM requests GROUP BY CAST((arrival_s - ?) / ? AS INTEGER)"
        )
        most: int = max(self._database.execute(query, (self._start_s, _HOUR_S)))[0]
        return most / float(min(max(self._end_s - self._start_s, 1), _HOUR_S))

    def __iter__(self) -> Iterator[TraceRequest]:
        query = "SELECT *, rowid FROM requests ORDER BY arrival_s, rowid"
        for arrival_s, *rest in self._database.execute(query):
            yield TraceRequest(arrival_s - self._start_s, *rest)

    def close(self) -> None:
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fill(self, requests: Iterable[TraceRequest]) -> None:
        self._database.executescript(
            "PRAGMA cache_size = -512; PRAGMA journal_mode = OFF;"
            "CREATE TABLE requests (arrival_s, input_tokens, output_tokens, tokens_per_id, keys);"
            "CREATE INDEX by_arrival ON requests (arrival_s);"
        )
        with self._database:
            rows = map(self._count, requests)
            self._database.executemany("INSERT INTO requests VALUES (?, ?, ?, ?, ?)", rows)

    def _count(self, request: TraceRequest) -> tuple[object, ...]:
        self.num_requests += 1
        self.input_tokens += request.input_tokens
        self.output_tokens += request.output_tokens
        self.longest_tokens = max(self.longest_tokens, request.input_tokens)
        self.has_prefixes |= bool(request.keys)
        self.tokens_per_id = math.gcd(self.tokens_per_id, request.tokens_per_id)
        self._distinct.add(request)
        lengths = request.input_tokens, request.output_tokens, request.tokens_per_id
        return request.arrival_s, *lengths, request.keys


class _DistinctTokens:
    """Counts distinct prefixes by keeping a sample of their hashes, which is halved when full."""

    def __init__(self) -> None:
        self._samples: dict[int, int] = {}
        """By the hash of each sampled prefix, the number of tokens that its last id stands for."""
        self._num_halvings = 0
        self._unshared_tokens = 0

    def add(self, request: TraceRequest) -> None:
        size, keys = request.tokens_per_id, np.frombuffer(request.keys, np.uint64)
        self._unshared_tokens += max(request.input_tokens - len(keys) * size, 0)
        # A Bailian id stands only for its own tokens. A running sum stands for the whole prefix.
        prefixes = keys.cumsum()
        self._samples.update(dict.fromkeys(prefixes[prefixes <= self._highest].tolist(), size))
        while len(self._samples) > _MAX_SAMPLES:
            self._num_halvings += 1
            self._samples = {key: n for key, n in self._samples.items() if key <= self._highest}

    def estimate(self) -> int:
        return self._unshared_tokens + (sum(self._samples.values()) << self._num_halvings)

    @property
    def _highest(self) -> int:
        return (2**64 - 1) >> self._num_halvings
