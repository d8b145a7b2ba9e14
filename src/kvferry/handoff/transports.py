"""A transceiver's transfer agents, and the trial copies that choose between them."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np

from kvferry.errors import KVFerryError
from kvferry.handoff.messages import Invitation, Unavailable
from kvferry.handoff.outcome import Link
from kvferry.memory import Device, KVMemory, Pool, make_pool
from kvferry.memory.copier import Copier
from kvferry.memory.host import host_array
from kvferry.memory.spans import Rows
from kvferry.transport import (
    Address,
    AgentDesc,
    MemoryDescs,
    TransferAgent,
    TransferOp,
    TransferState,
    make_transfer_agent,
)
from kvferry.transport.factory import BACKENDS
from kvferry.transport.transfer import Copy

Ask = Callable[[str], Invitation]
"""Asks the source for its agent of a transport."""

_PROBE_BYTES = 16 << 20
_PROBE_PLANES = 16
_PROBE_RUN_TOKENS = 16


class Transports:
    """Agents are made when first needed, so peers on one host never pay for starting NIXL."""

    def __init__(
        self, memory: KVMemory, transport: str, address: Address, key: bytes, timeout_s: float
    ) -> None:
        if transport != "auto" and transport not in BACKENDS:
            raise ValueError(f"unknown transport {transport!r}: use auto, {', '.join(BACKENDS)}")
        self._memory = memory
        self._transport = transport
        self._address = address
        self._key = key
        self._timeout_s = timeout_s
        self._row_bytes = memory.layouts[0].group.row_bytes
        self._agents: dict[str, TransferAgent] = {}
        self._lock = threading.Lock()
        with ExitStack() as stack:
            self._probe = stack.enter_context(_make_probe(memory.device))
            self._probe_checksum = self._fill_probe()
            stack.callback(self._close_agents)
            self.agent("tcp" if transport == "auto" else transport)  # a busy port fails start-up
            self._cleanup = stack.pop_all()

    def agent(self, transport: str) -> TransferAgent:
        if self._transport not in ("auto", transport) or transport not in BACKENDS:
            raise KVFerryError(f"it was started with --transport {self._transport}")
        if transport not in self._agents:
            with self._lock:
                if transport not in self._agents:
                    self._agents[transport] = self._make_agent(transport)
        return self._agents[transport]

    def invite(self, transport: str) -> Invitation | Unavailable:
        try:
            desc = self.agent(transport).get_local_agent_desc().serialize()
        except (KVFerryError, OSError) as error:
            return Unavailable(str(error))
        probe = self._probe
        return Invitation(desc, probe.device, probe.base, self._row_bytes, self._probe_checksum)

    def choose(self, peer: str, ask: Ask) -> Link:
        """Load `peer` in the agent that copies from it fastest, and say why that one."""
        rates: dict[str, float] = {}
        notes = []
        for transport in BACKENDS if self._transport == "auto" else [self._transport]:
            try:
                rates[transport] = self._try(transport, peer, ask)
            except (KVFerryError, ValueError, OSError) as error:
                notes.append(f"{transport} cannot be used: {error}")
                continue
            if transport == "local":  # nothing beats one kernel on a mapping
                break
        best = max(rates, key=rates.__getitem__, default=None)
        self.forget(peer, but=best)
        if best is None:
            raise KVFerryError("; ".join(notes))
        if self._transport != "auto":
            notes.append("it was asked for by name")
        elif best == "local":
            notes.append("the peer is on this host")
        else:
            notes += [f"{name} copied at {rate / 1e9:.2f} GB/s" for name, rate in rates.items()]
        notes += [f"through a socket, as {why}" for why in self.agent(best).detours(peer)]
        return Link(best, "; ".join(notes), rates[best])

    def forget(self, peer: str, but: str | None = None) -> None:
        for transport, agent in self._agents.copy().items():
            if transport != but:
                agent.invalidate_remote_agent(peer)

    def close(self) -> None:
        self._cleanup.close()

    def _close_agents(self) -> None:
        with self._lock:
            for agent in self._agents.values():
                agent.close()

    def _make_agent(self, transport: str) -> TransferAgent:
        name = f"transceiver-{secrets.token_hex(4)}"
        agent = make_transfer_agent(
            transport, name, key=self._key, address=self._address, timeout_s=self._timeout_s
        )
        ranges = [*self._memory.extents, (self._probe.base, self._probe.size_bytes)]
        try:
            agent.register_memory(MemoryDescs.on(self._memory.device, ranges))
        except BaseException:
            agent.close()
            raise
        return agent

    def _try(self, transport: str, peer: str, ask: Ask) -> float:
        """Read the peer's probe twice, the first time to warm up. Returns bytes per second."""
        agent, invitation = self.agent(transport), ask(transport)
        agent.load_remote_agent(peer, AgentDesc.deserialize(invitation.agent_desc))
        with _make_probe(self._memory.device) as scratch, ExitStack() as stack:
            descs = MemoryDescs.on(scratch.device, [(scratch.base, scratch.size_bytes)])
            agent.register_memory(descs)
            stack.callback(agent.deregister_memory, descs)
            theirs = _probe_rows(invitation.address, invitation.row_bytes)
            plan = [Copy(scratch.device, theirs.packed(scratch.base), invitation.device, theirs)]
            for _ in range(2):
                started = time.perf_counter()
                status = agent.submit_plan(TransferOp.READ, plan, peer)
                if status.wait() is not TransferState.SUCCESS:
                    raise KVFerryError(status.error)
                seconds = time.perf_counter() - started
                if status.checksum != invitation.checksum:
                    raise KVFerryError("a trial copy brought the wrong bytes")
        return theirs.size_bytes / seconds

    def _fill_probe(self) -> int:
        """Also compiles the kernels, which no peer should have to wait for."""
        probe, copier = self._probe, Copier(self._memory.device, own_stream=True)
        noise = np.frombuffer(np.random.default_rng().bytes(probe.size_bytes), np.uint8)
        if probe.device.is_cuda:
            import torch

            probe.tensor().copy_(torch.from_numpy(noise.copy()))
        else:
            host_array(probe.base, probe.size_bytes)[:] = noise
        for row_bytes in {layout.group.row_bytes for layout in self._memory.layouts}:
            rows = _probe_rows(probe.base, row_bytes)
            copier.copy_span(rows, rows).wait()
            copier.running_sums(rows).wait()
        return copier.checksum(_probe_rows(probe.base, self._row_bytes))


def _make_probe(device: Device) -> Pool:
    pool = make_pool(device, _PROBE_BYTES, _PROBE_BYTES)
    try:
        pool.resize(1)
    except BaseException:
        pool.close()
        raise
    return pool


def _probe_rows(address: int, row_bytes: int) -> Rows:
    """A probe, cut like the pages of a prompt."""
    num_tokens = _PROBE_BYTES // (_PROBE_PLANES * row_bytes)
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
