import errno
import os
import threading

import pytest

from kvferry.cache import Priority, Sequence, SequenceState, Tier
from kvferry.cache.storage import Storage
from kvferry.errors import KVFerryError
from kvferry.memory import HOST
from tests.cache.contents import (
    Contents,
    assert_clean,
    kv_values,
    make_manager,
    page_bytes,
    prompt,
    serve,
    settle,
)
from tests.cache.scratch import corrupt_scratch_files, scratch_files
from tests.remote import Remote


def tiered(device, folder=None, *, pages=4, host=0, disk=0, **settings):
    unit = page_bytes(device)
    sizes = {"host_size_bytes": host * unit, "disk_size_bytes": disk * unit}
    return make_manager(device, pages=pages, disk_dir=folder and str(folder), **sizes, **settings)


def cached(manager):
    return [tier.pages.cached for tier in manager.stats().tiers.values()]


@pytest.mark.parametrize(("host", "disk"), [(16, 0), (0, 16), (4, 12)])
def test_evicted_pages_move_down_and_come_back(host, disk, device, tmp_path):
    with tiered(device, tmp_path, host=host, disk=disk) as manager:
        contents = Contents(manager)
        hits = [contents.serve(prompt(name, 13)) for name in [1, 2, 3, 4] * 2]
        assert hits == [0] * 4 + [12] * 4
        assert manager.stats().tiers[Tier.DEVICE].moved_in_pages == 12
        assert_clean(manager)


@pytest.mark.parametrize("folder", ["~", b"~"])
def test_the_disk_tiers_folder_may_start_at_home_or_be_bytes(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    disk = {"disk_dir": folder, "disk_size_bytes": 8 * page_bytes()}
    with make_manager(HOST, pages=4, **disk) as manager:
        contents = Contents(manager)
        assert [contents.serve(prompt(name, 13)) for name in (1, 2, 1)] == [0, 0, 12]


def test_a_lower_tier_keeps_its_better_pages():
    manager = tiered(None, host=4)
    serve(manager, prompt(1, 16), priorities=[Priority(0, None, 5)])
    for name in (2, 3, 4):
        serve(manager, prompt(name, 16))
    assert [manager.probe(Sequence(prompt(name, 17))) for name in (1, 3, 4)] == [16, 0, 16]


def test_a_slow_copy_holds_up_only_the_sequences_that_wait_for_it(device, monkeypatch):
    gate, transfer = threading.Event(), Storage.transfer
    monkeypatch.setattr(Storage, "transfer", lambda *args: gate.wait(60) and transfer(*args))
    with tiered(device, pages=6, host=8) as manager:
        contents = Contents(manager)
        running = contents.run(prompt(1, 5))
        contents.serve(prompt(2, 16))
        newcomer = Sequence(prompt(3, 16))
        assert manager.prepare_context(newcomer)
        manager.poll()
        assert newcomer.state is SequenceState.LOADING  # Its pages are still being copied out.
        with pytest.raises(ValueError, match="ACTIVE"):
            manager.page_tables([newcomer])
        assert manager.resize_context(running, 8)
        manager.free_resources(newcomer)
        gate.set()
        assert contents.serve(prompt(2, 16)) == 12


def test_a_suspended_sequence_comes_back_as_it_was(device):
    with tiered(device, host=8, index_slots=1) as manager:
        contents = Contents(manager)
        sequence = contents.run(prompt(1, 14))
        assert manager.suspend(sequence)
        assert cached(manager) == [4, 0]  # Nothing moves until somebody needs the room.
        for name in range(2, 8):
            contents.serve(prompt(name, 16))
        other = contents.run(prompt(9, 4))
        assert not manager.resume(sequence)
        manager.free_resources(other)
        assert not manager.resume(sequence, 17)
        assert manager.resume(sequence, 16)
        settle(manager)
        assert (sequence.num_committed, sequence.capacity) == (14, 16)
        contents.check(sequence, kv_values(prompt(1, 14)), 14)


def test_suspension_is_refused_without_room_below_or_in_a_transfer():
    for host, pinned, expected in [(0, 0, False), (3, 0, False), (4, 1, False), (4, 0, True)]:
        manager, sequence = tiered(None, host=host), Sequence(prompt(1, 16))
        manager.prepare_context(sequence)
        if pinned:
            manager.pin(sequence)
        assert manager.suspend(sequence) is expected


def test_a_suspended_sequence_that_lost_pages_is_admitted_anew(device):
    with tiered(device, host=4) as manager:
        contents = Contents(manager)
        sequence = contents.run(prompt(1, 14))
        manager.suspend(sequence)
        contents.serve(prompt(2, 16))
        manager.resize(2 * page_bytes(device), Tier.HOST)
        assert not manager.resume(sequence)
        assert sequence.state is SequenceState.WAITING
        assert_clean(manager)
        assert contents.serve(prompt(1, 14)) == 8


def test_a_corrupt_page_is_a_counted_miss_for_everyone_who_wanted_it(device, tmp_path):
    with tiered(device, tmp_path, pages=6, disk=16, reuse="pages") as manager:
        contents = Contents(manager)
        contents.serve(prompt(1, 16))
        contents.serve(prompt(2, 24))
        settle(manager)
        corrupt_scratch_files(tmp_path, 0.6)
        readers = [Sequence(prompt(1, 17)) for _ in range(2)]
        assert all(map(manager.prepare_context, readers))
        settle(manager)
        assert [reader.state for reader in readers] == [SequenceState.WAITING] * 2
        assert (manager.stats().corrupt_pages, manager.stats().hit_tokens) == (1, 0)
        assert_clean(manager)
        assert contents.serve(prompt(1, 17)) == 8


@pytest.mark.parametrize("failing", ["posix_fallocate", "pwrite"])
def test_a_full_disk_only_stops_spilling(failing, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with tiered(HOST, tmp_path, disk=32) as manager:
        contents = Contents(manager)
        with monkeypatch.context() as patch:
            patch.setattr(os, failing, full)
            assert [contents.serve(prompt(name, 13)) for name in (1, 2, 1, 2)] == [0] * 4
        assert [contents.serve(prompt(name, 13)) for name in (3, 4, 3)] == [0, 0, 12]


def test_shrinking_the_disk_tier_frees_its_blocks_and_keeps_the_newest(tmp_path):
    with tiered(HOST, tmp_path, disk=32) as manager:
        contents = Contents(manager)
        for name in range(1, 9):
            contents.serve(prompt(name, 16))
        manager.resize(8 * page_bytes(), Tier.DISK)
        assert [link.stat().st_size for link in scratch_files(tmp_path)] == [8 * page_bytes()]
        assert contents.serve(prompt(7, 16)) == 12


class Spiller:
    def __init__(self, folder):
        self.manager = tiered(HOST, folder, disk=16)
        for name in (1, 2):
            Contents(self.manager).serve(prompt(name, 16))


def test_the_disk_tier_is_private_and_leaves_no_file_even_when_killed(tmp_path):
    with Remote(Spiller, tmp_path) as process:
        (file,) = scratch_files(tmp_path, process.process.pid)
        assert (file.stat().st_size, file.stat().st_mode & 0o077) == (4 * page_bytes(), 0)
        assert not list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def test_a_missing_folder_is_named_and_leaks_nothing(tmp_path):
    before = len(os.listdir("/proc/self/fd"))
    with pytest.raises(KVFerryError, match=r"disk cache in .*absent.*No such file"):
        tiered(HOST, tmp_path / "absent", host=4, disk=4)
    assert len(os.listdir("/proc/self/fd")) <= before
