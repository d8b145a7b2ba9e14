"""The deployment key, which authenticates peers and signs tickets."""

import contextlib
import hmac
import os
import secrets
import tempfile
from pathlib import Path

from kvferry.errors import KVFerryError

MIN_KEY_BYTES = 16
MAX_KEY_BYTES = 4096


def load_key(path: str | os.PathLike[str] | None = None) -> bytes:
    """Read a key file; with no path, this user's own, which is made on first use.

    A byte-order mark and white space around the key do not count.
    """
    file = _user_key_file() if path is None else Path(path).expanduser()
    try:
        if path is None:
            _ensure_private_key(file)
        with file.open("rb") as stream:
            content = stream.read(MAX_KEY_BYTES + 1)
    except OSError as error:
        raise KVFerryError(
            f"cannot use the key file {file}: {error.strerror}; name another with --key-file"
        ) from error
    key = content.removeprefix(b"\xef\xbb\xbf").strip()
    if len(key) < MIN_KEY_BYTES or len(content) > MAX_KEY_BYTES:
        raise KVFerryError(
            f"the key in {file} must have {MIN_KEY_BYTES} to {MAX_KEY_BYTES} bytes; "
            "make one with: openssl rand -hex 32"
        )
    return key


def sign(key: bytes, purpose: str, message: bytes = b"") -> bytes:
    """A signature that is worthless for any other purpose."""
    return hmac.digest(key, purpose.encode() + b"\0" + message, "sha256")


def derive_token(key: bytes, purpose: str) -> str:
    """A bearer token that proves the key without giving it away."""
    return sign(key, "token", purpose.encode()).hex()


def _user_key_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvferry" / "key"


def _ensure_private_key(file: Path) -> None:
    if not file.exists():
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Linking is atomic, so workers that start together all read one whole key.
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as draft:
            print(secrets.token_hex(32), file=draft, flush=True)
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, file)
    if file.stat().st_mode & 0o077:
        raise KVFerryError(f"other users can read the key file: run chmod 600 {file}")
