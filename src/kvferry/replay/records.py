"""Streams the records of a JSON or CSV file, tolerating what editors and spreadsheets add."""

import codecs
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

from kvferry.errors import KVFerryError

MAX_LINE_CHARS = 128 << 20
"""The longest line, or JSON object of several lines. A WEKA conversation is a line of megabytes."""

Record = dict[str, object]
"""Values by the field names below. Fields that no format needs are left out."""

_FIELDS = {
    "timestamp": "time",
    "inputlength": "input",
    "outputlength": "output",
    "hashids": "ids",
    # Azure
    "contexttokens": "input",
    "generatedtokens": "output",
    # BurstGPT
    "requesttokens": "request_tokens",
    "responsetokens": "output",
    # Bailian
    "chatid": "chat_id",
    # WEKA
    "requests": "requests",
    "blocksize": "block_size",
    "hashidscope": "id_scope",
}
_CONVERSATION_FIELDS = {
    "t": "time",
    "in": "input",
    "out": "output",
    "hashids": "ids",
    "requests": "requests",
}
_PART_CHARS = 1 << 16
_HEADER_LINES = 100
_TOO_LONG = f"the limit of {MAX_LINE_CHARS >> 20} MiB"
# A row that starts with a spreadsheet's error, such as #N/A or #####, is broken, not a comment.
_COMMENT = re.compile(r"(?m)^[ \t]*+(?!#(N/A|[A-Z/0]+[!?]|#{3,})[,;\t|])(#|//|```).*")
_JSON_GAP = re.compile(r"[\s,]*")


class LineError(Exception):
    """Raised with two arguments: a line number, and what is wrong there."""


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Yield each record with its first line number. The file is read once, so it may be a pipe."""
    parts, line = _text_parts(path), 1
    for part in parts:
        text = part.lstrip()
        start = part.rfind("\n", 0, len(part) - len(text)) + 1
        line += part.count("\n", 0, start)
        if text:
            parse = _json_records if text.startswith(("{", "[")) else _csv_records
            yield from parse(chain([part[start:]], parts), line)


def conversation_entry(value: object) -> Record:
    """Read one item in the `requests` of a WEKA conversation."""
    if not isinstance(value, dict):
        raise ValueError("expected an object with t, in and hash_ids")
    return _record(value.items(), _CONVERSATION_FIELDS)


def _text_parts(path: Path) -> Iterator[str]:
    """Yield the file's text in parts that end at the end of a line, with comments blanked."""
    line, blank_chars = 1, 0
    try:
        with path.open("rb") as file, _as_text(file) as text:
            while texts := [*filter(None, [text.read(_PART_CHARS)])]:
                last_line_chars = len(texts[0].rpartition("\n")[2])
                while not texts[-1].endswith("\n") and (more := text.readline(_PART_CHARS)):
                    texts.append(more)
                    if (last_line_chars := last_line_chars + len(more)) > MAX_LINE_CHARS:
                        raise LineError(
                            line + texts[0].count("\n"), f"this line is longer than {_TOO_LONG}"
                        )
                part = "".join(texts).replace("\ufeff", "").rstrip("\x1a")
                num_chars = len(part)
                if any(mark in part for mark in ("#", "//", "```")):
                    part = _COMMENT.sub("", part)
                blank_chars = 0 if part.strip(" \t\n,;|") else blank_chars + num_chars
                if blank_chars > MAX_LINE_CHARS:
                    raise LineError(line, f"empty rows and comments go on past {_TOO_LONG}")
                line += part.count("\n")
                yield part
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise KVFerryError(f"cannot read {path}: {reason}") from error


def _as_text(file: io.BufferedReader) -> io.TextIOWrapper:
    data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
    is_wide = data.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # The fields that matter are ASCII, so a label in another encoding does no harm.
    return io.TextIOWrapper(data, "utf-16" if is_wide else "utf-8", errors="replace")


@lru_cache(maxsize=64)
def _letters(name: str) -> str:
    return re.sub(r"[^a-z]", "", name.lower())


def _field(name: str, fields: dict[str, str] = _FIELDS) -> str | None:
    return fields.get(_letters(name[:100]))


def _record(pairs: Iterable[tuple[str, object]], fields: dict[str, str] = _FIELDS) -> Record:
    record: Record = {}
    for name, value in pairs:
        if (field := _field(name, fields)) and record.setdefault(field, value) not in [value]:
            raise ValueError(f"{name.strip()} is given twice, with different values")
    return record


def _json_records(parts: Iterator[str], line: int) -> Iterator[tuple[int, Record]]:
    """Read JSON objects that follow each other: one a line, indented, or inside one array."""
    decoder, text, start = json.JSONDecoder(), next(parts), 0
    if is_in_array := text.lstrip().startswith("["):
        text = text.replace("[", " ", 1)
    while True:
        end = gap.end() if (gap := _JSON_GAP.match(text, start)) else start
        line, start = line + text.count("\n", start, end), end
        if start == len(text):
            if (part := next(parts, None)) is None:
                break
            text, start = part, 0
        elif is_in_array and text[start] == "]":
            is_in_array, start = False, start + 1
        else:
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                # The text ends at the end of a line, so no string or number was cut in two.
                is_cut = getattr(error, "pos", None) == len(text)
                if is_cut and (longer := _doubled(text[start:], parts, line)):
                    text, start = longer, 0
                    continue
                reason = getattr(error, "msg", "a number or a nesting is too large")
                if more_lines := text.count("\n", start, getattr(error, "pos", start)):
                    reason += (
                        ", at the end of the file" if is_cut else f", on line {line + more_lines}"
                    )
                raise LineError(line, f"not valid JSON ({reason})") from None
            if not isinstance(value, dict):
                raise LineError(line, "expected an object with input_length and hash_ids")
            yield line, _record_at(line, value.items())
            line, start = line + text.count("\n", start, end), end
    if is_in_array:
        raise LineError(line, "not valid JSON (the file ends before its array is closed)")


def _doubled(text: str, parts: Iterator[str], line: int) -> str | None:
    """Extend the text of an unfinished object to twice its length. None at the end of the file.

    The object is decoded again after each call, so doubling keeps the total work linear.
    """
    if len(text) > MAX_LINE_CHARS:
        raise LineError(line, f"the object that starts here is longer than {_TOO_LONG}")
    texts, num_chars = [text], len(text)
    for part in parts:
        texts.append(part)
        if (num_chars := num_chars + len(part)) > min(2 * len(text), MAX_LINE_CHARS):
            break
    return "".join(texts) if len(texts) > 1 else None


def _csv_records(parts: Iterator[str], first_line: int) -> Iterator[tuple[int, Record]]:
    """The header is the first line that names the input length; it also tells the separator."""
    lines = (line for part in parts for line in part.removesuffix("\n").split("\n"))
    headers = (
        (number, line, separator)
        for number, line in enumerate(islice(lines, _HEADER_LINES))
        for separator in ",;\t| "
        if {"input", "request_tokens"} & set(map(_field, line[:_PART_CHARS].split(separator)))
        and (separator in line or not _has_several_columns(line))
    )
    if (found := next(headers, None)) is None:
        return
    number, header_line, separator = found
    skipped = first_line - 1 + number
    rows = csv.reader(
        chain([header_line], lines), delimiter=separator, skipinitialspace=separator != "\t"
    )
    try:
        header = next(rows)
        for row in rows:
            line = skipped + rows.line_num
            if not "".join(row).strip() or row == header:
                continue
            if "".join(row[len(header) :]).strip() or any(map(_field, header[len(row) :])):
                raise LineError(line, f"expected {len(header)} columns, not {len(row)}")
            yield line, _record_at(line, zip(header, row, strict=False))
    except csv.Error as error:
        raise LineError(skipped + rows.line_num, str(error)) from None


def _has_several_columns(header_line: str) -> bool:
    """A space alone is no separator here, since the name "Request tokens" has one."""
    return bool(re.search(r"[,;\t|]", header_line.strip()))


def _record_at(line: int, pairs: Iterable[tuple[str, object]]) -> Record:
    try:
        return _record(pairs)
    except ValueError as error:
        raise LineError(line, str(error)) from None
