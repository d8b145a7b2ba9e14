"""The quota changes while pages are in use, and while a peer maps them."""

import contextlib
import itertools
import time
from pathlib import Path

import pytest
import torch

from kvferry.cache import Sequence, Tier
from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt, Transceiver
from kvferry.memory import HOST, OutOfMemoryError, record_event
from tests.cache.contents import Contents, group, kv_values, make_manager, page_bytes, prompt, serve
from tests.remote import Remote, eventually

KEY = b"k" * 32


def memfds():
    """By inode, the bytes that each pool's file occupies."""
    sizes = {}
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # Closed by another thread meanwhile.
            if "memfd:kvferry" in str(link.readlink()):
                status = link.stat()
                sizes[status.st_ino] = 512 * status.st_blocks
    return sizes


class Meter:
    """The kernel's or the driver's own figure for the memory of pools made after it."""

    def __init__(self, device):
        self._device, self._others = device, memfds()

    def used_bytes(self):
        if self._device.is_cuda:
            return -torch.cuda.mem_get_info(self._device.index)[0]
        return sum(size for inode, size in memfds().items() if inode not in self._others)


def test_growing_keeps_addresses_and_contents(device):
    with make_manager(device, pages=4) as manager:
        contents, layouts = Contents(manager), manager.memory.layouts
        running = contents.run(prompt(1, 16))
        assert not manager.resize_context(running, 17)
        manager.resize(12 * page_bytes(device))
        assert manager.memory.layouts == layouts
        contents.serve(prompt(2, 32))
        contents.check(running, kv_values(prompt(1, 16)), 16)


def test_growth_can_be_taken_in_steps():
    with make_manager(HOST, pages=4) as manager:
        with pytest.raises(KVFerryError, match="at most"):
            manager.resize(33 * page_bytes(), step_bytes=page_bytes())
        for total, is_done in ((7, False), (10, False), (12, True)):
            assert manager.resize(12 * page_bytes(), step_bytes=3 * page_bytes()) is is_done
            assert manager.stats().pages.total == total


def test_shrinking_moves_live_pages_and_keeps_the_best_cached_ones(device):
    with make_manager(device, pages=16) as manager:
        contents = Contents(manager)
        for name in (1, 2, 3):
            contents.serve(prompt(name, 16))
        running = contents.run(prompt(4, 14))
        assert manager.page_tables([running])[0].min() >= 8
        manager.resize(8 * page_bytes(device))
        assert manager.pools[0].size_bytes == 8 * page_bytes(device)
        assert manager.page_tables([running])[0].max() < 8
        contents.check(running, kv_values(prompt(4, 14)), 14)
        manager.free_resources(running)
        assert contents.serve(prompt(3, 17)) == 16


def test_a_shrink_waits_for_pinned_and_held_pages_but_binds_at_once():
    manager, unit = make_manager(pages=16), page_bytes()
    serve(manager, prompt(1, 32))
    sent = Sequence(prompt(2, 20))
    manager.prepare_context(sent)
    manager.pin(sent)
    pages = manager.pages(sent)[0].tolist()

    def size():
        manager.poll()
        return manager.stats().tiers[Tier.DEVICE].size_bytes // unit

    manager.resize(4 * unit)
    assert (size(), manager.pages(sent)[0].tolist()) == (13, pages)
    assert not manager.prepare_context(Sequence(prompt(3, 4)))
    manager.unpin(sent)
    assert size() == 5
    manager.free_resources(sent)
    assert (size(), manager.max_tokens()) == (4, 16)


def test_a_size_out_of_range_is_refused_and_changes_nothing():
    manager = make_manager(pages=4, max_size_bytes=6 * page_bytes())
    before = manager.stats()
    for size_bytes, tier, message in [
        (0, Tier.DEVICE, "too small for one page"),
        (-1, Tier.DEVICE, "too small for one page"),
        (7 * page_bytes(), Tier.DEVICE, "at most 24,576 bytes"),
        (1 << 20, Tier.HOST, "no host tier"),
    ]:
        with pytest.raises(KVFerryError, match=message):
            manager.resize(size_bytes, tier)
    assert manager.stats() == before


def fail_mapping(patch, manager, failing):
    """The mapping of that number, among all the pools', finds no memory."""
    calls = itertools.count()
    for pool in manager.pools:

        def map_chunk(index, real=pool._map):
            if next(calls) == failing:
                raise OutOfMemoryError("another process took it")
            real(index)

        patch.setattr(pool, "_map", map_chunk)


@pytest.mark.parametrize("failing", range(6))
def test_growth_that_runs_out_of_memory_is_undone(failing, monkeypatch):
    meter = Meter(HOST)
    with make_manager(HOST, [group(), group(window=4)], pages=3) as manager:
        contents = Contents(manager)
        running = contents.run(prompt(1, 7))
        before = manager.stats().tiers, meter.used_bytes()
        fail_mapping(monkeypatch, manager, failing)
        with pytest.raises(OutOfMemoryError):
            manager.resize(12 * page_bytes())
        assert (manager.stats().tiers, meter.used_bytes()) == before
        contents.check(running, kv_values(prompt(1, 7)), 7)


@pytest.mark.parametrize("failing", range(3))
def test_a_request_waits_when_a_passed_chunk_is_lost_to_another_process(failing, monkeypatch):
    with make_manager(HOST, [group(), group(window=1)], pages=6) as manager:
        fail_mapping(monkeypatch, manager, failing)
        sequence = Sequence(prompt(1, 36))
        assert not manager.prepare_context(sequence, handoff=True)
        assert manager.stats().pages.held == 0
        assert manager.prepare_context(sequence, handoff=True)


class Receiver:
    """A decode worker's cache and transceiver."""

    def __init__(self, device):
        self.manager = make_manager(device, reuse="off")
        self.transceiver = Transceiver(self.manager.memory, "model", transport="local", key=KEY)

    def fetch(self, ticket, tokens):
        manager, sequence = self.manager, Sequence([*tokens, 0])
        handoff = self.transceiver.expect(ticket, Prompt(tokens))
        assert manager.prepare_context(sequence, handoff=True)
        after = record_event(manager.memory.device)
        self.transceiver.receive(handoff, manager.pages(sequence), start=0, after=after)
        eventually(lambda: handoff in self.transceiver.poll().released)
        Contents(manager).check(sequence, kv_values(tokens), len(tokens))
        manager.free_resources(sequence)


def test_memory_is_really_returned_and_renewed_while_a_peer_maps_the_pool(device):
    unit = page_bytes(device)
    with Remote(Receiver, device) as peer:
        meter = Meter(device)
        with (
            make_manager(device, pages=256) as manager,
            Transceiver(manager.memory, "model", transport="local", key=KEY) as transceiver,
        ):
            contents = Contents(manager)

            def hand_over(name, while_pinned=lambda: None):
                filler = Sequence(prompt(0, 4 * 250))
                assert manager.prepare_context(filler)
                tokens = prompt(name, 15)
                sequence = contents.run(tokens)
                manager.free_resources(filler)
                manager.pin(sequence)
                ticket = transceiver.issue(Prompt(tokens))
                handoff = transceiver.offer(ticket)
                transceiver.publish(
                    handoff, manager.pages(sequence), 15, after=record_event(device)
                )
                assert manager.pages(sequence)[0].min() >= 8
                while_pinned()
                peer.fetch(ticket, tokens)
                eventually(lambda: handoff in transceiver.poll().released)
                manager.free_resources(sequence)

            def shrink_and_regrow(name):
                full = meter.used_bytes()
                hand_over(name, while_pinned=lambda: manager.resize(8 * unit))
                manager.poll()
                eventually(lambda: manager.stats().tiers[Tier.DEVICE].size_bytes == 8 * unit)
                returned = full - meter.used_bytes()
                manager.clear()
                manager.resize(256 * unit)
                hand_over(name + 10)
                return returned

            hand_over(1)
            # The driver's figure is the whole card's, so other processes spoil the readings for as
            # long as they allocate. The kernel's figure is this pool's alone, and gets one try.
            deadline = time.monotonic() + (60 if device.is_cuda else 0)
            names, returned_pages = itertools.cycle(range(2, 10)), []
            while True:
                returned_pages.append(shrink_and_regrow(next(names)) / unit)
                if returned_pages[-1] == 248:
                    break
                assert time.monotonic() < deadline, f"pages returned: {returned_pages[-50:]}"
