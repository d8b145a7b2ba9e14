"""What the store needs of a directory or a bucket."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

ROOT = "kvferry-v1"
"""Everything lies under this folder. Nothing else at the location is read, counted or deleted."""
MAX_LISTED = 1000
"""Of one folder. More than this can lie there only if many prompts end just after one prefix."""


class Entry(NamedTuple):
    used_at_ns: int
    path: str
    size_bytes: int


class Reader(Protocol):
    size_bytes: int

    def readinto(self, buffer: memoryview, /) -> int:
        """Read the next bytes. Returns how many, and 0 only at the end."""


class Medium(Protocol):
    """Paths are relative to `ROOT`. Any thread may call any method, and faults are `OSError`s."""

    def list(self, folders: Sequence[str]) -> list[str]:
        """The paths in these folders, up to `MAX_LISTED` of each. A missing folder is empty."""

    def open(self, path: str) -> AbstractContextManager[Reader]:
        """Raises `FileNotFoundError` if there is no such object, and may raise `DamagedError`."""

    def write(
        self, path: str, size_bytes: int, parts: Iterable[bytes | memoryview], used_at_ns: int
    ) -> None:
        """Store the object whole or not at all. A part is valid only until the next is taken."""

    def touch(self, path: str, used_at_ns: int) -> bool:
        """Whether the object exists. Where the medium evicts, this also counts as a use."""

    def delete(self, path: str) -> None:
        """It is no error if the object is gone."""

    def walk(self) -> Iterator[Entry]:
        """Every object, in no order and in bounded memory."""

    def close(self) -> None: ...
