"""The hand-off of KV between processes: tickets, leases, and copies between unequal layouts."""

from kvferry.handoff.outcome import Cause, Failure, HandoffId, Link, Payload, Progress, Receipt
from kvferry.handoff.ticket import Prompt, issue_ticket
from kvferry.handoff.transceiver import Transceiver

__all__ = [
    "Cause",
    "Failure",
    "HandoffId",
    "Link",
    "Payload",
    "Progress",
    "Prompt",
    "Receipt",
    "Transceiver",
    "issue_ticket",
]
