"""From a seed to two engines of several ranks each, their hand-offs and their faults.

A calm seed has only datagrams that are lost now and then. A brisk one adds the faults that must be
known at once: cancels, declines, bad copies, cut links and deaths. A stormy one adds those that
only a deadline can find. After the faults, one more hand-off must succeed.
"""

import dataclasses
import itertools
import random
from collections import Counter
from functools import partial
from unittest import mock

import numpy as np

from kvferry.handoff import Payload
from kvferry.handoff.messages import Commit, Done, Standing
from kvferry.handoff.receiver import Receiver
from kvferry.memory import Buffer, LayerGroup
from tests.simulation.clock import Clock
from tests.simulation.fabric import TICK_S, Hazards, Network
from tests.simulation.job import Job
from tests.simulation.rank import MAX_BUFFERS, MAX_JOBS, MAX_TOKENS, MAX_WORDS, Rank, Shard
from tests.simulation.shortcuts import shortcuts

_NUM_LAYERS = 5
_SHAPES = [(1, 1), (1, 1), (2, 1), (2, 1), (1, 2), (1, 3), (2, 2), (4, 1), (2, 3)]
"""Tensor-parallel ranks, and pipeline stages."""
_LONGEST_FAULT_S = 6


def simulate_ranks(seed):
    with shortcuts():
        return Engines(seed).run()


class Engines:
    def __init__(self, seed, shapes=None, **settings):
        self.rng = rng = random.Random(f"ranks {seed}")
        self.weather = ("calm", "brisk", "stormy", "brisk", "stormy")[seed % 5]
        self.clock, self.network = Clock(), Network(rng)
        self.jobs = {}
        self._ranks_by_fabric = {}
        self._random = np.random.default_rng(seed)
        self._is_stormy = is_stormy = self.weather == "stormy"
        self._commit_faults = 0.0
        self._settings = {
            "lease_s": rng.choice([1.2, 2]) if is_stormy else 5,
            "timeout_s": rng.choice([0.8, 3]) if is_stormy else 5,
            "checksum": rng.random() < 0.5,  # or it would hide faults of the protocol
            **settings,
        }
        self.network.tap = self._tap
        self.network.max_delay_s = rng.choice([0.002, 0.03])
        self.network.copy_s = rng.choice([0.002, 0.1])
        self.network.event_s = rng.choice([0.01, 0.2])
        self.network.datagram_loss = rng.choice([0, 0, 0.3])
        self._slice_bytes = rng.choice([600, 1 << 20])
        self._is_mutual = rng.random() < 0.25

        self._num_heads, window = rng.choice([1, 2, 4]), rng.choice([None, 5, 11])
        self._num_buffers = rng.choice([1, 2, MAX_BUFFERS])
        self._windowed = {"window": window, "sink_tokens": rng.choice([0, 3]) if window else 0}
        self._state_layers = rng.choice([(), (0, 3), range(_NUM_LAYERS)])
        self._without_attention = self._state_layers[: rng.choice([0, 2])]
        self._stem = self._new_kv(MAX_TOKENS)
        self.sides = [
            [self._start(shard) for shard in self._shards(name, *shape)]
            for name, shape in zip("pd", shapes or rng.choices(_SHAPES, k=2), strict=True)
        ]

    def run(self):
        def slice_bytes(*_):
            return self._slice_bytes

        with mock.patch.object(Receiver, "_slice_bytes", slice_bytes):
            duration_s = self.rng.choice([0.05, 1])
            for _ in range(self.rng.randint(1, MAX_JOBS - 2)):
                is_backward = self._is_mutual and self.network.happens(0.5)
                self.clock.after(self.rng.uniform(0, duration_s), self.hand_off, is_backward)
            if self.weather != "calm":
                self._add_faults(duration_s + 0.5)
            self.wait(duration_s + 0.5)
            self.settle(must_succeed=self.weather == "calm")
            if self.weather != "calm":
                self._recover()
        self.check_quiet()
        return self._counts()

    def hand_off(self, is_backward=False):
        rng, (sources, receivers) = self.rng, self.sides[:: -1 if is_backward else 1]
        length = rng.choice([0, 1, *rng.choices(range(2, MAX_TOKENS + 1), k=18)])
        common = rng.choice([0, rng.randint(0, length), length])
        kv = np.concatenate([self._stem[:common], self._new_kv(length - common)])
        start = rng.choice([0, 0, 0, *rng.choices(range(length + 1), k=3), length])
        payload = Payload(rng.randrange(99), (1, 2)) if length and rng.random() < 0.6 else None
        job = Job(self.clock, sources, receivers, kv, common, start, payload)
        self.jobs[job.id] = job
        if any(end.is_broken for rank in receivers for end in rank.fabric.ends):
            job.note_loss()  # its claim may go to a link whose cut has not been noticed yet

        ends = sorted([*rng.choices(range(length + 1), k=rng.choice([0, 0, 1, 3])), length])
        carrier, spread_s = rng.choice(job.sources), rng.choice([0.001, 0.2])
        for part in job.sources:
            process, when = part.rank.process, rng.uniform(0, spread_s)
            process.after(when, part.rank.offer, part)
            for first, end in itertools.pairwise([0, *ends]):
                when += rng.uniform(0, spread_s)
                carried = payload if part is carrier and end == length else None
                process.after(when, part.rank.publish, part, first, end, carried)
        queue_s = rng.choice([0, 0, 0.3, 0.3, 1.2 * self._settings["lease_s"] * self._is_stormy])
        for part in job.receivers:
            process, when = part.rank.process, rng.uniform(0, spread_s)
            process.after(when, part.rank.expect, part)
            process.after(when + rng.uniform(queue_s / 2, queue_s), part.rank.receive, part)
        return job

    def wait(self, seconds):
        end = self.clock.now + seconds
        self.clock.at(end, lambda: None)  # time passes even while every process is stopped
        self.clock.run(lambda: self.clock.now >= end, seconds + 1)

    def settle(self, must_succeed):
        """No new fault comes, and every job must end within the deadlines of the protocol."""
        jobs = [job for job in self.jobs.values() if not job.is_judged]
        limit_s = 3 * self._settings["lease_s"] + self._settings["timeout_s"]
        if not self._run_until_over(jobs, 3):
            self._end_faults()
            assert self._run_until_over(jobs, limit_s + _LONGEST_FAULT_S * self._is_stormy), (
                f"something never ends: {[str(job) for job in jobs if not job.is_over]}"
            )
        self._end_faults()
        for job in jobs:
            job.is_judged = True
            self.network.counts += job.check_agreement()
            if self.weather == "brisk":
                self.network.counts["timed_failures"] += job.check_promptness()
            if must_succeed:
                has_succeeded = all(part.has_succeeded for part in job.parts)
                assert has_succeeded, f"with no fault, a hand-off failed: {job}"

    def check_quiet(self):
        self.wait(3 * TICK_S + 4 * self.network.max_delay_s)
        links = Counter(frozenset((end.fabric, end.peer.fabric)) for end in self.network.links())
        for ours, theirs in itertools.combinations(self.sides[0] + self.sides[1], 2):
            pair = frozenset((ours.fabric, theirs.fabric))
            may_copy = (ours in self.sides[0]) != (theirs in self.sides[0])
            most = may_copy and not ours.shard.planes.isdisjoint(theirs.shard.planes)
            assert (pair in self.network.copied) <= links[pair] <= most, (
                f"{links[pair]} links lie between {ours.shard.name} and {theirs.shard.name}"
            )
        for rank in self.sides[0] + self.sides[1]:
            rank.check_clean()

    def _run_until_over(self, jobs, limit_s):
        deadline = self.clock.now + limit_s
        while not (is_over := all(job.is_over for job in jobs)) and self.clock.now < deadline:
            self.wait(TICK_S)
        return is_over

    def _shards(self, name, width, depth):
        """With more ranks than heads, neighbours hold the same head."""
        rng, heads = self.rng, self._num_heads
        edges = [0, *sorted(rng.sample(range(1, _NUM_LAYERS), depth - 1)), _NUM_LAYERS]
        pages = rng.choice([2, 3, 4, 8]), rng.random() < 0.5
        stages = itertools.product(itertools.pairwise(edges), range(width))
        for rank, (stage, column) in enumerate(stages):
            share = {"num_heads": max(heads // width, 1), "first_head": column * heads // width}
            kinds = {}
            for layer in (each for each in range(*stage) if each not in self._without_attention):
                kinds.setdefault(bool(layer % 2 and self._windowed["window"]), []).append(layer)
            groups = tuple(
                LayerGroup(layers=layers, **self._buffers(share), **(self._windowed if odd else {}))
                for odd, layers in kinds.items()
            )
            if layers := [layer for layer in range(*stage) if layer in self._state_layers]:
                sharded = Buffer(role="recurrent", num_rows=40, head_dim=4, dtype="int32", **share)
                replicated = Buffer(role="conv", num_heads=1, head_dim=8, dtype="int32")
                groups += (LayerGroup(layers=layers, buffers=(sharded, replicated), state=True),)
            yield Shard(f"{name}{rank}", rank, width * depth, groups, *pages)

    def _buffers(self, share):
        if self._num_buffers < MAX_BUFFERS:
            return {"head_dim": 2, "dtype": "float32", "num_buffers": self._num_buffers, **share}
        buffers = (
            Buffer(role="k", head_dim=12, dtype="float8_e4m3fn", **share),
            Buffer(role="v", head_dim=8, dtype="float8_e4m3fn", **share),
            Buffer(role="scales", head_dim=2, dtype="float32", **share),
            Buffer(role="index", head_dim=2, dtype="bfloat16", num_heads=1),
        )
        return {"buffers": buffers}

    def _start(self, shard):
        rank = Rank(shard, self._stem, self.clock, self.network, **self._settings)
        self._ranks_by_fabric[rank.fabric] = rank
        return rank

    def _new_kv(self, num_tokens):
        shape = num_tokens, _NUM_LAYERS, self._num_buffers, self._num_heads, MAX_WORDS
        return self._random.integers(1 << 32, size=shape, dtype=np.uint32)

    def _tap(self, kind, sender, receiver, message):
        if isinstance(message, Standing):
            job = self.jobs[message.ticket]
            is_news = message.is_prepared and sender not in job.prepared
            job.note_datagram(kind, sender, message)
            if is_news:
                self._tempt_fate(job)
        elif hasattr(message, "claim"):
            is_answer = message.claim in self._ranks_by_fabric[receiver].parts
            ours, theirs = (receiver, sender) if is_answer else (sender, receiver)
            rank = self._ranks_by_fabric[ours]
            # A claim can leave before `expect` has returned its id.
            job = self.jobs[message.ticket] if hasattr(message, "ticket") else None
            part = rank.parts.get(message.claim) or next(p for p in job.receivers if p.rank is rank)
            part.job.note_message(kind, part, theirs, message)
            if kind == "sent" and isinstance(message, Done | Commit):
                self._tempt_fate(part.job)

    def _tempt_fate(self, job):
        """A commit takes so little time that a fault at a random moment would seldom meet it."""
        if self.network.happens(self._commit_faults / len(job.parts)):
            self.clock.after(self.network.delay_s() / 2, self._fault, job)

    def _add_faults(self, duration_s):
        rng, network = self.rng, self.network
        chances = {field.name: rng.choice([0, 0, 0.05]) for field in dataclasses.fields(Hazards)}
        chances["corrupt"] *= self._settings["checksum"]
        if self._is_stormy:
            network.loses_runs, network.datagram_loss = True, rng.choice([0, 0.3, 0.7])
        else:
            chances["stall"] = chances["stop_receiver"] = 0
        network.hazards = Hazards(**chances)
        self._commit_faults = rng.choice([0, 0.5, 1])
        for _ in range(rng.randint(0, 3)):
            self.clock.after(rng.uniform(0, duration_s), self._fault)

    def _end_faults(self):
        self._commit_faults = 0
        self.network.hazards, self.network.loses_runs = Hazards(), False
        self.network.datagram_loss = min(self.network.datagram_loss, 0.3)

    def _fault(self, job=None):
        rng, open_jobs = self.rng, [job for job in self.jobs.values() if not job.is_over]
        if not open_jobs:
            return
        part = rng.choice((job or rng.choice(open_jobs)).parts)
        process, seconds = part.rank.process, rng.uniform(0, 4)
        faults = [
            *[partial(process.after, 0, self._cancel, part)] * 3,
            partial(process.after, 0, self._decline, part),
            self._cut,
            partial(self._kill, part.rank),
        ]
        if self._is_stormy:
            faults += [
                partial(process.stop_for, seconds),
                partial(part.rank.fabric.cut_off, seconds),
            ] * 2
        rng.choice(faults)()

    def _cancel(self, part):
        if part.handoff is not None:
            part.job.note_cancel(part)
            part.rank.core.cancel(part.handoff)

    def _decline(self, part):
        part.job.note_decline()
        part.rank.core.decline(part.job.ticket)

    def _cut(self):
        for job in self.jobs.values():
            job.note_loss()
        self.network.cut()

    def _kill(self, rank):
        if rank.process.is_alive:
            for job in self.jobs.values():
                job.note_loss(rank)
            rank.kill()
            self.clock.after(self.rng.uniform(0, 1), self._restart, rank)

    def _restart(self, rank):
        side = next(side for side in self.sides if rank in side)
        side[rank.shard.rank] = self._start(rank.shard)
        self.network.counts["restarts"] += 1

    def _recover(self):
        """Once all ranks run and can be reached, a new ticket must work."""
        self.wait(2 * self.network.max_delay_s)

        def is_well():
            return all(
                rank.process.is_running and rank.fabric.cut_off_until < self.clock.now
                for rank in self.sides[0] + self.sides[1]
            )

        while not is_well():
            self.wait(TICK_S)
        self.wait(2 * TICK_S)
        self.network.copied.clear()
        for is_backward in range(1 + self._is_mutual):
            self.hand_off(is_backward)
        self.settle(must_succeed=True)

    def _counts(self):
        counts = self.network.counts
        for job in self.jobs.values():
            read = {source for part in job.receivers for source in part.claimed}
            for part in job.parts:
                if part.has_failed:
                    counts[part.outcome.cause.value] += 1
                elif part.has_succeeded:
                    counts["sent" if part.is_source else "received"] += 1
                    counts["sent_with_no_reader"] += part.is_source and part.rank.fabric not in read
        counts["events"] = self.clock.num_events
        return Counter({f"ranks.{name}": count for name, count in counts.items() if count})
