"""The deployment key, which authenticates peers and signs tickets."""

import contextlib
import functools
import hmac
import logging
import os
import secrets
import select
import stat
import tempfile
import warnings
from pathlib import Path

from kvferry.errors import KVFerryError

logger = logging.getLogger(__name__)

MIN_KEY_BYTES = 16
MAX_KEY_BYTES = 4096

# The program that writes a key into a named pipe may start a moment after its reader.
_WRITER_WAIT_S = 3.0


def load_key(path: str | os.PathLike[str] | None = None) -> bytes:
    """Read the deployment key, which authenticates peers and signs tickets.

    With no `path`, this reads the user's default key, `kvferry/key` under `$XDG_CONFIG_HOME` or
    `~/.config`, and creates it on first use. The file may be a pipe. A byte-order mark and white
    space around the key are ignored.

    Raises `KVFerryError` if the file cannot be read, if the key is not 16 to 4,096 bytes long, or
    if other users have access to the default key. If they can read a file that you name, it only
    logs a warning.
    """
    file = _user_key_file() if path is None else Path(os.path.expanduser(path))
    try:
        if path is None:
            _ensure_key(file)
        content, mode = _read(file)
    except OSError as error:
        raise KVFerryError(
            f"cannot use the key file {file}: {error.strerror}; name another with --key-file"
        ) from error
    if path is None and mode & 0o077:
        raise KVFerryError(f"other users can read the key file: run chmod 600 {file}")
    if stat.S_ISFIFO(mode) and not content:
        raise KVFerryError(
            f"the key file {file} is a pipe, and nothing wrote a key to it: start its writer "
            "first, or name a regular file with --key-file"
        )
    key = content.removeprefix(b"\xef\xbb\xbf").strip()
    if len(key) < MIN_KEY_BYTES or len(content) > MAX_KEY_BYTES:
        raise KVFerryError(
            f"the key in {file} must have {MIN_KEY_BYTES} to {MAX_KEY_BYTES} bytes; "
            "make one with: openssl rand -hex 32"
        )
    if mode & (stat.S_IRGRP | stat.S_IROTH):
        logger.warning(
            "other users can read the key file, and so could read this deployment's KV: "
            "run chmod 600 %s",
            file,
        )
    return key


def use_key(key: bytes | None) -> bytes:
    """Check a public function's `key` argument, and return a copy of it or the default key.

    Call it directly from that function, so that its warnings point at the user's line.
    """
    if key is None:
        return load_key()
    try:
        # An empty string is what an unset environment variable gives.
        copy = b"" if isinstance(key, str) and not key else memoryview(key).tobytes()
    except TypeError:
        raise TypeError(
            f"key must be bytes, not {type(key).__name__}: encode text with key.encode(), "
            "or read a key file with load_key(path)"
        ) from None
    if not copy:
        message = "key is empty, so this user's default key is used: pass None to ask for that"
        warnings.warn(message, stacklevel=3)
        return load_key()
    if len(copy) < MIN_KEY_BYTES:
        message = (
            f"a key of {len(copy)} bytes is easy to guess: use at least {MIN_KEY_BYTES}, "
            "such as secrets.token_bytes(32)"
        )
        warnings.warn(message, stacklevel=3)
    return copy


def sign(key: bytes, purpose: str, message: bytes = b"") -> bytes:
    """An HMAC of the message. `purpose` is signed too, so it cannot be replayed for another use."""
    signer = _signer(key, purpose).copy()
    signer.update(message)
    return signer.digest()


@functools.lru_cache(16)
def _signer(key: bytes, purpose: str) -> hmac.HMAC:
    """An HMAC with its key set up. It is cached because that takes longer than signing a ticket."""
    return hmac.new(key, purpose.encode() + b"\0", "sha256")


def derive_token(key: bytes, purpose: str) -> str:
    """A bearer token that proves knowledge of the key without revealing it."""
    return sign(key, "token", purpose.encode()).hex()


def _user_key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvferry" / "key"


def _ensure_key(file: Path) -> None:
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linking is atomic, so workers that start together all read one whole key.
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, file)


def _read(file: Path) -> tuple[bytes, int]:
    """Return a file's content, cut off one byte past the limit, and its mode."""
    # Without O_NONBLOCK, opening a pipe that has no writer would wait for ever.
    with open(file, "rb", opener=lambda name, how: os.open(name, how | os.O_NONBLOCK)) as stream:
        mode = os.fstat(stream.fileno()).st_mode
        if stat.S_ISFIFO(mode):
            arrival = select.poll()
            arrival.register(stream, select.POLLIN)
            arrival.poll(1000 * _WRITER_WAIT_S)
        # A blocking read waits for a writer that is slow, and ends at once if there is none.
        os.set_blocking(stream.fileno(), True)
        return stream.read(MAX_KEY_BYTES + 1), mode
