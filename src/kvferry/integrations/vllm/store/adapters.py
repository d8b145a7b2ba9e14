"""Identifies a LoRA adapter by a hash of its files, since the store outlives its `lora_name`."""

from __future__ import annotations

import os
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kvferry.integrations.vllm.identity import hash_files

if TYPE_CHECKING:
    from vllm.lora.request import LoRARequest

_SUFFIXES = (".safetensors", ".bin", ".pt", ".tensors")


class _Adapter(NamedTuple):
    files: dict[Path, int]
    """For each file, when it last changed, in nanoseconds."""
    digest: Future[str]
    deadline_s: float
    """When requests stop waiting for the digest, and go on without the store."""


class Adapters:
    """Hashes each adapter's files once, in the background.

    The connector does not see when the ranks read those files. So the hash stands for the weights
    in use only if the files have not changed since this server started. vLLM's prefix cache may
    know an adapter by its name alone, so that name must also never have referred to other files.
    An adapter that fails either test gets no digest, and its requests do not use the store.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._started_ns = timeout_s, time.time_ns()
        self._hasher = ThreadPoolExecutor(1, "kvferry-adapters")
        self._by_name: dict[str, _Adapter | None] = {}
        """None marks a name that has failed one of the tests, and stays unusable."""

    def is_hashing(self, lora: LoRARequest) -> bool:
        """Return whether the adapter's requests should keep waiting for its digest."""
        adapter = self._by_name.get(lora.lora_name) or self._check(lora)
        return bool(adapter and not adapter.digest.done() and time.monotonic() < adapter.deadline_s)

    def digest(self, lora: LoRARequest) -> str | None:
        adapter = self._check(lora)
        if adapter is None or not adapter.digest.done() or adapter.digest.exception():
            return None
        return adapter.digest.result()

    def _check(self, lora: LoRARequest) -> _Adapter | None:
        name, files = lora.lora_name, _list_files(lora.lora_path)
        is_old = bool(files) and max(files.values()) < self._started_ns
        if is_old and name not in self._by_name:
            digest = self._hasher.submit(hash_files, list(files))
            self._by_name[name] = _Adapter(files, digest, time.monotonic() + self._timeout_s)
        adapter = self._by_name.get(name)
        if adapter is None or adapter.files != files:
            adapter = self._by_name[name] = None
        return adapter


def _list_files(path: str) -> dict[Path, int]:
    """Return the change times of an adapter's config and weights, or {} if it has none here.

    Renaming the folder counts as a change to every file.
    """
    folder = Path(os.path.expanduser(path))
    try:
        weights = sorted(file for file in folder.iterdir() if file.suffix in _SUFFIXES)
        moved_ns = max(folder.lstat().st_ctime_ns, folder.stat().st_ctime_ns)
        files = [folder / "adapter_config.json", *weights] if weights else []
        return {file.resolve(): max(file.stat().st_ctime_ns, moved_ns) for file in files}
    except OSError:
        return {}
