"""What a transceiver reports to its engine: receipts, failures, payloads and links."""

import enum
from typing import Annotated, NewType

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import as_int_array, set_int, wrong_type

HandoffId = NewType("HandoffId", int)
"""The integer that `offer` or `expect` returns, and by which `poll` reports a hand-off.

It has meaning only to the transceiver that returned it. The other side has an id of its own.
"""


class Cause(enum.StrEnum):
    """Why a hand-off failed."""

    CANCELLED = "cancelled"
    """A rank on either side cancelled, the ticket was declined, or the receiver was closed."""
    BAD_TICKET = "bad_ticket"
    """The ticket is forged, damaged, for another prompt, or has been used already."""
    MISMATCH = "mismatch"
    """The two sides have different models, or layouts that cannot be converted."""
    LEASE_EXPIRED = "lease_expired"
    """The source waited `lease_s` for a receiver to claim or renew the ticket, and gave up."""
    PEER_LOST = "peer_lost"
    """The peer could not be reached, died or restarted, or the source was closed."""
    TIMEOUT = "timeout"
    """The source, a copy or an `after` event made no progress in time."""
    COPY_FAILED = "copy_failed"
    """The transport reported an error, or one side's pages could not be accessed."""
    CORRUPT = "corrupt"
    """A checksum differs, or the peer sent a message that breaks the protocol."""


class Failure(Struct, frozen=True):
    """Why a hand-off failed. `str(failure)` is a line for a log."""

    cause: Cause
    """The kind of failure, for code to act on and to count."""
    detail: str
    """What happened and on which side, for people. The wording may change between releases."""

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


class HandoffError(KVFerryError):
    """Carries a `Failure` up to the code that ends the hand-off with it."""

    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(cause, detail)


MAX_DRAFT_TOKENS = 1024
MAX_DATA_BYTES = 4 << 20
MAX_SHARED_DATA_BYTES = 32 << 10
"""The limit for a source with several ranks, which pass the payload on in one datagram."""


class Payload(Struct, frozen=True):
    """Results of prefill that travel with the KV, so that decode need not run the last token again.

    The source passes one to `publish`, and the receiver finds it in its `Receipt`. Raises
    `ValueError` if a field is over its limit.
    """

    first_token: int | None = None
    """The first token of the answer, if the source has sampled it."""
    draft_tokens: Annotated[tuple[int, ...], Meta(max_length=MAX_DRAFT_TOKENS)] = ()
    """Up to 1,024 tokens that were drafted for speculative decoding."""
    data: bytes = b""
    """Anything else that the engine needs, such as the last hidden state. The limit is 4 MiB, or 32
    KiB if the source has several ranks."""

    def __post_init__(self) -> None:
        if self.first_token is not None:
            set_int(self, "first_token", 0)
        if not isinstance(self.data, bytes):
            raise wrong_type("data", "bytes", self.data)
        if len(self.data) > MAX_DATA_BYTES:
            raise ValueError(f"a payload holds at most {MAX_DATA_BYTES} bytes of data")
        drafts = tuple(as_int_array(self.draft_tokens, "draft_tokens").tolist())
        force_setattr(self, "draft_tokens", drafts)
        if len(drafts) > MAX_DRAFT_TOKENS:
            raise ValueError(f"a payload holds at most {MAX_DRAFT_TOKENS} draft tokens")
        if wrong := [token for token in (self.first_token or 0, *drafts) if token >> 32]:
            raise ValueError(f"a payload holds token ids from 0 to 2**32 - 1, not {wrong[0]}")


class Receipt(Struct, frozen=True):
    """One rank's record of a hand-off that succeeded."""

    num_tokens: int
    """How many tokens were copied: the prompt's length less the receiver's `start`."""
    size_bytes: int
    """How many bytes of KV and state this rank received or sent."""
    seconds: float
    """How long the transfer took, from when `receive` had been called and the first KV was ready.
    It ends with the source's confirmation at the receiver, and with the last copy at the source."""
    transport: str
    """The transport's name. A receiver that used several joins their names with `+`."""
    payload: Payload | None = None
    """At the receiver, the payload that the source published, if any. At the source, None."""


class Progress(Struct):
    """What has happened since the last `poll`. It is false if nothing has.

    Each hand-off appears once in `received`, `sent` or `failed`. It also appears once in
    `released`, in the same poll or a later one.
    """

    received: dict[HandoffId, Receipt] = {}
    """The hand-offs whose KV has arrived here and is verified, so that the engine can use it."""
    sent: dict[HandoffId, Receipt] = {}
    """The hand-offs from this source that every receiving rank has completed."""
    failed: dict[HandoffId, Failure] = {}
    """The hand-offs that failed. At a receiver, the pages being received into may hold anything."""
    released: list[HandoffId] = []
    """The hand-offs whose pages the engine may now free or overwrite. Until a hand-off is listed
    here, a copy may still be reading or writing them."""

    def __bool__(self) -> bool:
        return bool(self.received or self.sent or self.failed or self.released)


class Link(Struct, frozen=True):
    """The transport that two transceivers have chosen for their KV."""

    transport: str
    """`"local"`, `"nixl"` or `"tcp"`."""
    reason: str
    """Why this transport was chosen, and why any faster one could not be used."""
    bytes_per_s: float
    """The speed of a trial copy of up to 16 MiB. Long copies on a GPU are faster."""
