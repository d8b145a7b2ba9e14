"""Turns the records of Mooncake, Bailian, WEKA, Azure and BurstGPT traces into requests."""

import hashlib
import math
import random
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.replay.records import LineError, Record, conversation_entry, read_records
from kvferry.replay.request import TraceRequest, scramble

MAX_REQUEST_TOKENS = 1 << 24


class _Format(NamedTuple):
    tokens_per_id: int
    ticks_per_s: int
    """How many units of a numeric timestamp make a second."""


MOONCAKE = _Format(512, 1000)
_BAILIAN = _Format(16, 1)
_BURSTGPT = _Format(512, 1)
_WEKA_TOKENS_PER_ID = 64
_STARTS_WITHIN_S = 3600
"""WEKA does not say when its conversations began, so each starts at a random time in this span."""
_MAX_NESTING = 16
_FOLDER_SUFFIXES = (".json", ".jsonl", ".json.gz", ".jsonl.gz")


def read_requests(path: Path, timed: bool) -> Iterator[TraceRequest]:
    """Yield requests in the file's order. A folder's files are read in the order of their names.

    Unless `timed`, rows arrive at 0, and so a date that a spreadsheet rewrote does no harm.
    WEKA's times are always read, because they decide how conversations interleave.
    """
    starts = random.Random(0)
    for file in _files(path):
        row_format, is_empty = None, True
        try:
            for line, record in read_records(file):
                is_empty = False
                try:
                    if "requests" in record and not {"input", "request_tokens"} & set(record):
                        yield from _conversation(record, starts)
                    else:
                        row_format = row_format or _format_of(record)
                        yield _row(record, row_format, timed)
                except ValueError as error:
                    raise LineError(line, str(error)) from None
        except LineError as error:
            raise KVFerryError(f"{file}, line {error.args[0]}: {error.args[1]}") from None
        except MemoryError:
            raise KVFerryError(f"{file} has a line that does not fit in memory") from None
        if is_empty:
            raise KVFerryError(
                f"{file} holds no requests: expected JSON lines with input_length and hash_ids, "
                "a WEKA conversation, or a CSV file with a ContextTokens or Request tokens "
                "column. Only gzip is unpacked, so unpack any other archive first"
            )


def _files(path: Path) -> list[Path]:
    try:
        if not path.is_dir():
            return [path]
        files = [
            file
            for file in sorted(path.iterdir())
            if file.name.lower().endswith(_FOLDER_SUFFIXES) and not file.name.startswith(".")
        ]
    except OSError as error:
        raise KVFerryError(f"cannot read {path}: {error.strerror}") from error
    if not files:
        raise KVFerryError(f"{path} is a folder with no WEKA conversations (*.json) directly in it")
    return files


def _format_of(first: Record) -> _Format:
    if "request_tokens" in first:
        return _BURSTGPT
    if "chat_id" not in first:
        return MOONCAKE
    # Some traces in Mooncake's format have a chat_id too. The number of ids tells them apart.
    num_tokens = _parse_count(first.get("input", 0), "the input length")
    num_ids = len(_parse_ids(first.get("ids")))
    is_mooncake = _fits(num_ids, num_tokens, MOONCAKE) and not _fits(num_ids, num_tokens, _BAILIAN)
    return MOONCAKE if is_mooncake else _BAILIAN


def _row(record: Record, row_format: _Format, timed: bool) -> TraceRequest:
    if "request_tokens" in record:
        record.setdefault("input", record["request_tokens"])
    if "input" not in record:
        raise ValueError("input_length is missing")
    time = record.get("time", 0)
    # A word where the time should be marks a row that is no request, such as a total.
    is_needed = timed or re.fullmatch(r"\D+", str(time or "").strip())
    return _request(record, _parse_time(time, row_format) if is_needed else 0.0, row_format, 0)


def _conversation(record: Record, starts: random.Random) -> Iterator[TraceRequest]:
    """Read a WEKA conversation. Its ids are its own, unless its `hash_id_scope` is `global`."""
    size = _parse_count(record.get("block_size", _WEKA_TOKENS_PER_ID), "block_size")
    if not 0 < size <= 1 << 16:
        raise ValueError(f"block_size must be from 1 to {1 << 16}, not {size}")
    start_s, scope = starts.uniform(0, _STARTS_WITHIN_S), starts.getrandbits(64)
    if str(record.get("id_scope")).strip().lower() == "global":
        scope = 0
    return _entries(record["requests"], start_s, _Format(size, 1), scope, depth=0)


def _entries(
    entries: object, start_s: float, weka: _Format, scope: int, depth: int
) -> Iterator[TraceRequest]:
    """An entry is a request, or a sub-agent whose own requests are timed from its start."""
    if not isinstance(entries, list):
        raise ValueError("requests must be a list")
    if depth > _MAX_NESTING:
        raise ValueError(f"conversations are nested more than {_MAX_NESTING} deep")
    for number, value in enumerate(entries, 1):
        try:
            entry = conversation_entry(value)
            arrival_s = start_s + _parse_time(entry.get("time", 0), weka)
            if "input" in entry:
                yield _request(entry, arrival_s, weka, scope)
            elif "requests" not in entry:
                raise ValueError('it has neither "in" nor "requests"')
            if entry.get("requests") is not None:
                yield from _entries(entry["requests"], arrival_s, weka, scope, depth + 1)
        except ValueError as error:
            raise ValueError(f"request {number}: {error}") from None


def _request(record: Record, arrival_s: float, row_format: _Format, scope: int) -> TraceRequest:
    size = row_format.tokens_per_id
    input_tokens = _parse_count(record["input"], "the input length")
    output_tokens = _parse_count(record.get("output") or 0, "the output length")
    ids, count, keys = _parse_ids(record.get("ids")), -(-input_tokens // size), b""
    if ids:
        if not _fits(len(ids), input_tokens, row_format):
            raise ValueError(
                f"{input_tokens} tokens need {count} hash_ids of {size} tokens, not {len(ids)}"
            )
        keys = scramble(np.array(ids[:count], np.uint64) + np.uint64(scope)).tobytes()
    return TraceRequest(arrival_s, input_tokens, output_tokens, size, keys)


def _fits(num_ids: int, num_tokens: int, row_format: _Format) -> bool:
    """Whether the number of ids suits the length. A partial last span may have an id or not."""
    return 0 <= num_ids - num_tokens // row_format.tokens_per_id <= 1


def _parse_count(value: object, what: str) -> int:
    if type(value) is int and 0 <= value <= MAX_REQUEST_TOKENS:
        return value
    text = str(value).strip()
    if re.fullmatch(r"\d{1,3}([,'_ \xa0\u202f]\d{3})+(\.0+)?", text):
        text = re.sub(r"[^\d.]", "", text)
    elif re.fullmatch(r"\d(\.\d+)?[eE]\+?\d\d?", text):
        text = str(float(text))
    # 1.000 is refused, because it is a thousand in much of the world and one in the rest.
    is_whole = re.fullmatch(r"\+?(\d{1,12})(?:[.,](?:0{1,2}|0{4,}))?", text)
    if not is_whole or int(is_whole[1]) > MAX_REQUEST_TOKENS:
        raise ValueError(
            f"{what} must be a whole number from 0 to {MAX_REQUEST_TOKENS}, written in plain "
            f"digits, not {text[:40]!r}"
        )
    return int(is_whole[1])


def _parse_ids(value: object) -> list[int]:
    """Convert each id to a 64-bit number. 7, 7.0 and "7" are one id."""
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]'\"]+", value)
    if value is None:
        return []
    if not isinstance(value, list) or not (types := set(map(type, value))) <= {int, float, str}:
        raise ValueError("hash_ids must be a list of numbers")
    if types == {int} and min(value) >= 0 and max(value) < 1 << 64:
        return value
    return [_id_number(str(each).strip().removesuffix(".0")) for each in value]


def _id_number(text: str) -> int:
    if re.fullmatch(r"0|[1-9][0-9]{0,19}", text) and int(text) < 1 << 64:
        return int(text)
    return int.from_bytes(hashlib.sha256(text.encode(errors="replace")).digest()[:8])


def _parse_time(value: object, row_format: _Format) -> float:
    """Return seconds, from a number in the format's unit or from a date."""
    text = str(value).strip()
    # A decimal comma is read unless three digits follow, since 1,500 could be 1.5 or 1500.
    if re.fullmatch(r"\d+,(\d\d?|\d{4,})", text):
        text = text.replace(",", ".")
    try:
        if re.match(r"\d{4}[-/]\d", text):
            moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if math.fabs(ticks := float(text)) < 1e20:
            return ticks / row_format.ticks_per_s
    except ValueError:
        pass
    unit = "seconds" if row_format.ticks_per_s == 1 else "milliseconds"
    raise ValueError(
        f"the timestamp must be {unit} written like 1500.25, or a date like 2023-11-16 18:17:03, "
        f"not {text[:40]!r}"
    )
