"""Reaching the disk tier's nameless files, through this process's own descriptors."""

import contextlib
import os
from pathlib import Path


def scratch_files(folder, pid="self"):
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(link)
    return found


def corrupt_scratch_files(folder, fraction):
    """Change the byte at that fraction of each file."""
    for link in scratch_files(folder):
        descriptor = int(link.name)
        if size := os.fstat(descriptor).st_size:
            offset = int(size * fraction)
            os.pwrite(descriptor, bytes([os.pread(descriptor, 1, offset)[0] ^ 1]), offset)
