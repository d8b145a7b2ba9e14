"""Two processes that move shuffled pieces of random data between their buffers, and check them."""

import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Self

import numpy as np
import torch
from msgspec import Struct

from kvferry.bench.movers import Mover, make_mover
from kvferry.bench.partner import Partner
from kvferry.errors import KVFerryError
from kvferry.memory import HOST, Device, make_pool
from kvferry.memory.spans import Ints
from kvferry.transport import MemoryDescs, TransferOp

CHUNK_BYTES = 64 << 20
_TURN_S = 0.01
_PATIENCE_S = 2.0
"""A system that has taken this long over a case is not timed on it again."""


class Case(Struct, frozen=True):
    op: TransferOp
    piece_bytes: int
    with_host: bool = False
    """The other process's side is pinned host memory, and ours is the GPU."""

    def order(self, size_bytes: int) -> tuple[Ints, Ints]:
        """Piece `source[i]` goes to place `target[i]`."""
        rng, count = np.random.default_rng(self.piece_bytes), size_bytes // self.piece_bytes
        return rng.permutation(count), rng.permutation(count)


class Side:
    """One process's buffers. Each is the same random source, and then room for a target.

    On a GPU our agents get a VMM pool, and the peers the `cudaMalloc` memory that suits them best.
    """

    def __init__(self, device: Device, size_bytes: int) -> None:
        torch.set_num_threads(1)  # idle OpenMP threads spin, and would slow the next system
        self._device = device
        self._size_bytes = size_bytes
        self._movers: dict[str, Mover] = {}
        generator = torch.Generator(str(device)).manual_seed(0)
        noise = torch.empty(size_bytes // 8, dtype=torch.int64, device=str(device))
        self._noise = noise.random_(generator=generator).view(torch.uint8)
        self._buffers = {"pool": self._filled(self._pool(device))}
        if device.is_cuda:
            self._buffers["plain"] = self._filled(torch.empty_like(self._buffers["pool"]))

    def buffer(self, system: str, on_host: bool = False) -> torch.Tensor:
        if on_host and "host" not in self._buffers:
            self._buffers["host"] = self._filled(self._pool(HOST))
            self._movers[system].register(_whole(self._buffers["host"]))
        if on_host:
            return self._buffers["host"]
        is_ours = system.startswith("kvferry") or not self._device.is_cuda
        return self._buffers["pool" if is_ours else "plain"]

    def open(self, system: str) -> bytes:
        self._movers[system] = mover = make_mover(system)
        mover.register(_whole(self.buffer(system)))
        return mover.describe()

    def connect(self, system: str, description: bytes) -> None:
        self._movers[system].connect(description)

    def attend(self, system: str, is_due: bool) -> None:
        self._movers[system].attend(is_due)

    def descs(self, system: str, case: Case, is_target: bool, on_host: bool) -> MemoryDescs:
        buffer, places = self.buffer(system, on_host), case.order(self._size_bytes)[is_target]
        addresses = buffer.data_ptr() + is_target * self._size_bytes + places * case.piece_bytes
        columns = np.broadcast_arrays(addresses, case.piece_bytes, buffer.device.index or 0)
        return MemoryDescs(_whole(buffer).type, np.column_stack(columns))

    def clear(self, system: str, on_host: bool) -> None:
        self.buffer(system, on_host)[self._size_bytes :].zero_()
        self.synchronize()

    def has_landed(self, system: str, case: Case, on_host: bool) -> bool:
        sources, targets = case.order(self._size_bytes)
        landed = self.buffer(system, on_host)[self._size_bytes :].to(self._noise.device)
        landed, noise = (
            each.view(torch.int64).view(len(sources), -1) for each in (landed, self._noise)
        )
        return all(
            torch.equal(landed[to], noise[source])
            for to, source in zip(
                np.array_split(targets, 16), np.array_split(sources, 16), strict=True
            )
        )

    def time_move(
        self, system: str, op: TransferOp, local: MemoryDescs, remote: MemoryDescs
    ) -> float:
        """From descriptor arrays to completion."""
        ours, theirs, mover = local.array, remote.array, self._movers[system]
        return self._turn(
            lambda: mover.move(op, MemoryDescs(local.type, ours), MemoryDescs(remote.type, theirs))
        )

    def time_limit(self, case: Case) -> float:
        """One contiguous copy of the same bytes."""
        source, target = self._buffers["pool"].chunk(2)
        if case.with_host:
            pinned = torch.empty(self._size_bytes, dtype=torch.uint8, pin_memory=True)
            source, target = (pinned, target) if case.op is TransferOp.READ else (source, pinned)

        def copy() -> None:
            if self._device.is_cuda:
                target.copy_(source, non_blocking=True)
                torch.cuda.synchronize(self._device.index)
            else:
                np.copyto(target.numpy(), source.numpy())

        return self._turn(copy)

    def _turn(self, work: Callable[[], None]) -> float:
        """One system's turn: the median of as many runs as begin within `_TURN_S`."""
        self.synchronize()
        times: list[float] = []
        while sum(times) < _TURN_S:
            started = time.perf_counter()
            work()
            times.append(time.perf_counter() - started)
        return statistics.median(times)

    def synchronize(self) -> None:
        """Also takes the GPU over from the other process, which no system should be charged for."""
        self._noise[:8].sum().item()

    def _pool(self, device: Device) -> torch.Tensor:
        chunk_size = min(CHUNK_BYTES, self._size_bytes)
        pool = make_pool(device, 2 * self._size_bytes, chunk_size)
        pool.resize(pool.reserved_bytes // chunk_size)
        return pool.tensor()[: 2 * self._size_bytes]

    def _filled(self, buffer: torch.Tensor) -> torch.Tensor:
        buffer[: self._size_bytes] = self._noise
        self.synchronize()
        return buffer


class Pair:
    """Neither side is in this process, so that no peer's logs or threads end up here."""

    def __init__(self, device: Device, size_bytes: int) -> None:
        if device.is_cuda:
            torch.cuda.init()  # so that the report names the card
        self._stack = ExitStack()
        self._active = self._stack.enter_context(Partner(Side, device, size_bytes))
        self._passive = self._stack.enter_context(Partner(Side, device, size_bytes))

    def open(self, system: str) -> None:
        description = self._passive.call(Side.open, system)
        self._active.call(Side.open, system)
        self._active.call(Side.connect, system, description)

    def timer(self, system: str, case: Case) -> Callable[[], float]:
        """Run a case once, check every byte of it, and return a function that times it again."""
        active, passive, is_read = self._active, self._passive, case.op is TransferOp.READ
        if system == "limit":
            active.call(Side.time_limit, case)
            return lambda: active.call(Side.time_limit, case)
        local = active.call(Side.descs, system, case, is_read, False)
        remote = passive.call(Side.descs, system, case, not is_read, case.with_host)

        def run() -> float:
            passive.call(Side.attend, system, True)
            seconds = active.call(Side.time_move, system, case.op, local, remote)
            passive.call(Side.attend, system, False)
            return seconds

        target, on_host = (active, False) if is_read else (passive, case.with_host)
        target.call(Side.clear, system, on_host)
        run()
        if not target.call(Side.has_landed, system, case, on_host):
            raise KVFerryError(f"{system} moved the wrong bytes in {case}")
        return run

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()


def interleave(timers: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, float]:
    """The median of each timer's own readings, taken in turns."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(repeats):
        for name, timer in timers.items():
            if sum(times[name]) < _PATIENCE_S:
                times[name].append(timer())
    return {name: statistics.median(each) for name, each in times.items()}


def _whole(buffer: torch.Tensor) -> MemoryDescs:
    return MemoryDescs.on(Device.parse(buffer.device), [(buffer.data_ptr(), len(buffer))])
