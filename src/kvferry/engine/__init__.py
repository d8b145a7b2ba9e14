"""The inference engine: it turns requests into steps of a model, and steps into tokens.

A request takes this path. Calls go down only: from the loop to the scheduler, to the lifecycle, and
then to the fetches, hand-offs and saves.

1. Submit. `engine.py` has the loop and the thread-safe methods. `limits.py` checks the `Request`,
   which becomes a `Choice`, the unit that is scheduled.
2. Admit. `scheduler.py` decides who runs, waits or is preempted, and `allocation.py` gets the
   pages. From here on, `lifecycle.py` makes every change to a choice's state.
3. Fetch. `fetches.py` brings in KV that a prefill worker, a peer or the store already has.
4. Step. `batch.py` turns the chosen tokens into a `Step`, which is plain data. The loop gives it to
   the runner in `model/`, and gives the `Result` back to the scheduler.
5. Hand off. On a prefill worker, `handoffs.py` offers the KV under a ticket, and keeps the pages
   until the receiver has copied them.
6. Finish. `saves.py` frees the pages and writes them to the store. Outputs leave through
   `coalescing.py`.

Start reading at `request.py` and `step.py`, the two interfaces, and then `scheduler.py`. Only
`model/` and `sampling.py` import torch, and importing this package imports neither.

A *context-only* request computes a prompt's KV for another worker and generates nothing. A
*generation-init* request receives that KV and generates from it.
"""

from kvferry.engine.engine import Engine
from kvferry.engine.limits import SchedulerConfig
from kvferry.engine.request import (
    Failed,
    HandoffEnded,
    Issued,
    Order,
    Output,
    Prefix,
    QueueFullError,
    RefusedError,
    Request,
    RequestId,
    Scored,
    Token,
)
from kvferry.engine.scheduler import Scheduler
from kvferry.engine.stats import SchedulerStats
from kvferry.engine.step import SamplingParams

__all__ = [
    "Engine",
    "Failed",
    "HandoffEnded",
    "Issued",
    "Order",
    "Output",
    "Prefix",
    "QueueFullError",
    "RefusedError",
    "Request",
    "RequestId",
    "SamplingParams",
    "Scheduler",
    "SchedulerConfig",
    "SchedulerStats",
    "Scored",
    "Token",
]
