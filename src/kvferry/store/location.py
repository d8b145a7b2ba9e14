"""Opens the medium that a store's location names: a directory or a bucket."""

import re

from kvferry.errors import KVFerryError
from kvferry.store.directory import Directory
from kvferry.store.medium import Medium

DEFAULT_SIZE_BYTES = 100 << 30


def open_medium(location: str, size_bytes: int | None, timeout_s: float) -> Medium:
    """Create the directory if it is missing. A bucket is not contacted, so it may be down."""
    if location.startswith("s3://"):
        if size_bytes is not None:
            raise KVFerryError(
                "a size can be set only for a directory: give the bucket a lifecycle rule, or run "
                "`kvferry store prune`"
            )
        from kvferry.store.bucket import Bucket

        return Bucket(location, timeout_s)
    if not location or re.match(r"\w+://", location):
        raise KVFerryError(f"a store is a directory or s3://BUCKET/PREFIX, not {location!r}")
    return Directory(location, DEFAULT_SIZE_BYTES if size_bytes is None else size_bytes)
