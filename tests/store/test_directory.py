import fcntl
import os
import stat
import time

import pytest

from kvferry.errors import KVFerryError
from kvferry.store.directory import Directory
from kvferry.store.location import open_medium
from tests.forks import preloading
from tests.store.ranks import FULL_ATTENTION, objects, prompt

MIB = 1 << 20
FORKS = preloading("tests.store.ranks")


def on_disk(location):
    """Folders too, as `du` counts."""
    return sum(
        max(each.stat().st_size, 512 * each.stat().st_blocks) for each in location.rglob("*")
    )


def write_many(location, number):
    medium = Directory(location, 2 * MIB)
    for each in range(150):
        medium.write(f"{number:02}/{each}/x", 100_000, [bytes(100_000)], time.time_ns())


def write_for_ever(location, has_begun):
    def parts():
        yield bytes(1000)
        has_begun.set()
        time.sleep(60)

    Directory(location, 4 * MIB).write("00/0/x", MIB, parts(), 0)


def test_the_quota_holds_over_processes(location):
    with FORKS.Pool(3) as pool:
        pool.starmap(write_many, [(location, number) for number in range(3)])
    assert 1.5 * MIB < on_disk(location) <= 2 * MIB


def test_what_was_used_longest_ago_goes_first_and_a_prompts_end_before_its_start(rank, location):
    probe = rank(**FULL_ATTENTION)
    probe.save(prompt(768, salt="a"))
    worker = rank(**FULL_ATTENTION, size_bytes=int(on_disk(location) * 8.5 / 3))
    worker.save(prompt(768, salt="b"))
    assert worker.load(prompt(800, salt="a")) == 768
    worker.save(prompt(768, salt="c"))
    assert [worker.find(prompt(800, salt=salt)) for salt in "abc"] == [768, 512, 768]


@pytest.mark.parametrize("counter", [b"", bytes(16), b"\xff" * 16])
def test_a_damaged_counter_is_counted_again(location, counter):
    write_many(location, 0)
    next(location.rglob("usage")).write_bytes(counter)
    write_many(location, 1)
    assert 1.5 * MIB < on_disk(location) <= 2 * MIB


def test_a_writer_that_is_killed_leaves_no_object_and_its_file_is_removed(location):
    writer = FORKS.Process(target=write_for_ever, args=(location, has_begun := FORKS.Event()))
    writer.start()
    assert has_begun.wait(60)
    medium = Directory(location, 4 * MIB)
    medium.remove_abandoned()
    assert on_disk(location) > MIB, "a live writer keeps its file"
    writer.kill()
    writer.join()
    assert not medium.list(["00/0"])
    medium.remove_abandoned()
    assert not list(medium.walk())


def test_an_object_larger_than_the_store_is_refused_and_evicts_nothing(location):
    medium = Directory(location, MIB)
    medium.write("00/0/x", 1, [b"x"], 0)
    with pytest.raises(OSError, match="exceeds the store's size"):
        medium.write("00/1/x", MIB, [bytes(MIB)], 0)
    assert [each.path for each in medium.walk()] == ["00/0/x"]


def test_files_are_private_and_a_users_own_are_left_alone(rank, location):
    location.mkdir()
    (notes := location / "notes.txt").write_bytes(bytes(2 * MIB))
    before = os.umask(0)
    try:
        assert rank(**FULL_ATTENTION, size_bytes=MIB).save(prompt(300, salt="tenant"))
    finally:
        os.umask(before)
    ours = set(location.rglob("*")) - {notes}
    assert {stat.S_IMODE(each.stat().st_mode) for each in ours} == {0o600, 0o700}
    assert notes.exists()
    assert not any(b"tenant" in file.read_bytes() for file in objects(location))


@pytest.mark.parametrize(
    ("place", "words"),
    [("gs://bucket", "a directory or s3://"), ("/dev/null/store", "cannot keep a store in")],
)
def test_a_bad_location_is_refused_by_name(place, words):
    with pytest.raises(KVFerryError, match=words):
        open_medium(place, None, 1)


def test_a_child_that_inherits_the_counters_file_does_not_keep_the_store_locked(location):
    quota = Directory(str(location), MIB)._quota
    with quota.locked():
        inherited = os.dup(quota._file)  # as a fork duplicates it
        path = os.readlink(f"/proc/self/fd/{inherited}")
    with open(inherited), open(path) as other:
        fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError):
            fcntl.flock(inherited, fcntl.LOCK_EX | fcntl.LOCK_NB)
