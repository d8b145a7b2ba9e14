"""How hand-offs end."""

import enum
from typing import Annotated, NewType

from msgspec import Meta, Struct
from msgspec.structs import force_setattr

from kvferry.errors import KVFerryError
from kvferry.memory.arguments import as_int_array, set_int, wrong_type

HandoffId = NewType("HandoffId", int)
"""Names one side of one hand-off within a transceiver, which mints it."""


class Cause(enum.StrEnum):
    CANCELLED = "cancelled"
    """By either side, on any rank, or declined."""
    BAD_TICKET = "bad_ticket"
    """Forged, damaged, for another prompt, or used already."""
    MISMATCH = "mismatch"
    """The peers' models or layouts cannot be reconciled."""
    LEASE_EXPIRED = "lease_expired"
    PEER_LOST = "peer_lost"
    TIMEOUT = "timeout"
    COPY_FAILED = "copy_failed"
    CORRUPT = "corrupt"
    """What arrived is not exactly what was asked for and sent."""


class Failure(Struct, frozen=True):
    cause: Cause
    detail: str

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


class HandoffError(KVFerryError):
    def __init__(self, cause: Cause, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(cause, detail)


MAX_DRAFT_TOKENS = 1024
MAX_DATA_BYTES = 4 << 20
MAX_SHARED_DATA_BYTES = 32 << 10
"""The ranks of a source pass a payload to each other in one datagram."""


class Payload(Struct, frozen=True):
    """Rides along with the KV, so that the receiver need not run the prompt's last token."""

    first_token: int | None = None
    draft_tokens: Annotated[tuple[int, ...], Meta(max_length=MAX_DRAFT_TOKENS)] = ()
    data: bytes = b""
    """Anything else that the engine needs, such as the last hidden state."""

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
    num_tokens: int
    """Those that the receiver lacked."""
    size_bytes: int
    seconds: float
    """From when the first KV was both written and asked for, until the source confirmed."""
    transport: str
    payload: Payload | None = None


class Progress(Struct):
    """What has happened since the last poll.

    Each hand-off appears once in `received`, `sent` or `failed`, and once in `released`, in the
    same poll or a later one. Until then a copy may be touching its pages, and they must be kept.
    """

    received: dict[HandoffId, Receipt] = {}
    sent: dict[HandoffId, Receipt] = {}
    failed: dict[HandoffId, Failure] = {}
    released: list[HandoffId] = []

    def __bool__(self) -> bool:
        return bool(self.received or self.sent or self.failed or self.released)


class Link(Struct, frozen=True):
    """How KV travels between two transceivers."""

    transport: str
    reason: str
    """Why this transport, and not a faster one."""
    bytes_per_s: float
    """Of a trial copy, a few megabytes long."""
