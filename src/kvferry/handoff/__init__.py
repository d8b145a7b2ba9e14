"""The hand-off: moves a prompt's KV from the processes that computed it to those that decode it.

Start with `core.py`, which has the methods that an engine calls, and then read `source.py` and
`receiver.py`, the two sides of the protocol. From the top layer down, the files are:

    transceiver.py    the public class: `core.py` on top of `network.py`
    core.py           checks arguments, takes the lock, and calls one of the two sides
    source.py         the source's state machine; `offer.py` has its state for one ticket
    receiver.py       the receiver's state machine; `intake.py` has its state for one ticket
    source_links.py   the receiver's links; `compatibility.py` checks each peer's layout
    tracker.py        the lock, and the outcomes that wait for `poll`
    fabric.py         the interface to clocks, sockets and copy kernels
    network.py        the real fabric, with `trial.py` and `datagrams.py`; tests simulate another

`prompt.py`, `ticket.py`, `messages.py` and `outcome.py` hold the values that these pass around.

One hand-off takes this path. Calls only go down the layers. What comes up from the fabric is an
event (a message, a clock tick, the end of a copy), which starts a new call with the lock held.

    source     issue     `Ticket.encode` signs the prompt's digest and the source's endpoints
    source     offer     `Source.offer` starts the ticket's lease
    source     publish   `Source.publish` records the pages, and has the fabric checksum them
    receiver   expect    `Receiver.expect` dials the source if it must, and sends `Claim`
    source     (Claim)   `Source._claimed` answers with a `Grant`, which has the page numbers
    receiver   receive   `Leg.plan` pairs those pages with its own, and `Fabric.copy` reads them
    receiver   (copied)  `Receiver._finish` compares the checksums, and sends `Done`
    source     (Done)    `Source._end` sends `Commit`
    both       poll      `Tracker.poll` returns the outcome

Two words come from `kvferry.memory`. A *grid* is the planes of one layer group that one kernel can
copy together, and a *route* pairs planes in one of the source's grids with one of the receiver's.
Three are this package's own. A *sibling* is another rank of the same source. A *leg* is the part of
a hand-off that comes from one source rank, and it is copied one *slice* at a time.
"""

from kvferry.handoff.outcome import Cause, Failure, HandoffId, Link, Payload, Progress, Receipt
from kvferry.handoff.prompt import Prompt
from kvferry.handoff.ticket import issue_ticket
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
