"""`kvferry bench transfer`: our agents beside a contiguous copy, NIXL and Mooncake."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack

import numpy as np

from kvferry.bench.pieces import CHUNK_BYTES, Case, Pair, interleave
from kvferry.bench.report import Report, Row, median_seconds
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
        if device.is_cuda:  # a process has one setting of UCX's IPC cache, and we turn that off
            theirs = stack.enter_context(Pair(device, size_bytes))
        opened = {"limit": ours}
        for system in systems or SYSTEMS:
            try:
                if system == "mooncake" and device.is_cuda:
                    raise KVFerryError("it is measured on the host only")
                pair = ours if system.startswith("kvferry") else theirs
                pair.open(system)
                opened[system] = pair
            except (KVFerryError, ImportError) as error:
                notes.append(f"{system} is left out: {error}")

        def measure(name: str, case: Case, names: Iterable[str]) -> None:
            timers = {system: opened[system].timer(system, case) for system in names}
            times = interleave(timers, repeats)
            rows.extend(rate_rows(name, times, size_bytes))

        place = "GPU" if device.is_cuda else "host"
        for op in TransferOp:
            for label, piece_bytes in PIECES.items():
                measure(f"{place} {op.name} {label}", Case(op, piece_bytes), opened)
        if device.is_cuda and "kvferry-local" in opened:
            for op, way in ((TransferOp.WRITE, "to"), (TransferOp.READ, "from")):
                case = Case(op, PIECES["32 KiB"], with_host=True)
                measure(f"GPU {way} pinned host 32 KiB", case, ["limit", "kvferry-local"])
    rows += _split_rows(100_000, repeats) + _split_rows(1_000_000, repeats)
    return Report(f"{size_bytes >> 20} MiB between two processes, shuffled", rows, notes)


def rate_rows(case: str, times: dict[str, float], size_bytes: int) -> list[Row]:
    rows = []
    for system, seconds in times.items():
        details = {"gb_per_s": size_bytes / seconds / 1e9}
        if "limit" in times:
            details["of_limit"] = times["limit"] / seconds
        rows.append(Row(case, system, seconds, details))
    return rows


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
    times = median_seconds(systems, repeats)
    return [Row(f"split {num_pairs:,} pairs", system, seconds) for system, seconds in times.items()]
