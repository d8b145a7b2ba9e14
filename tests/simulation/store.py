"""The real store on simulated threads, over a medium in memory that is slow and gets damaged."""

import errno
import io
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

from kvferry.engine import saves
from kvferry.store import KVStore, finder, names, staging, stats, store
from tests.simulation.shortcuts import returning

_TIMEOUT_S = 0.5


@contextmanager
def scaled_down():
    """So that a prompt of 40 tokens is several objects, and an object several pieces."""
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(names, "CHUNK_TOKENS", 12))
        stack.enter_context(mock.patch.object(staging, "_HOST_BUFFER_BYTES", 1024))
        stack.enter_context(mock.patch.object(stats.Counters, "_report_soon", returning(None)))
        for module in (names, finder, store, saves):
            stack.enter_context(mock.patch.object(module, "FOLDER_TOKENS", 3))
        yield


class Medium:
    def __init__(self, network):
        self._network = network
        self._objects = {}

    def list(self, folders):
        self._may_fail()
        return [path for each in folders for path in self._objects if path.startswith(each)]

    def open(self, path):
        self._may_fail()
        if path not in self._objects:
            raise FileNotFoundError(path)
        return _Reader(self._objects[path])

    def write(self, path, size_bytes, parts, used_at_ns):
        data = b"".join(map(bytes, parts))
        assert len(data) == size_bytes
        self._may_fail()
        self._objects[path] = data

    def touch(self, path, used_at_ns):
        return path in self._objects

    def delete(self, path):
        self._objects.pop(path, None)

    def close(self):
        return

    def damage(self):
        """Evict some objects, cut them short, change a byte, or put others in their place."""
        rng, paths = self._network.rng, list(self._objects)
        for path in rng.sample(paths, min(len(paths), 4)):
            data, other = self._objects.pop(path), self._objects.get(rng.choice(paths))
            at = rng.randrange(len(data))
            flipped = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
            if damaged := rng.choice([None, data[:at], flipped, flipped, other]):
                self._objects[path] = damaged

    def _may_fail(self):
        if self._network.happens(self._network.hazards.fail / 8):
            raise OSError(errno.EIO, "simulated")


class _Reader(io.BytesIO):
    def __init__(self, data):
        super().__init__(data)
        self.size_bytes = len(data)


def open_store(medium, memory, process, network, on_progress):
    """Its tasks run in any order, and some only long after their jobs have given up on them."""

    def submit(task, *arguments):
        hangs = network.happens(network.hazards.fail / 4)
        process.after(network.rng.uniform(0, 4 * _TIMEOUT_S if hangs else 0.05), task, *arguments)

    threads = returning(SimpleNamespace(submit=submit))
    with (
        mock.patch.object(finder, "open_medium", returning(medium)),
        mock.patch.object(finder, "ThreadPoolExecutor", threads),
        mock.patch.object(store, "ThreadPoolExecutor", threads),
        mock.patch.object(store, "_MAX_THREADS", 1),
    ):
        timing = {"timeout_s": _TIMEOUT_S, "clock": lambda: process.clock.now}
        return KVStore("memory", memory, "hash", on_progress=on_progress, **timing)
