"""`kvferry bench transfer`: our transfer agents beside a contiguous copy, NIXL and Mooncake."""

from collections.abc import Sequence
from contextlib import ExitStack
from itertools import product

import numpy as np

from kvferry.bench.pieces import BUDGET_S, CHUNK_BYTES, Case, Pair
from kvferry.bench.report import Report, Row, gpu_name, with_rates
from kvferry.bench.turns import take_turns, time_calls
from kvferry.errors import KVFerryError
from kvferry.memory import Device
from kvferry.transport import (
    MemoryDescs,
    MemoryType,
    TransferOp,
    VmmDescSplitter,
    VramRegionInfo,
    VramRegionMap,
)

SYSTEMS = ("kvferry-local", "kvferry-tcp", "kvferry-nixl", "nixl", "nixl-tcp", "mooncake")
PIECES = {"4 KiB": 4 << 10, "32 KiB": 32 << 10, "2 MiB": 2 << 20}
_METHOD = (
    "A time is a median, from descriptor arrays to completion. The limit is one contiguous copy, "
    "on the host by one thread. A split cuts descriptor pairs at the edges of a pool's chunks."
)


def bench_transfer(
    device: Device, size_bytes: int | None = None, systems: Sequence[str] = (), repeats: int = 9
) -> Report:
    size_bytes = size_bytes or (1 << 30 if device.is_cuda else 256 << 20)
    if size_bytes % max(PIECES.values()):
        raise KVFerryError(f"--size must be a multiple of 2 MiB, not {size_bytes} bytes")
    if unknown := set(systems) - set(SYSTEMS):
        raise KVFerryError(f"unknown system {unknown.pop()!r}: use {', '.join(SYSTEMS)}")
    rows, notes = [], []
    with ExitStack() as stack:
        ours = theirs = stack.enter_context(Pair(device, size_bytes))
        if device.is_cuda:  # Our agent turns UCX's IPC cache off, for every agent in its process.
            theirs = stack.enter_context(Pair(device, size_bytes))
        pairs = {"limit": ours}
        for system in systems or SYSTEMS:
            try:
                if system == "mooncake" and device.is_cuda:
                    raise KVFerryError("it is measured on the host only")
                pair = ours if system.startswith("kvferry") else theirs
                pair.open(system)
                pairs[system] = pair
            except (KVFerryError, ImportError) as error:
                notes.append(f"{system} is left out: {error}")
        for op, size in product(TransferOp, PIECES):
            timers = {
                name: each.timer(name, Case(op, PIECES[size])) for name, each in pairs.items()
            }
            case = f"{'GPU' if device.is_cuda else 'host'} {op.name} {size}"
            times = take_turns(case, timers, repeats, budget_s=BUDGET_S)
            rows += with_rates(times, gb_per_s=size_bytes / 1e9, of_limit=times[0].seconds)
    rows += _split_rows(100_000, repeats) + _split_rows(1_000_000, repeats)
    title = f"Moving {size_bytes >> 20} MiB between two processes, in shuffled pieces"
    return Report(title, _METHOD, rows, notes, plotted=("gb_per_s",), gpu=gpu_name(device))


def _split_rows(num_pairs: int, repeats: int) -> list[Row]:
    """Pieces of 32 KiB, anywhere in two pools of 48 GiB whose chunks differ in size."""
    rng, length = np.random.default_rng(0), 32 << 10
    regions = [
        VramRegionInfo(0x7F00_0020_0000, 48 << 30, CHUNK_BYTES),
        VramRegionInfo(0x7E00_0060_0000, 48 << 30, 96 << 20),
    ]
    addresses = [r.base + rng.integers(0, r.total_len - length, num_pairs) for r in regions]
    local, remote = (
        MemoryDescs(MemoryType.VRAM, np.column_stack(np.broadcast_arrays(each, length, 0)))
        for each in addresses
    )
    splitter = VmmDescSplitter(*(VramRegionMap([region]) for region in regions))
    edges = np.arange(regions[0].base, regions[0].end, regions[0].chunk_size)
    systems = {
        "searchsorted": lambda: np.searchsorted(edges, addresses[0]),
        "kvferry": lambda: splitter.split(local, remote),
    }
    return time_calls(f"split {num_pairs:,} pairs", systems, repeats)
