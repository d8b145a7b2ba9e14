"""A store in an S3 bucket, through obstore, which reads the usual `AWS_*` variables."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from kvferry.errors import KVFerryError, import_extra
from kvferry.store.medium import MAX_LISTED, ROOT, Entry

_LOCATION = re.compile(r"s3://([A-Za-z0-9._-]+)(?:/(.*))?", re.DOTALL)
_ENDPOINT = re.compile(r"https?://(\[[0-9a-fA-F:]+\]|[\w.-]+)(?::(\d{1,5}))?(/[\w./-]*)?", re.ASCII)
_ENDPOINT_VARIABLES = "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"
_HEADER_VARIABLES = "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION"

_NUM_LISTERS = 32
_READ_BYTES = 1 << 20
_MAX_PUT_BYTES = 40 << 20
"""A larger object is sent in parts, so that a writer never holds much more than this."""
_PART_BYTES, _PARTS_AT_ONCE = 8 << 20, 3
# HTTP timeouts, as multiples of `timeout_s`. An engine never waits for them, since each job has a
# deadline of its own. They only free the threads of jobs that have been given up.
_SILENCE, _UPLOAD, _DOWNLOAD = 2, 10, 100

_REMEMBER_S = 120.0
_MAX_REMEMBERED = 32_768


class _RecentlySeen:
    """The objects that are known to exist, so that `touch` needs no request for them.

    Everything is forgotten every `_REMEMBER_S`, and as soon as any of the objects turns out to be
    gone, since whatever deleted that one has probably deleted others.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.clear()

    def clear(self) -> None:
        with self._lock:
            self._by_folder: dict[str, tuple[str, ...]] = {}
            self._count, self._expires_at_s = 0, time.monotonic() + _REMEMBER_S

    def within(self, folder: str) -> tuple[str, ...]:
        if self._count >= _MAX_REMEMBERED or time.monotonic() > self._expires_at_s:
            self.clear()
        return self._by_folder.get(folder, ())

    def __contains__(self, path: str) -> bool:
        return path in self.within(os.path.dirname(path))

    def add(self, path: str) -> None:
        if path not in self:
            with self._lock:
                folder = os.path.dirname(path)
                self._by_folder[folder] = *self._by_folder.get(folder, ()), path
                self._count += 1


class _Download:
    """Implements `Reader` for the body of one GET."""

    def __init__(self, size_bytes: int, fragments: Iterator[bytes]) -> None:
        self.size_bytes, self._fragments = size_bytes, fragments
        self._fragment = memoryview(b"")

    def readinto(self, buffer: memoryview, /) -> int:
        self._fragment = self._fragment or memoryview(next(self._fragments, b""))
        count = min(len(buffer), len(self._fragment))
        buffer[:count], self._fragment = self._fragment[:count], self._fragment[count:]
        return count


class Bucket:
    """Implements `Medium`. S3 records no reads, so an object's last use is when it was written."""

    def __init__(self, location: str, timeout_s: float) -> None:
        if not (match := _LOCATION.fullmatch(location)):
            raise KVFerryError("a store in S3 is written s3://BUCKET/PREFIX, with no credentials")
        self._location = location
        s3_store = import_extra("obstore.store", "s3").S3Store
        self._error: type[Exception] = import_extra("obstore.exceptions", "s3").BaseError
        prefix = "/".join([*filter(None, (match[2] or "").split("/")), ROOT])
        endpoint, timeout_s = _check_environment(), min(timeout_s, 3600)

        def client(**timeouts: int) -> Any:
            options = {name: timedelta(seconds=timeout_s * n) for name, n in timeouts.items()}
            return s3_store(
                match[1],
                prefix=prefix,
                disable_bulk_delete=True,  # which some S3 servers lack
                client_options=options | {"allow_http": endpoint.startswith("http://")},
                retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=timeout_s)},
            )

        try:
            self._reads = client(connect_timeout=_SILENCE, read_timeout=_SILENCE, timeout=_DOWNLOAD)
            # A server sends nothing during an upload, so uploads cannot have a read timeout.
            self._writes = client(connect_timeout=_SILENCE, timeout=_UPLOAD)
        except (self._error, ValueError) as error:
            raise KVFerryError(f"cannot use {location!r}: {str(error).splitlines()[0]}") from None
        self._listers = ThreadPoolExecutor(_NUM_LISTERS, "kvferry-store-list")
        self._seen = _RecentlySeen()

    def list(self, folders: Sequence[str]) -> list[str]:
        each = map if len(folders) == 1 else self._listers.map
        return [path for paths in each(self._list_folder, folders) for path in paths]

    @contextlib.contextmanager
    def open(self, path: str) -> Iterator[_Download]:
        with self._translated_errors(path):
            reply = self._reads.get(path)

        def fragments() -> Iterator[bytes]:
            with self._translated_errors(path):
                yield from reply.stream(_READ_BYTES)

        yield _Download(reply.meta["size"], fragments())

    def write(
        self, path: str, size_bytes: int, parts: Iterable[bytes | memoryview], used_at_ns: int
    ) -> None:
        failures: list[BaseException] = []

        def copies() -> Iterator[bytes]:
            try:
                yield from map(bytes, parts)
            except Exception as error:
                failures.append(error)
                raise

        if size_bytes <= _MAX_PUT_BYTES:
            data = bytearray()
            for part in parts:
                data += part
            with self._translated_errors():
                self._writes.put(path, data, use_multipart=False)
        else:
            try:
                with self._translated_errors():
                    self._writes.put(
                        path, copies(), chunk_size=_PART_BYTES, max_concurrency=_PARTS_AT_ONCE
                    )
            finally:
                if failures:  # obstore has aborted the upload, and may have changed the error
                    raise failures[0] from None
        self._seen.add(path)

    def touch(self, path: str, used_at_ns: int) -> bool:
        if path not in self._seen:
            try:
                with self._translated_errors(path):
                    self._reads.head(path)
            except FileNotFoundError:
                return False
            self._seen.add(path)
        return True

    def delete(self, path: str) -> None:
        try:
            with contextlib.suppress(FileNotFoundError), self._translated_errors(path):
                self._reads.delete(path)
        finally:
            self._seen.clear()

    def walk(self) -> Iterator[Entry]:
        with self._translated_errors():
            for batch in self._reads.list(chunk_size=MAX_LISTED):
                for each in batch:
                    written_at_ns = int(each["last_modified"].timestamp() * 1e9)
                    yield Entry(written_at_ns, each["path"], each["size"])

    def close(self) -> None:
        self._listers.shutdown(wait=False, cancel_futures=True)

    def _list_folder(self, folder: str) -> Sequence[str]:
        expected = self._seen.within(folder)
        with self._translated_errors():
            batch = next(self._reads.list(folder, chunk_size=MAX_LISTED), ())
        paths = [each["path"] for each in batch]
        if len(paths) < MAX_LISTED and not set(expected).issubset(paths):
            self._seen.clear()
        return paths

    @contextlib.contextmanager
    def _translated_errors(self, path: str | None = None) -> Iterator[None]:
        """Turn obstore's errors into `OSError`, or `FileNotFoundError` if `path` is missing."""
        try:
            yield
        except (self._error, OSError, ValueError) as error:
            if path and isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                if path in self._seen:
                    self._seen.clear()
                raise FileNotFoundError(f"{self._location} has no {path}") from None
            raise OSError(f"{self._location}: {_describe(error)}") from None


def _check_environment() -> str:
    """Refuse what would make obstore panic at the first request. Returns the endpoint, if any."""
    for name in _HEADER_VARIABLES:
        if not re.fullmatch(r"[!-~]*", os.environ.get(name, "")):
            raise KVFerryError(f"{name} must be printable ASCII, with no space or line break")
    for name in _ENDPOINT_VARIABLES:
        if name in os.environ:
            match = _ENDPOINT.fullmatch(os.environ[name])
            if not match or int(match[2] or 0) > 65535:
                raise KVFerryError(f"{name} must be like https://HOST or http://HOST:PORT")
            return os.environ[name]
    return ""


_CAUSES = {
    "latest/api/token": "found no credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "redirect without LOCATION": "the bucket is in another region: set AWS_REGION",
    "timed out|TimedOut": "the server did not answer in time",
    "ConnectionRefused": "the server refused the connection",
    "dns error": "the server's name could not be resolved",
    "[Cc]ertificate": "the server's certificate is not trusted",
    "BadSegment|EmptySegment": "an object has a name that obstore cannot handle",
    "HTTP error|Reqwest": "the connection failed",
}


def _describe(error: Exception) -> str:
    """Describe an error in our own words, since S3's text can quote a key id or a token."""
    text = str(error)
    if status := re.search(r"status code: ([0-9]{3})", text):
        code = re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)
        hint = ": check the AWS_* credentials" if status[1] in ("401", "403") else ""
        return f"the server answered {status[1]}{f' {code[1]}' if code else ''}{hint}"
    causes = (cause for pattern, cause in _CAUSES.items() if re.search(pattern, text))
    return next(causes, f"a request failed with {type(error).__name__}")
