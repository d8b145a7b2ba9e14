"""Two processes that move shuffled pieces of random data between their buffers, and check them."""

import statistics
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from msgspec import Struct

from kvferry.bench.movers import Mover, make_mover
from kvferry.bench.partner import Partner
from kvferry.bench.turns import time_call
from kvferry.errors import KVFerryError
from kvferry.memory import Device, make_pool
from kvferry.memory.spans import Ints
from kvferry.transport import MemoryDescs, TransferOp

CHUNK_BYTES = 64 << 20
BUDGET_S = 2.0
"""The most time that one system gets for one case; see `take_turns`."""
_TURN_S = 0.01


class Case(Struct, frozen=True):
    op: TransferOp
    piece_bytes: int

    def order(self, size_bytes: int) -> tuple[Ints, Ints]:
        """Return (sources, targets): piece number `sources[i]` goes to place `targets[i]`."""
        rng, count = np.random.default_rng(self.piece_bytes), size_bytes // self.piece_bytes
        return rng.permutation(count), rng.permutation(count)


class Side:
    """One process's buffers. Each has the same random data in its first half, and room for a copy.

    On a GPU our agents get a VMM pool, and the peers the `cudaMalloc` memory that suits them best.
    """

    def __init__(self, device: Device, size_bytes: int) -> None:
        torch.set_num_threads(1)  # Idle OpenMP threads spin, and would slow the next system.
        self._device, self._size_bytes = device, size_bytes
        self._movers: dict[str, Mover] = {}
        generator = torch.Generator(str(device)).manual_seed(0)
        noise = torch.empty(size_bytes // 8, dtype=torch.int64, device=str(device))
        self._noise = noise.random_(generator=generator).view(torch.uint8)
        chunk_size = min(CHUNK_BYTES, size_bytes)
        pool = make_pool(device, 2 * size_bytes, chunk_size)
        pool.resize(pool.reserved_bytes // chunk_size)
        self._ours = pool.tensor()[: 2 * size_bytes]
        self._theirs = torch.empty_like(self._ours) if device.is_cuda else self._ours
        self._ours[:size_bytes] = self._theirs[:size_bytes] = self._noise
        self._synchronize()

    def buffer(self, system: str) -> torch.Tensor:
        return self._ours if system.startswith("kvferry") else self._theirs

    def open(self, system: str) -> bytes:
        self._movers[system] = make_mover(system, _whole(self.buffer(system)))
        return self._movers[system].description

    def connect(self, system: str, description: bytes) -> None:
        self._movers[system].connect(description)

    def set_polling(self, system: str, is_on: bool) -> None:
        self._movers[system].set_polling(is_on)

    def descs(self, system: str, case: Case, is_target: bool) -> MemoryDescs:
        buffer, places = self.buffer(system), case.order(self._size_bytes)[is_target]
        addresses = buffer.data_ptr() + is_target * self._size_bytes + places * case.piece_bytes
        columns = np.broadcast_arrays(addresses, case.piece_bytes, buffer.device.index or 0)
        return MemoryDescs(_whole(buffer).type, np.column_stack(columns))

    def clear(self, system: str) -> None:
        self.buffer(system)[self._size_bytes :].zero_()
        self._synchronize()

    def has_landed(self, system: str, case: Case) -> bool:
        sources, targets = case.order(self._size_bytes)
        landed, noise = (
            each.view(torch.int64).view(len(sources), -1)
            for each in (self.buffer(system)[self._size_bytes :], self._noise)
        )
        batches = zip(np.array_split(targets, 16), np.array_split(sources, 16), strict=True)
        return all(torch.equal(landed[to], noise[source]) for to, source in batches)

    def time_move(
        self, system: str, op: TransferOp, local: MemoryDescs, remote: MemoryDescs
    ) -> float:
        """The time starts from bare arrays, so it includes the checks that `MemoryDescs` makes."""
        ours, theirs, mover = local.array, remote.array, self._movers[system]
        return self._time(
            lambda: mover.move(op, MemoryDescs(local.type, ours), MemoryDescs(remote.type, theirs))
        )

    def time_limit(self) -> float:
        """Time one contiguous copy of the same bytes."""
        source, target = self._ours.chunk(2)

        def copy() -> None:
            if self._device.is_cuda:
                target.copy_(source, non_blocking=True)
                torch.cuda.synchronize(self._device.index)
            else:
                np.copyto(target.numpy(), source.numpy())

        return self._time(copy)

    def _time(self, work: Callable[[], None]) -> float:
        """Repeat `work` for at least `_TURN_S`, and return its median time."""
        self._synchronize()
        times: list[float] = []
        while sum(times) < _TURN_S:
            times.append(time_call(work))
        return statistics.median(times)

    def _synchronize(self) -> None:
        """The kernel also switches the GPU to this process, which no system should pay for."""
        self._noise[:8].sum().item()


class Pair(ExitStack):
    """Two `Side`s in processes of their own, so that no peer's logs or threads end up in ours."""

    def __init__(self, device: Device, size_bytes: int) -> None:
        super().__init__()
        self._active = self.enter_context(Partner(Side, device, size_bytes))
        self._passive = self.enter_context(Partner(Side, device, size_bytes))

    def open(self, system: str) -> None:
        description = self._passive.call(Side.open, system)
        self._active.call(Side.open, system)
        self._active.call(Side.connect, system, description)

    def timer(self, system: str, case: Case) -> Callable[[], float]:
        """Run a case once, check every byte of it, and return a function that times it again."""
        active, passive, is_read = self._active, self._passive, case.op is TransferOp.READ
        if system == "limit":
            active.call(Side.time_limit)
            return lambda: active.call(Side.time_limit)
        local = active.call(Side.descs, system, case, is_read)
        remote = passive.call(Side.descs, system, case, not is_read)

        def run() -> float:
            passive.call(Side.set_polling, system, True)
            seconds = active.call(Side.time_move, system, case.op, local, remote)
            passive.call(Side.set_polling, system, False)
            return seconds

        target = active if is_read else passive
        target.call(Side.clear, system)
        run()
        if not target.call(Side.has_landed, system, case):
            raise KVFerryError(f"{system} moved the wrong bytes in {case}")
        return run


def _whole(buffer: torch.Tensor) -> MemoryDescs:
    return MemoryDescs.on(Device.parse(buffer.device), [(buffer.data_ptr(), len(buffer))])
