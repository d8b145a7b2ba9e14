"""One life of a worker in simulated time: the real scheduler, cache manager and hand-off logic."""

from dataclasses import dataclass
from unittest import mock

import numpy as np

from kvferry.cache import CacheConfig, KVCacheManager, mover
from kvferry.engine import Scheduler, SchedulerConfig
from kvferry.handoff.core import HandoffCore
from kvferry.memory import HOST
from tests.simulation.clock import Executor, Process
from tests.simulation.fabric import LateEvent, SimulatedFabric
from tests.simulation.model import VOCAB_SIZE, HashModel, layer_groups
from tests.simulation.shortcuts import returning
from tests.simulation.store import open_store

KEY = b"k" * 32


@dataclass(frozen=True)
class Settings:
    window: int | None = None
    sink_tokens: int = 0
    has_state: bool = False
    is_unequal: bool = False
    has_store: bool = False
    cache_tokens: int = 64
    host_bytes: int = 0
    tokens_per_page: int = 4
    reuse: str = "partial"
    index_slots: int = 8
    max_batch_size: int = 8
    max_batch_tokens: int = 16
    on_handoff_failure: str = "recompute"
    lease_s: float = 1.0
    timeout_s: float = 2.0
    checksum: bool = True
    step_s: float = 0.05
    runs_ahead: bool = False
    """Whether a step is launched before the last one's tokens are read, as on a GPU."""
    pauses: float = 0.0
    """How often decoding sits a turn out, as it does beside a busy prefill worker on one GPU."""
    step_faults: float = 0.1
    """How often a step fails, as a share of how often a copy does."""

    @property
    def groups(self):
        return layer_groups(self.window, self.sink_tokens, self.has_state, self.is_unequal)


class _CheckedCache(KVCacheManager):
    def commit(self, sequence, num_tokens):
        super().commit(sequence, num_tokens)
        tokens = np.frombuffer(bytes(sequence.chain.tokens), "<u4")[:num_tokens]
        assert self.model.holds(sequence, tokens), "wrong KV was committed"


class Node:
    """Unlike the real engine it never polls while idle, so a missed wake-up is a hang."""

    def __init__(self, name, settings, clock, network, on_output, medium):
        self.name, self.settings = name, settings
        self.process = process = Process(clock)
        self.steps = []
        self._running = None
        self._network = network
        self._on_output = on_output
        self._between_steps = []
        self._is_awake = self._has_news = False

        executor = Executor(process, network.delay_s)
        with mock.patch.object(mover, "ThreadPoolExecutor", returning(executor)):
            self.cache = _CheckedCache(
                settings.groups, _cache_config(settings), HOST, clock=lambda: clock.now
            )
        self.cache.model = HashModel(self.cache, settings.runs_ahead)
        self.fabric = fabric = SimulatedFabric(network, process, name)
        self.transceiver = HandoffCore(
            self.cache.memory,
            "hash",
            fabric,
            KEY,
            lease_s=settings.lease_s,
            timeout_s=settings.timeout_s,
            checksum=settings.checksum,
            on_progress=self._wake,
        )
        store = None
        if settings.has_store and settings.reuse != "off":
            store = open_store(medium, self.cache.memory, process, network, self._wake)
        self.scheduler = Scheduler(
            _scheduler_config(settings),
            self.cache,
            self.transceiver,
            fabric.now,
            self._fence,
            store,
        )

    @property
    def is_idle(self):
        return self.scheduler.is_idle and not self._is_awake

    def submit(self, request):
        self.scheduler.add(choice := self.scheduler.accept(request))
        self._wake()
        return choice.request_id

    def later(self, action, *arguments):
        self._between_steps.append((action, arguments))
        self._wake()

    def cancel(self, request_id, index=None):
        self.later(self.scheduler.cancel, request_id, index)

    def kill(self):
        """Its memory stays mapped, as it would in a peer."""
        self.process.is_alive = False
        self._network.cut(self.process)

    def check_clean(self):
        stats = self.scheduler.stats()
        held = stats.cache.pages.held, stats.cache.index_slots.used, stats.cache.suspended_sequences
        assert not self.scheduler.num_to_send, f"{self.name} still shows a backlog"
        assert self.scheduler.is_idle, f"{self.name} is not idle: {stats}"
        assert held == (0, 0, 0), f"{self.name} is not clean: {stats.cache}"

    def _fence(self):
        network = self._network
        if network.event_s and network.happens(0.3):
            return LateEvent(self.process.clock, network.rng.uniform(0, network.event_s))
        return None

    def _wake(self):
        self._has_news = True
        if not self._is_awake:
            self._is_awake = True
            self.process.after(0, self._iterate)

    def _iterate(self):
        self._has_news = False
        while self._between_steps:
            action, arguments = self._between_steps.pop(0)
            action(*arguments)
        running, may_launch = self._running, self.settings.runs_ahead or not self._running
        is_paused = self.settings.pauses and self._network.rng.random() < self.settings.pauses
        step = self.scheduler.schedule(not is_paused) if may_launch else None
        self._flush()
        self._running = None
        if step is not None:
            self._check(step)
            self._running = self.cache.model.run(step)  # in stream order: before any later copy
        if running:
            delay_s = self._network.rng.uniform(0, self.settings.step_s)
            self.process.after(delay_s, self._end, running)
        elif self._running:
            self.process.after(0, self._iterate)
        elif self._has_news or self.scheduler.needs_polling or is_paused:
            self.process.after(0.002, self._iterate)
        else:
            self._is_awake = False

    def _check(self, step):
        self.steps.append(step)
        counts = step.counts.tolist()
        assert len(counts) <= self.settings.max_batch_size, "a step has too many rows"
        assert sum(counts) <= self.settings.max_batch_tokens, "a step has too many tokens"

    def _end(self, result):
        if self._network.happens(self._network.hazards.fail * self.settings.step_faults):
            self.scheduler.abort("simulated")
            self._running = None
        else:
            self.scheduler.complete(result)
        self._flush()
        self._iterate()

    def _flush(self):
        for output in self.scheduler.take_outputs():
            self._on_output(self, output)


def leftovers(core, fabric):
    """The kinds of state that a transceiver holds. None may outlast its hand-offs."""
    source, receiver, pages = core._source, core._receiver, core._tracker.pages
    peers = receiver.sources.by_connection.values()
    known = (*source._receivers, *receiver.sources.by_connection)
    held = {
        "offers": source._offers or source._by_handoff,
        "claims": any(peer.claims for peer in source._receivers.values()),
        "intakes": receiver._intakes,
        "legs": any(peer.legs or peer.waiting for peer in peers),
        "copies": receiver._running,
        "leases": fabric.leases,
        "pages": pages._reads or pages._writes,
        "closed links": not all(connection.is_open for connection in known),
    }
    return [kind for kind, state in held.items() if state]


def _cache_config(settings):
    return CacheConfig(
        num_tokens=settings.cache_tokens,
        host_size_bytes=settings.host_bytes,
        tokens_per_page=settings.tokens_per_page,
        index_slots=settings.index_slots,
        reuse=settings.reuse,
    )


def _scheduler_config(settings):
    return SchedulerConfig(
        vocab_size=VOCAB_SIZE,
        max_model_len=1000,
        max_batch_size=settings.max_batch_size,
        max_batch_tokens=settings.max_batch_tokens,
        on_handoff_failure=settings.on_handoff_failure,
    )
