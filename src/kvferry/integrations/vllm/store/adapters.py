"""Names a LoRA adapter by its files, because the store outlives the name that a server gives it."""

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
    """The time at which each last changed."""
    digest: Future[str]
    deadline_s: float


class Adapters:
    """The ranks read an adapter's files at times that the connector does not see.

    So the files stand for the weights in use only if they are older than this server. vLLM's prefix
    cache may go by the adapter's name alone, so the name must also never have meant other files.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._started_ns = timeout_s, time.time_ns()
        self._hasher = ThreadPoolExecutor(1, "kvferry-adapters")
        self._by_name: dict[str, _Adapter | None] = {}

    def is_hashing(self, lora: LoRARequest) -> bool:
        """Whether the adapter's first requests should wait a little longer for its digest."""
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
    """An adapter's config and weights, or nothing. Renaming its folder counts as a change."""
    folder = Path(os.path.expanduser(path))
    try:
        weights = sorted(file for file in folder.iterdir() if file.suffix in _SUFFIXES)
        moved_ns = max(folder.lstat().st_ctime_ns, folder.stat().st_ctime_ns)
        files = [folder / "adapter_config.json", *weights] if weights else []
        return {file.resolve(): max(file.stat().st_ctime_ns, moved_ns) for file in files}
    except OSError:
        return {}
