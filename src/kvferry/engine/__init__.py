"""The scheduler and its loop. The model is in `kvferry.engine.model`, which alone imports torch."""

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
