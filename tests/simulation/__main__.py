"""`python -m tests.simulation FIRST [END]` replays one seed, or runs a range of them.

Each seed runs a cluster of single-rank workers, another that leans on its store, and then two
engines of several ranks. A range is spread over every core that this process may use.
"""

import sys

from tests.simulation.runner import main

if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
