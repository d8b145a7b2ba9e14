"""`Medium`: the operations that the store needs from a directory or a bucket."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from kvferry.errors import KVFerryError

ROOT = "kvferry-v1"
"""Everything lies under this folder. Nothing else at the location is read, counted or deleted."""
MAX_LISTED = 1000
"""The most files that are listed in one folder. A folder has more only if very many prompts end
within 32 tokens of the same prefix."""


class DamagedError(KVFerryError):
    """An object failed a check. In the message, "it" is the object, whose path the caller adds."""


class Entry(NamedTuple):
    """One file, as `Medium.walk` finds it. Entries sort by their last use."""

    used_at_ns: int
    path: str
    size_bytes: int


class Reader(Protocol):
    """An open object, which is read once from start to end."""

    size_bytes: int

    def readinto(self, buffer: memoryview, /) -> int:
        """Read the next bytes. Returns how many, and 0 only at the end."""


class Medium(Protocol):
    """Paths are relative to `ROOT`. Any thread may call any method, and faults are `OSError`s."""

    def list(self, folders: Sequence[str]) -> list[str]:
        """The paths in these folders, up to `MAX_LISTED` of each. A missing folder is empty."""

    def open(self, path: str) -> AbstractContextManager[Reader]:
        """Raises `FileNotFoundError` for a missing object, and `DamagedError` for a broken file."""

    def write(
        self, path: str, size_bytes: int, parts: Iterable[bytes | memoryview], used_at_ns: int
    ) -> None:
        """Store the object whole or not at all.

        `parts` may reuse one buffer, so each part must be consumed before the next is taken.
        """

    def touch(self, path: str, used_at_ns: int) -> bool:
        """Return whether the object exists. A medium that evicts also records this as a use."""

    def delete(self, path: str) -> None:
        """Delete the object if it exists."""

    def walk(self) -> Iterator[Entry]:
        """Yield every file, in any order, without loading the whole listing into memory."""

    def close(self) -> None: ...
