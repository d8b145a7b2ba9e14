"""Every operation, in seeded random order, against a simple model, with real page contents.

KVFERRY_CACHE_SEEDS runs more seeds. A failing seed replays: copies between tiers run in the
background, but the manager only learns of them in `settle`.
"""

import os
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest

from kvferry.cache import (
    Cleared,
    PageMoved,
    PageRemoved,
    PageStored,
    Priority,
    Sequence,
    SequenceState,
    Tier,
)
from kvferry.memory import NO_PAGE, Content
from tests.cache.contents import (
    Contents,
    assert_clean,
    group,
    kv_values,
    make_manager,
    page_bytes,
    settle,
    state_group,
    unequal_group,
)
from tests.cache.scratch import corrupt_scratch_files

NUM_SEEDS = int(os.environ.get("KVFERRY_CACHE_SEEDS", "32"))
SIZE = 4
WAITING, LOADING, ACTIVE, SUSPENDED = SequenceState


@dataclass(eq=False)
class Request:
    sequence: Sequence
    tokens: list[int]
    scope: str = ""
    """Salt, adapter and the number of clears before admission: all that KV depends on."""
    awaits_handoff: bool = False
    snapshot_at: int | None = None
    pinned: list[np.ndarray] | None = field(default=None, repr=False)

    @property
    def values(self):
        return kv_values(self.tokens, self.scope, self.sequence.contents)

    def key(self, num_tokens):
        """All that the KV of that prefix depends on."""
        contents = tuple(each for each in self.sequence.contents if each.start < num_tokens)
        return self.scope, tuple(self.tokens[:num_tokens]), contents


class Machine:
    def __init__(self, seed, device, folder):
        self.random = rng = random.Random(seed)
        self.folder, self.unit = folder, page_bytes(device)
        # No page is a whole number of chunks.
        full = group(device, row_bytes=96)
        windowed = group(
            device,
            row_bytes=40,
            layers=(2, 3, 4),
            dtype="bfloat16",
            window=rng.choice([1, 4, 7, 10]),
            sink_tokens=rng.choice([0, 0, 3, 4]),
        )
        latent = group(device, row_bytes=300, layers=(5,), num_buffers=1)
        state, other_state = state_group(device, num_rows=9), state_group(device, num_rows=2)
        groups = [
            [full],
            [full, windowed],
            [windowed],
            [windowed, latent, full],
            [full, state],
            [state],
            [state, windowed],
            [unequal_group(device), other_state, windowed, state],
        ][seed % 8]
        self.is_ample = seed % 6 == 0
        self.has_state = state in groups
        self.now_s = 0
        self.manager = make_manager(
            device,
            groups,
            size_bytes=(250 if self.is_ample else rng.randint(5, 14) * len(groups)) * self.unit,
            host_size_bytes=rng.choice([0, 6, 20]) * self.unit,
            disk_size_bytes=rng.choice([0, 8, 30]) * self.unit,
            disk_dir=str(folder),
            index_slots=5,
            eviction=rng.choice(["lru", "adaptive"]),
            reuse=rng.choice(["partial", "partial", "pages"]),
            on_events=self.mirror_events,
            clock=lambda: self.now_s,
        )
        self.first_quotas = {t: s.quota_bytes for t, s in self.manager.stats().tiers.items()}
        self.contents = Contents(self.manager)
        self.requests, self.prompts = [], []
        self.committed = set()
        """The model: the key of every prefix whose KV was ever committed."""
        self.mirror = {}
        self.num_clears = 0
        self.done = Counter()

    def mirror_events(self, events):
        for event in events:
            match event:
                case PageStored():
                    assert (event.group, event.hash) not in self.mirror
                    self.mirror[event.group, event.hash] = Tier.DEVICE
                case PageMoved():
                    assert self.mirror[event.group, event.hash] == event.source
                    self.mirror[event.group, event.hash] = event.target
                case PageRemoved():
                    assert self.mirror.pop((event.group, event.hash)) == event.tier
                case Cleared():
                    self.mirror.clear()

    def pick(self, *states, where=lambda request: True):
        fitting = [r for r in self.requests if r.sequence.state in states and where(r)]
        return self.random.choice(fitting) if fitting else None

    def pick_running(self):
        return self.pick(
            ACTIVE, where=lambda r: r.sequence.index_slot is not None and not r.awaits_handoff
        )

    def new_tokens(self, most):
        return [self.random.randrange(3) for _ in range(self.random.randint(1, most))]

    def commit(self, request, end):
        self.manager.commit(request.sequence, end)
        if request.snapshot_at != end:
            request.snapshot_at = None
        self.committed.update(map(request.key, range(end + 1)))

    # Operations

    def arrive(self):
        rng = self.random
        if len(self.requests) >= 8:
            return
        earlier, contents = rng.choice(self.prompts[-12:]) if self.prompts else ([], ())
        tokens = earlier[: rng.choice([40, rng.randint(0, 30)])] + self.new_tokens(14)
        start = rng.randrange(8)
        priorities = [
            Priority(start, rng.choice([None, start + 6]), rng.randint(-2, 2)),
            Priority(0, rng.choice([None, 5]), rng.randint(1, 3), duration_s=rng.randrange(9)),
        ]
        if rng.random() < 0.15:
            at = rng.randrange(len(tokens))
            contents = [Content(at, at + 3, rng.choice([b"cat", b"dog"]))]
        sequence = Sequence(
            tokens,
            salt=rng.choice([None] * 7 + ["a"]),
            adapter=rng.choice([None] * 7 + ["a"]),
            priorities=[each for each in priorities if rng.random() < 0.2],
            contents=[each for each in contents if each.end <= len(tokens)],
        )
        self.prompts.append((tokens, sequence.contents))
        self.requests.append(Request(sequence, tokens))
        self.admit()

    def admit(self):
        if not (request := self.pick(WAITING)):
            return
        manager, sequence = self.manager, request.sequence
        request.scope = f"{sequence.salt}/{sequence.adapter}/{self.num_clears}"
        request.pinned = request.snapshot_at = None
        request.awaits_handoff = handoff = self.random.random() < 0.25
        step = None if handoff else self.random.choice([None, 3, 9])
        before, probed = manager.stats(), manager.probe(sequence)
        assert manager.stats() == before
        if not manager.prepare_context(sequence, step_tokens=step, handoff=handoff):
            assert manager.stats() == before
            is_alone = all(other.sequence.state is WAITING for other in self.requests)
            assert not (is_alone and manager.can_hold(len(sequence), step))
            self.done["refused"] += 1
            return
        hit = sequence.num_cached
        assert hit < len(sequence)
        assert handoff or hit in (probed, 0 if self.has_state else probed // SIZE * SIZE)
        if any(each.window is None for each in manager.groups):
            known = [n for n in range(1, len(sequence)) if request.key(n) in self.committed]
            assert hit <= max(known, default=0)
            if self.is_ample and len(manager.groups) == 1 and not self.has_state:
                assert hit >= max(known, default=0) // SIZE * SIZE
        self.done["hit"] += hit > 0

    def step(self):
        if not (request := self.pick_running()):
            return
        sequence, start = request.sequence, request.sequence.num_committed
        if start == len(sequence):
            tokens = self.new_tokens(5)
            sequence.extend(tokens)
            request.tokens = request.tokens + tokens
        end = min(len(sequence), start + self.random.randint(1, 12))
        if self.random.random() < 0.8:
            end = min(end, self.manager.next_snapshot(sequence) or end)
        if not self.manager.resize_context(sequence, end):
            return
        self.contents.write(sequence, request.values, start, end)
        least = max(start, 1, *(content.end for content in sequence.contents))
        if self.random.random() < 0.1:  # The step is abandoned with its request.
            self.manager.free_resources(sequence)
            return
        if not request.pinned and least <= end and self.random.random() < 0.3:
            end = self.rewind(request, least, end)
        self.commit(request, end)
        self.prompts.append((request.tokens, sequence.contents))

    def rewind(self, request, least, end):
        """Reject some of the tokens up to `end`, if that can be done. Returns the new end."""
        sequence = request.sequence
        if not self.has_state:
            end = self.random.randint(least, end)
        elif request.snapshot_at == least:
            end = least
        else:
            if least < end:
                with pytest.raises(ValueError, match="only to a snapshot"):
                    self.manager.rewind(sequence, least)
            return end
        self.manager.rewind(sequence, end)
        request.tokens = request.tokens[:end]
        return end

    def snapshot(self):
        if (request := self.pick_running()) and self.manager.snapshot(request.sequence):
            request.snapshot_at = request.sequence.num_committed

    def receive(self):
        if request := self.pick(ACTIVE, where=lambda request: request.awaits_handoff):
            sequence, end = request.sequence, len(request.sequence) - 1
            self.contents.write(sequence, request.values, sequence.num_cached, end, end)
            self.commit(request, end)
            self.manager.unpin(sequence)
            request.awaits_handoff, request.pinned = False, None

    def send(self):
        if request := self.pick_running():
            self.manager.pin(request.sequence)
            request.pinned = self.manager.pages(request.sequence)
            for _ in range(self.random.randrange(3)):
                self.manager.release_index_slot(request.sequence)

    def fork(self):
        if (request := self.pick_running()) and (child := self.manager.fork(request.sequence)):
            self.requests.append(Request(child, request.tokens, request.scope))
            self.done["forked"] += 1

    def suspend(self):
        if (request := self.pick_running()) and self.manager.suspend(request.sequence):
            assert not request.pinned

    def resume(self):
        if request := self.pick(SUSPENDED):
            self.done["resumed"] += self.manager.resume(
                request.sequence, self.random.choice([0, len(request.tokens) + 1])
            )

    def free(self):
        if request := self.pick(*SequenceState):
            for _ in range(self.random.randint(1, 2)):
                self.manager.free_resources(request.sequence)
            if self.random.random() < 0.8:
                self.requests.remove(request)

    def resize(self):
        tier, first = self.random.choice(list(self.first_quotas.items()))
        least = (5 if self.has_state else 3) * self.unit
        if not self.is_ample:
            self.manager.resize(self.random.randint(least, 2 * first), tier)

    def clear(self):
        self.manager.clear()
        self.num_clears += 1

    def corrupt(self):
        settle(self.manager)
        if not self.is_ample:
            corrupt_scratch_files(self.folder, self.random.random())

    def poll(self):
        self.now_s += 1
        settle(self.manager)
        stats = self.manager.stats()
        for tier, counts in stats.tiers.items():
            assert list(self.mirror.values()).count(tier) <= counts.pages.total - counts.pages.free
            assert counts.size_bytes <= counts.quota_bytes or counts.pages.held

    # Invariants

    def check(self):
        manager, stats = self.manager, self.manager.stats()
        states = Counter(request.sequence.state for request in self.requests)
        active = [request for request in self.requests if request.sequence.state is ACTIVE]
        readers, writers = Counter(), []
        for request in active:
            self.check_request(request)
            for index, pages in enumerate(manager.pages(request.sequence)):
                readers.update((index, page) for page in pages if page != NO_PAGE)
                first = 0 if manager.groups[index].state else request.sequence.num_committed // SIZE
                writers += [(index, page) for page in pages[first:] if page != NO_PAGE]
        assert all(readers[page] == 1 for page in writers)
        num_snapshots = sum(bool(request.snapshot_at) for request in active)
        num_held = len(readers) + num_snapshots * sum(each.state for each in manager.groups)
        assert stats.pages.held == num_held or states[LOADING]
        assert stats.pages.held >= num_held
        assert stats.pages.total == sum(
            pool.size_bytes // each.page_bytes(SIZE)
            for pool, each in zip(manager.pools, manager.groups, strict=True)
        )
        assert all(s.pages.held == 0 for t, s in stats.tiers.items() if t is not Tier.DEVICE)
        slots = [r.sequence.index_slot for r in self.requests if r.sequence.index_slot is not None]
        assert stats.index_slots.used == len(set(slots)) == len(slots)
        assert stats.suspended_sequences == states[SUSPENDED]

    def check_request(self, request):
        sequence, pages = request.sequence, self.manager.pages(request.sequence)
        if request.awaits_handoff:
            request.pinned = request.pinned or pages
        else:
            self.contents.check(sequence, request.values, sequence.num_committed)
        history = len(sequence) - 1 if request.awaits_handoff else sequence.num_committed
        for each, numbers in zip(self.manager.groups, pages, strict=True):
            needed = {token // SIZE for span in each.visible(history) for token in span}
            needed |= set(range(history // SIZE, -(-sequence.capacity // SIZE)))
            assert set(np.flatnonzero(numbers != NO_PAGE)) == ({0} if each.state else needed)
        for now, then in zip(pages, request.pinned or (), strict=False):
            now = now[: len(then)]
            assert ((now == then) | (now == NO_PAGE)).all()
        if sequence.index_slot is not None:
            tables = self.manager.page_tables([sequence])
            assert [table[0].tolist() for table in tables] == [row.tolist() for row in pages]

    def run(self, num_steps):
        weights = {
            self.arrive: 14,
            self.admit: 8,
            self.step: 32,
            self.receive: 6,
            self.send: 2,
            self.fork: 3,
            self.snapshot: 8 * self.has_state,
            self.suspend: 4,
            self.resume: 5,
            self.free: 15,
            self.resize: 3,
            self.poll: 8,
            self.corrupt: 1,
            self.clear: 0.3,
        }
        for operation in self.random.choices(list(weights), list(weights.values()), k=num_steps):
            operation()
            self.check()
        for request in self.requests:
            self.manager.free_resources(request.sequence)
        self.poll()
        assert_clean(self.manager)
        self.clear()
        assert all(s.pages.free == s.pages.total for s in self.manager.stats().tiers.values())


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
def test_random_operations_keep_contents_and_conserve_pages(seed, device, tmp_path):
    machine = Machine(seed, device, tmp_path)
    with machine.manager:
        machine.run(500)
        if not machine.done["hit"]:  # A small cache can lose every snapshot before it is used.
            machine.run(1500)
    assert machine.done["hit"]
