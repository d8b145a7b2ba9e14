"""Request traces in Mooncake's JSON lines or Azure's CSV, as people really save them."""

import codecs
import csv
import gzip
import json
import math
import random
import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import numpy.typing as npt
from msgspec import Struct, structs

from kvferry.errors import KVFerryError

TOKENS_PER_ID = 512
MAX_REQUEST_TOKENS = 1 << 24

_FIELDS = {
    "timestamp": "time",
    "inputlength": "input",
    "contexttokens": "input",
    "outputlength": "output",
    "generatedtokens": "output",
    "hashids": "ids",
}
_Record = dict[str, object]
_JSON_GAP = re.compile(r"[\s,]*")


class TraceRequest(Struct, frozen=True):
    arrival_s: float
    """Since the trace's earliest request."""
    input_tokens: int
    output_tokens: int
    prefix_ids: tuple[int, ...]
    """One per 512 tokens, numbered from 0. Equal ids stand for equal tokens up to there."""

    def prompt(self, vocab_size: int = 2**32) -> npt.NDArray[np.uint32]:
        """Token ids below `vocab_size` that share prefixes exactly as the trace says.

        In a small vocabulary, different ids may happen to start with the same few tokens.
        """
        # A token is a hash of its id and its place, so that any two ids differ at once.
        ids = np.array(self.prefix_ids, np.uint32)[:, None]
        tokens = (ids * np.uint32(0x9E3779B1) + np.arange(TOKENS_PER_ID, dtype=np.uint32)).ravel()
        if vocab_size < 2**32:
            tokens ^= tokens >> 16
            tokens *= np.uint32(0x85EBCA6B)
            tokens = (tokens ^ (tokens >> 13)) % np.uint32(vocab_size)
        return tokens[: self.input_tokens]


class Trace(Struct, frozen=True):
    requests: list[TraceRequest]
    """In the file's order."""
    has_prefixes: bool


def read_trace(path: Path, timed: bool = True) -> Trace:
    """Read either format, gzipped or not. What has no `hash_ids` shares no prefix.

    Unless `timed`, every arrival is 0, and so a date that a spreadsheet rewrote does no harm.
    """
    text = re.sub(r"(?m)^[ \t]*(#|//|```).*", "", _read_text(path))
    is_json = text.lstrip().startswith(("{", "["))
    numbers: dict[object, int] = {}
    requests, has_prefixes = [], False
    try:
        for line, record in _json_records(text) if is_json else _csv_records(text):
            try:
                requests.append(_parse_request(record, numbers, timed))
            except ValueError as error:
                raise _LineError(line, str(error)) from None
            has_prefixes |= bool(record.get("ids"))
    except _LineError as error:
        raise KVFerryError(f"{path}, line {error.args[0]}: {error.args[1]}") from None
    if not requests:
        raise KVFerryError(
            f"{path} holds no requests: expected JSON lines with input_length and hash_ids, "
            "or a CSV file with a ContextTokens column"
        )
    start = min(request.arrival_s for request in requests)
    requests = [structs.replace(each, arrival_s=each.arrival_s - start) for each in requests]
    return Trace(requests, has_prefixes)


def write_sample_trace(path: Path, num_requests: int = 2000) -> None:
    try:
        with path.open("x") as file:
            file.writelines(f"{line}\n" for line in sample_trace(num_requests))
    except OSError as error:
        raise KVFerryError(f"cannot write a sample trace to {path}: {error.strerror}") from error


def sample_trace(num_requests: int, seed: int = 0) -> Iterator[str]:
    """Lines in Mooncake's format: made-up chats that share a few system prompts."""
    rng = random.Random(seed)
    num_systems = next_id = 4
    chats: list[list[int]] = []
    time_ms = 0.0
    for _ in range(num_requests):
        time_ms += rng.expovariate(1 / 250)
        if chats and rng.random() < 0.55:
            history = chats.pop(-1 - min(int(rng.expovariate(1 / 120)), len(chats) - 1))
        else:
            history = [rng.randrange(num_systems)]
        count = 1 + int(rng.expovariate(1 / 4))
        ids, next_id = [*history, *range(next_id, next_id + count)], next_id + count
        chats.append(ids[:-1])
        record = {
            "timestamp": round(time_ms),
            "input_length": len(ids) * TOKENS_PER_ID - rng.randrange(1, TOKENS_PER_ID),
            "output_length": 1 + int(rng.expovariate(1 / 200)),
            "hash_ids": ids,
        }
        yield json.dumps(record)


class _LineError(Exception):
    """A line number and what is wrong there."""


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        if data.startswith(b"\x1f\x8b"):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise KVFerryError(f"cannot read {path}: {reason}") from error
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # The fields that matter are ASCII, so a label in another encoding does no harm.
    text = data.decode("utf-16" if is_wide else "utf-8", errors="replace")
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")


def _field(name: str) -> str | None:
    return _FIELDS.get(re.sub(r"[^a-z]", "", name.lower()))


def _record(pairs: Iterable[tuple[str, object]], line: int) -> _Record:
    record: _Record = {}
    for name, value in pairs:
        if (field := _field(name)) and record.setdefault(field, value) not in [value]:
            raise _LineError(line, f"{name.strip()} is given twice, with different values")
    return record


def _json_records(text: str) -> Iterator[tuple[int, _Record]]:
    """Objects one after another: one a line, indented, or inside one array."""
    text = text.rstrip()
    if text.lstrip().startswith("[") and text.endswith("]"):
        text = text.replace("[", " ", 1)[:-1]
    decoder = json.JSONDecoder()
    line, counted, end = 1, 0, 0
    while (gap := _JSON_GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "a number or a nesting is too large")
            raise _LineError(line, f"not valid JSON ({reason})") from None
        if not isinstance(value, dict):
            raise _LineError(line, "expected an object with input_length and hash_ids")
        yield line, _record(value.items(), line)


def _csv_records(text: str) -> Iterator[tuple[int, _Record]]:
    """The header is the first line that names the input length; it also tells the separator."""
    lines = text.split("\n")
    headers = (
        (number, separator)
        for number, line in enumerate(lines[:100])
        for separator in ",;\t| "
        if "input" in map(_field, line.split(separator))
        and (separator in line or not re.search(r"[,;\t| ]", line.strip()))
    )
    if (found := next(headers, None)) is None:
        return
    skipped, separator = found
    rows = csv.reader(lines[skipped:], delimiter=separator, skipinitialspace=separator != "\t")
    try:
        header = next(rows)
        for row in rows:
            line = skipped + rows.line_num
            if not "".join(row).strip() or row == header:
                continue
            if "".join(row[len(header) :]).strip() or any(map(_field, header[len(row) :])):
                raise _LineError(line, f"expected {len(header)} columns, not {len(row)}")
            yield line, _record(zip(header, row, strict=False), line)
    except csv.Error as error:
        raise _LineError(skipped + rows.line_num, str(error)) from None


def _parse_request(record: _Record, numbers: dict[object, int], timed: bool) -> TraceRequest:
    if "input" not in record:
        raise ValueError("input_length is missing")
    input_tokens = _parse_count(record["input"], "the input length")
    output_tokens = _parse_count(record.get("output") or 0, "the output length")
    count = -(-input_tokens // TOKENS_PER_ID)
    ids = _parse_ids(record.get("ids"))
    if ids and not input_tokens // TOKENS_PER_ID <= len(ids) <= input_tokens // TOKENS_PER_ID + 1:
        raise ValueError(
            f"{input_tokens} tokens need {count} hash_ids of {TOKENS_PER_ID} tokens, not {len(ids)}"
        )
    keys = [*ids[:count], *(object() for _ in range(count - len(ids)))]
    prefix_ids = tuple(numbers.setdefault(key, len(numbers)) for key in keys)
    time = record.get("time", 0)
    # A word where the time should be marks a row that is no request, such as a total.
    is_needed = timed or re.fullmatch(r"\D+", str(time or "").strip())
    return TraceRequest(
        _parse_time(time) if is_needed else 0.0, input_tokens, output_tokens, prefix_ids
    )


def _parse_count(value: object, what: str) -> int:
    text = str(value).strip()
    if re.fullmatch(r"\d{1,3}([,'_ \xa0\u202f]\d{3})+(\.0+)?", text):
        text = re.sub(r"[^\d.]", "", text)
    elif re.fullmatch(r"\d(\.\d+)?[eE]\+?\d\d?", text):
        text = str(float(text))
    # 1.000 is a thousand in much of the world, and one in the rest.
    is_whole = re.fullmatch(r"\+?(\d{1,12})(?:[.,](?:0{1,2}|0{4,}))?", text)
    if not is_whole or int(is_whole[1]) > MAX_REQUEST_TOKENS:
        raise ValueError(
            f"{what} must be a whole number from 0 to {MAX_REQUEST_TOKENS}, written in plain "
            f"digits, not {text[:40]!r}"
        )
    return int(is_whole[1])


def _parse_ids(value: object) -> list[str]:
    if isinstance(value, str):
        value = re.findall(r"[^\s,;\[\]'\"]+", value)
    if value is None:
        return []
    if not isinstance(value, list) or not all(type(each) in (int, float, str) for each in value):
        raise ValueError("hash_ids must be a list of numbers")
    return [str(each).removesuffix(".0") for each in value]


def _parse_time(value: object) -> float:
    """Seconds, from Mooncake's milliseconds or Azure's dates."""
    text = str(value).strip()
    try:
        if re.match(r"\d{4}[-/]\d", text):
            moment = datetime.fromisoformat(text.replace("/", "-").removesuffix(" UTC"))
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        if math.isfinite(milliseconds := float(text)):
            return milliseconds / 1000
    except ValueError:
        pass
    raise ValueError(
        f"the timestamp must be milliseconds or a date like 2023-11-16 18:17:03, not {text[:40]!r}"
    )
