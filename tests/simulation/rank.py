"""One life of one rank of a sharded engine: real hand-off logic under a pretend engine.

A page that is not in use holds poison. So a read after a release brings wrong KV, and a write after
one is found when the page is next taken, or at the end.
"""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from msgspec.structs import replace

from kvferry.handoff import Failure
from kvferry.handoff.core import HandoffCore
from kvferry.memory import HOST, KVMemory, LayerGroup, PageLayout
from tests.simulation.clock import Process
from tests.simulation.fabric import LateEvent, SimulatedFabric
from tests.simulation.node import KEY, leftovers

MODEL_ID = "sharded"
MAX_TOKENS = 30
MAX_JOBS = 5
MAX_BUFFERS, MAX_WORDS = 4, 3
"""The whole model's KV is an array of `[token, layer, buffer, head, word]`. Each buffer is the
first heads and words of its part."""

_POISON = 0xDEADBEEF


@dataclass(frozen=True)
class Shard:
    name: str
    rank: int
    num_ranks: int
    groups: tuple[LayerGroup, ...]
    tokens_per_page: int
    is_token_major: bool

    @property
    def planes(self):
        buffers = [(group.layers, buffer) for group in self.groups for buffer in group.all_buffers]
        return {(n, b.role, head) for layers, b in buffers for n in layers for head in b.heads}


class Pages:
    """One layer group's memory. The full pages of a common stem stay in it, and keep their sums."""

    def __init__(self, group, shard, stem):
        self.group, self.size = group, shard.tokens_per_page
        self._heads = [each.heads for each in group.all_buffers]
        num_pages = (MAX_JOBS + 1) * -(-MAX_TOKENS // self.size)
        order = (2, 0, 1, 3, 4) if shard.is_token_major else (0, 2, 3, 1, 4)
        self._buffers, self.extents = [], []
        """Each is indexed by [page, token, layer, head, word]."""
        for each in group.all_buffers:
            shape = num_pages, self.size, len(group.layers), each.num_heads, each.row_bytes // 4
            memory = np.full([shape[axis] for axis in order], _POISON, np.uint32)
            self._buffers.append(memory.transpose(np.argsort(order)))
            self.extents.append((memory.ctypes.data, memory.nbytes))
        strides = [(rows.strides[0], rows.strides[3], rows.strides[1]) for rows in self._buffers]
        self.layout = PageLayout(
            group=group,
            tokens_per_page=self.size,
            bases=[
                rows.ctypes.data + index * rows.strides[2]
                for index in range(len(group.layers))
                for rows in self._buffers
            ],
            page_stride=strides[0][0],
            head_stride=strides[0][1],
            token_stride=strides[0][2],
            buffer_strides=strides if group.buffers else (),
            num_pages=num_pages,
        )
        self.records = [SimpleNamespace(sums=None) for _ in range(len(stem) // self.size)]
        self._free = list(range(len(self.records), num_pages))
        self.write(np.arange(len(self.records)), stem, 0, len(self.records) * self.size)

    def take(self, num_tokens, num_common):
        """The pages that were freed last go first. Those behind the window are left out."""
        table = np.full(-(-num_tokens // self.size), -1)
        for index in sorted({*(self._visible(num_tokens, 0, num_tokens) // self.size).tolist()}):
            table[index] = index if index < num_common // self.size else self._free.pop()
        self.check_untouched(self._own(table))
        return table

    def free(self, table):
        own = self._own(table)
        for rows in self._buffers:
            rows[own] = _POISON
        self._free += own.tolist()

    def write(self, table, kv, start, end):
        tokens = np.arange(start, end)
        tokens = tokens[table[tokens // self.size] >= 0]
        for rows, values in self._with_values(kv[tokens]):
            rows[table[tokens // self.size], tokens % self.size] = values

    def holds(self, table, kv):
        tokens = self._visible(len(kv), 0, len(kv))
        where = table[tokens // self.size], tokens % self.size
        pairs = self._with_values(kv[tokens])
        return all(np.array_equal(rows[where], values) for rows, values in pairs)

    def size_bytes(self, num_tokens, start):
        return len(self._visible(num_tokens, start, num_tokens)) * self.group.token_bytes

    def check_untouched(self, pages=None):
        for rows in self._buffers:
            found = rows[self._free if pages is None else pages]
            assert (found == _POISON).all(), "a page was written after it was released"

    def _own(self, table):
        return table[table >= len(self.records)]

    def _with_values(self, kv):
        ours = kv[:, self.group.layers]
        for index, (rows, heads) in enumerate(zip(self._buffers, self._heads, strict=True)):
            yield rows, ours[:, :, index, heads.start : heads.stop, : rows.shape[-1]]

    def _visible(self, total, start, end):
        window, sinks = self.group.window or total + 1, self.group.sink_tokens
        return np.array([t for t in range(start, end) if t < sinks or t > total - window], int)


class States:
    """A state group's memory. The state is made of the last token's KV, and its buffers differ."""

    def __init__(self, group, shard, _):
        self.group = group
        self._memory = np.full((MAX_JOBS + 1, group.page_bytes(1) // 4), _POISON, np.uint32)
        self.extents = [(self._memory.ctypes.data, self._memory.nbytes)]
        self.records = [SimpleNamespace(sums=None) for _ in self._memory]
        """These outlive the bytes of their pages, so a source must never keep sums in them."""
        layout = PageLayout.packed(group, shard.tokens_per_page, self._memory.ctypes.data)
        self.layout = replace(layout, num_pages=len(self._memory))
        self._free = list(range(len(self._memory)))

    def take(self, *_):
        self.check_untouched(table := [self._free.pop()])
        return table

    def free(self, table):
        self._memory[table] = _POISON
        self._free += table

    def write(self, table, kv, _, end):
        if end:
            self._memory[table] = self._state(kv[end - 1])

    def holds(self, table, kv):
        return not len(kv) or np.array_equal(self._memory[table[0]], self._state(kv[-1]))

    def size_bytes(self, num_tokens, _):
        return self._memory[0].nbytes if num_tokens else 0

    def check_untouched(self, pages=None):
        found = self._memory[self._free if pages is None else pages]
        assert (found == _POISON).all(), "a page was written after it was released"

    def _state(self, token):
        parts = [
            token[layer, 0, head, 0] + np.arange(each.num_rows * each.head_dim, dtype=np.uint32)
            for layer in self.group.layers
            for each in self.group.buffers
            for head in each.heads
        ]
        return np.concatenate(parts)


class Rank:
    """It polls only when it is told of news, so a missed wake-up is a hang."""

    def __init__(self, shard, stem, clock, network, **settings):
        self.shard = shard
        self.process = Process(clock)
        self.fabric = SimulatedFabric(network, self.process, shard.name)
        self.pools = [(States if g.state else Pages)(g, shard, stem) for g in shard.groups]
        self.parts = {}
        self._clock, self._network = clock, network
        self._idle_at = 0.0
        layouts = [pool.layout for pool in self.pools]
        extents = [extent for pool in self.pools for extent in pool.extents]
        self.core = HandoffCore(
            KVMemory(HOST, layouts, extents, sealed_pages=self._sealed_pages),
            MODEL_ID,
            self.fabric,
            KEY,
            rank=shard.rank,
            num_ranks=shard.num_ranks,
            on_progress=lambda: self.process.after(network.delay_s(), self.poll),
            **settings,
        )

    def offer(self, part):
        job = part.job
        part.tables = [pool.take(len(job.kv), job.num_common) for pool in self.pools]
        self._begin(part, self.core.offer(job.ticket))

    def publish(self, part, start, end, payload):
        if not part.is_released:
            after = self._write(part, part.job.kv, start, end)
            self.core.publish(part.handoff, part.tables, end, after, payload)

    def expect(self, part):
        self._begin(part, self.core.expect(part.job.ticket, part.job.prompt))

    def receive(self, part):
        """The engine writes the tokens that it has, and rubbish for the others and for state."""
        if not part.is_released:
            job = part.job
            part.tables = [pool.take(len(job.kv), 0) for pool in self.pools]
            kv = np.concatenate([job.kv[: job.start], ~job.kv[job.start :]])
            after = self._write(part, kv, 0, len(kv))
            self.core.receive(part.handoff, part.tables, job.start, after)

    def poll(self):
        progress = self.core.poll()
        for news in (progress.received, progress.sent, progress.failed):
            for handoff, outcome in news.items():
                part = self.parts[handoff]
                assert part.outcome is None, f"{part} ended twice"
                part.outcome, part.ended_at = outcome, self._clock.now
                if not (part.is_source or isinstance(outcome, Failure)):
                    self._check_received(part)
        for part in map(self.parts.get, progress.released):
            assert part.outcome is not None, f"{part} was released before it ended"
            assert not part.is_released, f"{part} was released twice"
            part.is_released = True
            self._network.counts["quarantined"] += part.ended_at < self._clock.now
            for pool, table in zip(self.pools, part.tables, strict=False):
                pool.free(table)

    def kill(self):
        """Its memory stays mapped, as it would in a peer."""
        self.process.is_alive = False
        self._network.cut(self.process)

    def check_clean(self):
        for pool in self.pools:
            pool.check_untouched()
        assert not (left := leftovers(self.core, self.fabric)), f"{self.shard.name} keeps {left}"

    def _begin(self, part, handoff):
        part.handoff, part.began_at = handoff, self._clock.now
        self.parts[handoff] = part

    def _write(self, part, kv, start, end):
        """Writes are done in order, as on a stream, and some only when their event ends."""

        def write():
            for pool, table in zip(
                self.pools, () if part.is_released else part.tables, strict=False
            ):
                is_rubbish = pool.group.state and not part.is_source
                pool.write(table, ~part.job.kv if is_rubbish else kv, start, end)

        network, now = self._network, self._clock.now
        if self._idle_at < now and network.happens(0.6):
            return write()
        self._idle_at = max(self._idle_at + 1e-6, now + network.rng.uniform(0, network.event_s))
        return LateEvent(self._clock, self._idle_at - now, write)

    def _check_received(self, part):
        job, receipt = part.job, part.outcome
        pairs = zip(self.pools, part.tables, strict=True)
        assert all(pool.holds(table, job.kv) for pool, table in pairs), f"wrong KV at {part}"
        size_bytes = sum(pool.size_bytes(len(job.kv), job.start) for pool in self.pools)
        assert (receipt.num_tokens, receipt.size_bytes) == (len(job.kv) - job.start, size_bytes)
        assert receipt.payload == job.payload, f"wrong payload at {part}"
        first, last = self.shard.groups[0], self.shard.groups[-1]
        self._network.counts["states_received"] += last.state
        self._network.counts["only_state_received"] += first.state
        self._network.counts["unequal_received"] += bool(first.buffers) and not first.state

    def _sealed_pages(self, group, first_index, numbers):
        records = self.pools[group].records
        found = [records[number] if number < len(records) else None for number in numbers]
        self._network.counts["kept_sums"] += any(record and record.sums for record in found)
        return found
