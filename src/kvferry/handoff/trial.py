"""Chooses a link's transport by a trial copy.

Every transceiver keeps a *probe*: some random bytes with a known checksum. A receiver reads the
source's probe through each transport in turn, which shows both that it works and how fast it is.
"""

import time
from collections.abc import Sequence

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.handoff.messages import Probe, Profile
from kvferry.handoff.outcome import Link
from kvferry.memory import KVMemory, Pool
from kvferry.memory.checksum import MASK
from kvferry.memory.copier import Copier
from kvferry.memory.spans import Rows
from kvferry.transport.backend import Peer
from kvferry.transport.handshake import Place
from kvferry.transport.link import LinkSocket
from kvferry.transport.node import Node
from kvferry.transport.transfer import Copy, TransferOp

PROBE_BYTES = 16 << 20
_PROBE_PLANES = 16
_PROBE_RUN_TOKENS = 16


def fill_probe(pool: Pool, copier: Copier, memory: KVMemory) -> Probe:
    """Fill `pool` with our probe. This also compiles the kernels before any peer needs them."""
    pool.resize(1)
    noise = copier.host_buffer(PROBE_BYTES)
    noise.view(np.uint64)[:] = np.random.PCG64().random_raw(PROBE_BYTES // 8)
    copier.copy([pool.base], [noise.ctypes.data], [PROBE_BYTES]).synchronize()
    buffers = (buffer for layout in memory.layouts for buffer in layout.group.all_buffers)
    for row_bytes in sorted({buffer.row_bytes for buffer in buffers}):
        rows = _probe_rows(pool.base, row_bytes)
        copier.copy_span(rows, rows).wait()
        copier.run_sums(rows).wait()
        probe = Probe(pool.base, row_bytes, copier.checksum(rows) & MASK)
    if pool.device.is_cuda:
        copier.wake()
    return probe


async def choose(node: Node, link: LinkSocket, peer: Profile, names: Sequence[str]) -> Link:
    """Try the transports in `names`, keep the best one connected, and disconnect the others."""
    place = Place(peer.endpoint.life, peer.endpoint.host, peer.endpoint.port)
    rates: dict[Peer, float] = {}
    notes = []
    for name in names:
        try:
            tried = await (await node.started_backend(name)).connect(link, place)
            rates[tried] = await tried.start(_try, node, tried, peer)
        except (KVFerryError, OSError) as error:
            notes.append(f"{name} cannot be used: {error}")
            continue
        if name == "local" and not tried.detours:  # nothing is faster than mapped memory
            break
    # A transport has `detours` if it cannot reach the peer's KV directly and must use a socket. The
    # probe never needs one, so its rate overstates such a transport, which therefore comes last.
    best = max(rates, key=lambda each: (not each.detours, rates[each]), default=None)
    for name, backend in node.backends.items():
        if best is None or name != best.transport:
            backend.disconnect(link, "another transport was chosen")
    if best is None:
        raise KVFerryError("; ".join(notes))
    if len(names) == 1:
        notes.append("it was asked for by name")
    elif best.transport == "local":
        notes.append("the peer is on this host")
    for each, rate in rates.items():
        notes += [f"{each.transport} goes through a socket, as {why}" for why in each.detours]
        if len(names) > 1 and each.transport != "local":
            notes.append(f"{each.transport} copied at {rate / 1e9:.2f} GB/s")
    return Link(best.transport, "; ".join(notes), rates[best])


async def _try(node: Node, through: Peer, peer: Profile) -> float:
    """Read the probe twice, the first time to warm up. Returns bytes per second."""
    rows = _probe_rows(peer.probe.address, peer.probe.row_bytes)
    plan = [Copy(node.home.device, None, peer.device, rows)]
    for _ in range(2):
        started = time.perf_counter()
        if (await through.transfer(TransferOp.READ, plan)) & MASK != peer.probe.checksum:
            raise KVFerryError("a trial copy brought the wrong bytes")
    return rows.size_bytes / (time.perf_counter() - started)


def _probe_rows(address: int, row_bytes: int) -> Rows:
    """Describe a probe as planes and token runs, so that it is copied the way that KV is."""
    num_tokens = PROBE_BYTES // (_PROBE_PLANES * row_bytes)
    first_tokens = np.arange(0, num_tokens, _PROBE_RUN_TOKENS)
    return Rows(
        planes=address + np.arange(_PROBE_PLANES) * num_tokens * row_bytes,
        runs=first_tokens * row_bytes,
        token_stride=row_bytes,
        row_bytes=row_bytes,
        num_tokens=np.diff(first_tokens, append=num_tokens),
        first_tokens=first_tokens,
        plane_keys=np.arange(_PROBE_PLANES) << 20,
    )
