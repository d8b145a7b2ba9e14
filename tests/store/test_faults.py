"""A store that is damaged, slow or full costs a counted miss, and nothing else."""

import errno
import os
import shutil
import threading

import pytest

from kvferry.store import directory
from tests.remote import eventually
from tests.store.ranks import FULL_ATTENTION, objects, prompt


def flip(at):
    def damage(file, _):
        data = bytearray(file.read_bytes())
        data[at] ^= 1
        file.write_bytes(data)

    return damage


def fifo(file, _):
    file.unlink()
    os.mkfifo(file)


DAMAGES = {
    "magic": flip(0),
    "header": flip(40),
    "row": flip(-1000),
    "checksum": flip(-1),
    "truncated": lambda file, _: os.truncate(file, file.stat().st_size // 2),
    "emptied": lambda file, _: os.truncate(file, 0),
    "extended": lambda file, _: os.truncate(file, file.stat().st_size + 4),
    "another object": lambda file, other: shutil.copy(other, file),
    "a FIFO": fifo,
}


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_object_ends_the_load_before_it_and_is_replaced(rank, location, device, damage):
    worker = rank(**FULL_ATTENTION, device=device)
    worker.save(prompt(800))
    first, second, *_ = objects(location)
    DAMAGES[damage](second, first)
    assert worker.load(prompt(900)) == 256
    assert worker.misses == {"damaged": 1}
    worker.save(prompt(800))
    assert rank(**FULL_ATTENTION).load(prompt(900)) == 800


def test_one_save_replaces_every_object_of_a_prompt_that_is_damaged_throughout(rank, location):
    worker = rank(num_pages=400)
    worker.save(prompt(4000))
    for file in objects(location):
        flip(-9)(file, None)
    assert worker.load(prompt(4001)) == 0
    worker.save(prompt(4000))
    assert worker.load(prompt(4001)) == 4000


def test_damage_is_found_in_rows_and_heads_that_the_reader_does_not_want(rank, location):
    rank(**FULL_ATTENTION).save(prompt(256))
    flip(-9)(objects(location)[0], None)
    assert rank(**FULL_ATTENTION, width=2, num_ranks=2).load(prompt(256), start=32) == 32


def test_an_object_that_is_evicted_after_the_lookup_is_a_miss(rank, location):
    worker = rank(**FULL_ATTENTION)
    worker.save(prompt(800))
    hit = worker.store.find(prompt(900)).result()
    objects(location)[2].unlink()
    assert worker.load(prompt(900), hit=hit) == 512
    assert worker.misses == {"absent": 1}


@pytest.fixture
def hang(monkeypatch):
    """Make one of the directory's methods hang, as on a lost NFS server, until the event is set."""
    event = threading.Event()

    def patch(name):
        honest = getattr(directory.Directory, name)
        monkeypatch.setattr(
            directory.Directory, name, lambda *args: event.wait(60) and honest(*args)
        )
        return event

    yield patch
    event.set()


def test_a_read_that_hangs_is_given_up_and_never_touches_the_pages(rank, hang):
    worker = rank(**FULL_ATTENTION, timeout_s=0.2)
    worker.save(prompt(800))
    hit, resume = worker.store.find(prompt(900)).result(), hang("open")
    assert worker.load(prompt(900), hit=hit) == 0
    resume.set()
    worker.store._readers.shutdown()
    assert worker.is_untouched
    assert worker.misses == {"too_slow": 1}


def test_a_read_that_hangs_is_given_up_while_other_loads_make_progress(rank, hang):
    now_s = [0.0]
    worker = rank(**FULL_ATTENTION, clock=lambda: now_s[0])
    worker.save(prompt(40))
    hit, _ = worker.store.find(prompt(50)).result(), hang("open")
    job = worker.store.load(prompt(50), hit, worker.allocate(40))

    def has_ended_a_second_later():
        now_s[0] += 1
        worker.store._counters.add(read_bytes=10**9)
        return job.done()

    eventually(has_ended_a_second_later)
    assert (job.result(), worker.misses) == (0, {"too_slow": 1})


def test_after_a_lookup_has_hung_others_miss_at_once_until_the_store_has_had_a_rest(rank, hang):
    now_s = [0.0]
    worker = rank(**FULL_ATTENTION, clock=lambda: now_s[0])
    worker.save(prompt(300))
    resume, first = hang("list"), worker.store.find(prompt(400))
    now_s[0] = 2.1
    assert first.result() is None
    assert worker.store.find(prompt(400)).done()
    assert worker.misses == {"too_slow": 2}
    resume.set()
    now_s[0] = 8
    assert worker.find(prompt(400)) == 300


def test_a_cancelled_save_gives_its_pages_back_at_once_and_stores_nothing(rank, location, hang):
    worker, resume = rank(**FULL_ATTENTION), hang("write")
    job = worker.start_save(prompt(300))
    eventually(lambda: worker.store._shared.writes._writing)
    job.cancel()
    assert job.done()
    assert not job.result()
    resume.set()
    worker.store._writers.shutdown()
    assert not objects(location)
    assert worker.store.stats().cancelled_saves == 1


def test_a_full_disk_fails_the_save_alone(rank, location, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    worker = rank(**FULL_ATTENTION)
    with monkeypatch.context() as patch:
        patch.setattr(directory.os, "rename", full)
        assert not worker.save(prompt(200))
    assert "No space left" in worker.store.stats().last_error
    assert worker.store.stats().failed_saves == 1
    assert not list(location.rglob("unfinished/*"))
    assert worker.save(prompt(200))


def test_a_store_that_is_deleted_under_a_worker_fills_again(rank, location):
    worker = rank(**FULL_ATTENTION)
    worker.save(prompt(300))
    shutil.rmtree(location)
    assert worker.find(prompt(400)) == 0
    assert worker.save(prompt(300))
    assert worker.load(prompt(400)) == 300
