"""Values that do not belong where they are passed, and scripts that might take a process down."""

import math
import subprocess
import sys
import textwrap

import numpy as np
import torch
from hypothesis import strategies as st

from kvferry.errors import KVFerryError

REFUSALS = (ValueError, TypeError, LookupError, KVFerryError)

ODD_VALUES = st.sampled_from(
    [
        *(None, True, False, "", "4", b"4", object(), len, 1j),
        *(-1, 0, 1, 5, 2**62, 10**30, -(10**30)),
        *(0.5, 4.0, -4.0, math.nan, math.inf, -math.inf),
        *(np.uint8(6), np.int32(-2), np.uint64(9), np.float32(2.5), np.bool_(True)),
        *([], [1], [[1, 2]], [None], (4, 4), {1}, {"a": 1}, range(3)),
        *(np.array(3), np.arange(2), np.ones((2, 2), int), np.ones(2)),
        *(torch.tensor(3), torch.tensor(2.5), torch.ones(1, 4, dtype=torch.int64)),
    ]
)


def run_script(script):
    """Run a script in its own process, which must exit cleanly and quietly. Returns its output."""
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, ""), f"exit {done.returncode}: {done.stderr}"
    return done.stdout
