"""The bytes of an object, version 1. Nothing in them is trusted until it has been checked.

    magic | version | header's length | header's CRC-32 | header | rows | rows' checksum | seal

docs/store-format.md describes them in full.
"""

import hashlib
import struct
import zlib
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from kvferry.memory import checksum
from kvferry.memory.grid import MAX_PLANES
from kvferry.memory.spans import MAX_ROW_BYTES, Ints, Rows
from kvferry.store.medium import DamagedError, Reader

VERSION = 1
MAX_PLANE_BYTES = 1 << 28

_MAGIC = b"KVFSTORE"
_PREAMBLE = struct.Struct("<8sIII")
_TRAILER = struct.Struct("<I")
_SEAL_BYTES = 4
_MAX_HEADER_BYTES = 1 << 20
_MAX_SECTIONS = 4096
_Position = Annotated[int, Meta(ge=0, le=1 << 29)]


class Section(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    """A set of planes with the same row size and token ranges, stored one plane after another."""

    planes: Annotated[bytes, Meta(min_length=8, max_length=8 * MAX_PLANES)]
    """Each plane's `role << 31 | layer << 15 | head`, as little-endian 64-bit integers."""
    row_bytes: Annotated[int, Meta(ge=4, le=MAX_ROW_BYTES, multiple_of=4)]
    ranges: Annotated[tuple[tuple[_Position, _Position], ...], Meta(min_length=1, max_length=2)]
    """The ranges of tokens that each plane holds, or for recurrent state the range of its rows."""

    def __post_init__(self) -> None:
        edges = [edge for span in self.ranges for edge in span]
        if edges != sorted(edges) or any(start == end for start, end in self.ranges):
            raise ValueError("the ranges are empty or out of order")
        if len(self.planes) % 8 or self.plane_bytes > MAX_PLANE_BYTES:
            raise ValueError(
                f"a plane's id must have 8 bytes, and its rows at most {MAX_PLANE_BYTES}"
            )

    @property
    def ids(self) -> Ints:
        return np.frombuffer(self.planes, "<i8")

    @property
    def num_planes(self) -> int:
        return len(self.planes) // 8

    @property
    def plane_bytes(self) -> int:
        return sum(end - start for start, end in self.ranges) * self.row_bytes

    def offset_of(self, rows: range) -> int | None:
        """The byte offset of these rows within a plane, or None unless the section has them all."""
        before = 0
        for start, end in self.ranges:
            if start <= rows.start and rows.stop <= end:
                return (before + rows.start - start) * self.row_bytes
            before += end - start
        return None

    def rows(self, planes: slice, address: int) -> Rows:
        """Describe all rows of some of the planes, as they lie once read to `address`."""
        ids, (starts, ends) = self.ids[planes], np.array(self.ranges).T.copy()
        return Rows(
            planes=ids,
            runs=starts,
            token_stride=self.row_bytes,
            row_bytes=self.row_bytes,
            num_tokens=ends - starts,
            first_tokens=starts,
            plane_keys=checksum.plane_keys(ids >> 15 & 0xFFFF, ids >> 31, ids & 0x7FFF),
        ).packed(address)


class Header(Struct, frozen=True, array_like=True, forbid_unknown_fields=True):
    path: str
    """The name that the object was written under, so that a renamed object is refused."""
    model_id: str
    sections: Annotated[tuple[Section, ...], Meta(max_length=_MAX_SECTIONS)]

    def encode(self) -> bytes:
        body = msgspec.msgpack.encode(self)
        if len(body) > _MAX_HEADER_BYTES or len(self.sections) > _MAX_SECTIONS:
            raise ValueError(f"this rank has too many planes for a {_MAX_HEADER_BYTES}-byte header")
        return _PREAMBLE.pack(_MAGIC, VERSION, len(body), zlib.crc32(body)) + body

    @property
    def seal(self) -> bytes:
        """The object's last bytes, a hash of its path, which tie its end to its header.

        Without the seal, another object's rows and checksum would pass as this one's.
        """
        return hashlib.sha256(self.path.encode()).digest()[:_SEAL_BYTES]

    @property
    def following_bytes(self) -> int:
        """The size of everything after the header."""
        rows_bytes = sum(each.num_planes * each.plane_bytes for each in self.sections)
        return rows_bytes + _TRAILER.size + _SEAL_BYTES


_HEADERS = msgspec.msgpack.Decoder(Header)


def read_header(reader: Reader, path: str) -> Header:
    magic, version, length, crc = _PREAMBLE.unpack(_read(reader, _PREAMBLE.size))
    if (magic, version) != (_MAGIC, VERSION):
        raise DamagedError(f"it is not a kvferry object of version {VERSION}")
    if length > min(_MAX_HEADER_BYTES, reader.size_bytes):
        raise DamagedError(f"its header has an impossible length of {length} bytes")
    if zlib.crc32(body := _read(reader, length)) != crc:
        raise DamagedError("its header's checksum differs")
    try:
        header = _HEADERS.decode(body)
    except (ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise DamagedError(f"its header is malformed: {error}") from None
    if header.path != path:
        raise DamagedError("it was written under another name")
    if reader.size_bytes != (size_bytes := _PREAMBLE.size + length + header.following_bytes):
        raise DamagedError(f"it has {reader.size_bytes} bytes, not {size_bytes}")
    return header


def encode_trailer(total: int) -> bytes:
    return _TRAILER.pack(total & checksum.MASK)


def check_end(reader: Reader, header: Header, total: int) -> None:
    """Check what follows the rows: their checksum, which must equal `total`, and the seal."""
    if _read(reader, _TRAILER.size) != encode_trailer(total):
        raise DamagedError("the checksum of its KV differs")
    if _read(reader, _SEAL_BYTES) != header.seal:
        raise DamagedError("its last bytes do not match its name")


def read_exactly(reader: Reader, buffer: memoryview) -> None:
    while buffer:
        if not (count := reader.readinto(buffer)):
            raise DamagedError("it is cut short")
        buffer = buffer[count:]


def _read(reader: Reader, size_bytes: int) -> bytearray:
    read_exactly(reader, memoryview(data := bytearray(size_bytes)))
    return data
