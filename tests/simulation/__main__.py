"""`python -m tests.simulation FIRST [END]` replays one seed, or runs a range of them.

Each seed runs a cluster of single-rank workers, another that leans on its store, and then two
engines of several ranks.
"""

import logging
import sys
import traceback
from collections import Counter

from tests.simulation.scenario import simulate


def main(first, end=None):
    logging.disable(logging.NOTSET if end is None else logging.WARNING)
    totals, failed = Counter(), []
    for seed in range(first, first + 1 if end is None else end):
        try:
            totals += simulate(seed)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc()}")
    print(f"{dict(sorted(totals.items()))}\nfailed seeds: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
