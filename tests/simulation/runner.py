"""Runs seeds and reports on them. Spawned workers cannot import these from `__main__`."""

import gc
import logging
import multiprocessing
import os
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.scenario import simulate

_SEEDS_PER_TASK = 20
_SEEDS_PER_REPORT = 1000


def main(first, end=None):
    if end is None:
        return _report([first], [_attempt(first)])
    seeds, context = range(first, end), multiprocessing.get_context("spawn")
    # If a worker crashes, this pool raises an error, whereas `multiprocessing.Pool` would hang.
    pool = ProcessPoolExecutor(len(os.sched_getaffinity(0)), context, _prepare_worker)
    try:
        return _report(seeds, pool.map(_attempt, seeds, chunksize=_SEEDS_PER_TASK))
    finally:
        pool.shutdown(cancel_futures=True)


def _prepare_worker():
    logging.disable(logging.WARNING)
    # A seed's objects live until it ends, so frequent collections would find little to free.
    gc.freeze()
    gc.set_threshold(50_000)


def _attempt(seed):
    """Returns what the seed counted, and its traceback if it failed."""
    try:
        return simulate(seed), None
    except Exception:
        return Counter(), traceback.format_exc()


def _report(seeds, results):
    """Print failures and progress in the order of the seeds, and return whether any failed."""
    totals, failed, started_at = Counter(), [], time.monotonic()
    for num_done, (seed, (counts, error)) in enumerate(zip(seeds, results, strict=True), 1):
        totals += counts
        if error:
            failed.append(seed)
            print(f"seed {seed}: {error}", flush=True)
        if num_done % _SEEDS_PER_REPORT == 0:
            seconds = time.monotonic() - started_at
            print(f"seeds {seeds[0]} to {seed}: {len(failed)} failed, {seconds:.0f} s", flush=True)
    print(f"{dict(sorted(totals.items()))}\nfailed seeds: {failed}")
    return bool(failed)
