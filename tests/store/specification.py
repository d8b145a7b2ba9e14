"""docs/store-format.md as code. It uses nothing of kvferry, so that it can disagree with it."""

import hashlib
import struct
import zlib

import numpy as np
from msgspec.msgpack import encode

MASK = 2**32 - 1


def sha256(data):
    return hashlib.sha256(data).digest()


def prefix_hash(tokens, end, salt=None, adapter=None, contents=()):
    scope = encode([salt is None, adapter is None, str(salt).encode(), str(adapter).encode()])
    inner = sha256(sha256(scope) + struct.pack(f"<{end}q", *tokens[:end]))
    return sha256(inner + encode([each for each in contents if each[0] < end])).hex()[:32]


def model_hash(model_id, traits):
    return sha256(encode([model_id, sorted(set(map(encode, traits)))])).hex()[:16]


def path_of(model, kind, end, tokens, **scope):
    is_whole = kind == "chunk" and end % 256 == 0
    place = prefix_hash(tokens, end if is_whole else end - end % 32, **scope)
    folder = f"{place[:2]}/{place[2:]}{'' if is_whole else '-ends'}"
    return f"{folder}/{model}-{kind}-{end}-{prefix_hash(tokens, end, **scope)}-0of1"


def plane_id(role, layer, head):
    return {"k": 0, "v": 1}.get(role, zlib.crc32(role.encode())) << 31 | layer << 15 | head


def checksum(plane, positions, rows):
    """`rows` is one plane's 32-bit words, as `[row, word]`."""
    role, layer, head = plane >> 31, plane >> 15 & 0xFFFF, plane & 0x7FFF
    key = ((layer << 16 | head << 1) + role + 1) & MASK
    for factor in (0x27D4EB2F, 0x5BD1E995):
        key = key * factor & MASK
        key ^= key >> 15
    words = np.arange(rows.shape[1])
    keys = key + np.array(positions, int)[:, None] * 0x6C8E9CF5 + words * 0x3C6EF373
    x = (rows.astype(np.uint32) ^ keys.astype(np.uint32)) * np.uint32(0x5BD1E995)
    x = (x ^ x >> 15) * np.uint32(0x27D4EB2F)
    return int((x ^ x >> 16).sum())


def opening(header):
    return b"KVFSTORE" + struct.pack("<III", 1, len(header), zlib.crc32(header)) + header


def object_bytes(path, model_id, sections, rows_of):
    """A section is `(planes, row_bytes, ranges)`. `rows_of(plane, positions, words)` gives rows."""
    described = [(struct.pack(f"<{len(planes)}q", *planes), *rest) for planes, *rest in sections]
    data, total = opening(encode([path, model_id, described])), 0
    for planes, row_bytes, ranges in sections:
        positions = [position for start, end in ranges for position in range(start, end)]
        for plane in planes:
            rows = rows_of(plane, positions, row_bytes // 4)
            data += rows.astype("<u4").tobytes()
            total += checksum(plane, positions, rows)
    return data + struct.pack("<I", total & MASK) + sha256(path.encode())[:4]


def numbered_rows(plane, positions, num_words):
    """Words that say where they belong."""
    rows = np.array(positions, int)[:, None] % 1000 * 10 + np.arange(num_words)
    return (plane % 99_991 * 10_000 + rows).astype(np.int32)
