"""Unusual layouts, unusual neighbours in a folder, and jobs that cross each other."""

import errno
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvferry.errors import KVFerryError
from kvferry.handoff import Prompt
from kvferry.memory import KVMemory, LayerGroup, make_pool
from kvferry.store import Hit, KVStore, directory, stats
from tests.remote import eventually
from tests.store.ranks import FULL_ATTENTION, objects, prompt


@pytest.fixture
def engine(location):
    """A store for one layer of random K and V, and those two as `[2, page, head, token, dim]`."""
    with ExitStack() as stack:

        def make(heads=range(4), tokens_per_page=16, rank=0, num_ranks=1, **options):
            kv = torch.rand(2, 40, len(heads), tokens_per_page, 8)
            memory = KVMemory.from_tensors([tuple(kv)], first_head=heads[0], **options)
            store = KVStore(location, memory, "model", rank=rank, num_ranks=num_ranks)
            return stack.enter_context(store), kv

        yield make


PAGES = [list(range(40))]


def by_token(kv):
    return kv.transpose(2, 3).flatten(1, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [("size_bytes", -1), ("timeout_s", None), ("timeout_s", 0)],
)
def test_an_impossible_setting_is_refused_by_name(tmp_path, name, value):
    memory = KVMemory.from_tensors([torch.zeros(2, 4, 1, 16, 8)])
    with pytest.raises(ValueError, match=f"{name} must be"):
        KVStore(tmp_path, memory, "model", **{name: value})


def test_a_timeout_may_be_a_numpy_number(location):
    memory = KVMemory.from_tensors([torch.zeros(2, 4, 1, 16, 8)])
    with KVStore(location, memory, "model", timeout_s=np.float32(10)) as store:
        assert store.save(prompt(32), [[2, 3]]).result()
        assert store.find(prompt(40)).result().num_tokens == 32


@pytest.mark.parametrize("num_chunks", [6, 7], ids=["none of the page", "two thirds of it"])
def test_pages_that_a_pool_does_not_have_yet_are_refused(location, num_chunks):
    group = LayerGroup(layers=(0,), num_heads=1, head_dim=48, dtype="float32")
    with make_pool("cpu", 1 << 20, 4096) as pool:
        pool.resize(num_chunks)  # a page is one and a half chunks
        with KVStore(location, KVMemory.from_pools([group], [pool], 16), "model") as store:
            assert store.save(prompt(32), [[2, 3]]).result()
            hit = store.find(prompt(40)).result()
            with pytest.raises(KVFerryError, match="page 4 is past the end"):
                store.load(prompt(40), hit, [[3, 4]])
            with pytest.raises(KVFerryError, match="page 4 is past the end"):
                store.save(prompt(32), [[4, 3]])


def test_opaque_pages_come_back_whole_also_the_last(engine):
    (writer, theirs), (reader, ours) = (engine(tokens_per_page=24, opaque="packed") for _ in "ab")
    assert writer.save(prompt(300), PAGES).result()
    hit = reader.find(prompt(300), start=24).result()
    assert reader.load(prompt(300), hit, PAGES, start=24).result() == 299
    assert (ours == theirs).flatten(2).all(2).all(0).tolist() == [0 < n < 13 for n in range(40)]


@pytest.mark.parametrize("other", [{"heads": range(2), "num_ranks": 2}, {"tokens_per_page": 32}])
def test_opaque_pages_are_not_cut_up_for_another_layout(engine, other):
    assert engine(opaque="packed")[0].save(prompt(300), PAGES).result()
    assert engine(opaque="packed", **other)[0].find(prompt(400)).result() is None


@pytest.mark.parametrize(("length", "start"), [(40, 0), (42, 0), (300, 0), (300, 2), (300, 280)])
def test_sink_tokens_come_back_with_their_window(engine, length, start):
    writer, theirs = engine(windows=[37], sink_tokens=4)
    reader, ours = engine(windows=[37], sink_tokens=4, tokens_per_page=24)
    assert writer.save(prompt(length), PAGES).result()
    hit = reader.find(prompt(400), start).result()
    assert reader.load(prompt(400), hit, PAGES, start).result() == length
    is_equal = (by_token(ours)[:, :400] == by_token(theirs)[:, :400]).flatten(2).all(2).all(0)
    expected = [t for t in range(start, length) if t < 4 or t > length - 37]
    assert is_equal.nonzero().flatten().tolist() == expected
    assert engine(windows=[37])[0].find(prompt(400)).result() is None


def test_state_is_never_loaded_for_another_position_than_its_own(rank):
    worker = rank()
    worker.save(prompt(300))
    with pytest.raises(ValueError, match="where they were saved"):
        worker.store.load(prompt(300), Hit(290, 300), worker.allocate(290))


def test_a_conversation_that_branches_resumes_from_the_turn_before(rank):
    worker = rank(num_pages=400)
    for length in (600, 2100):
        worker.save(prompt(length))
    assert worker.load(Prompt([*prompt(2090).tokens, *[1001] * 50])) == 600


def test_many_prompts_that_end_just_after_a_chunk_do_not_hide_it(rank, monkeypatch):
    monkeypatch.setattr(directory, "MAX_LISTED", 2)
    worker = rank(**FULL_ATTENTION)
    for salt in "abcd":
        worker.save(prompt(600, salt=salt))
        for last in range(12):
            worker.save(Prompt([*prompt(260).tokens, last], salt))
    assert [worker.find(prompt(700, salt=salt)) for salt in "abcd"] == [600] * 4


def test_an_object_that_was_repaired_and_then_evicted_is_written_again(rank, location):
    worker = rank(**FULL_ATTENTION)
    worker.save(prompt(600))
    os.truncate(objects(location)[0], 10)
    assert worker.load(prompt(700)) == 0
    worker.save(prompt(600))
    objects(location)[1].unlink()
    assert worker.save(prompt(600))
    assert worker.load(prompt(700)) == 600


def put_folder_for_object(file):
    file.unlink()
    (file / "inside").mkdir(parents=True)


def put_file_for_folder(file):
    file.unlink()
    file.parent.rmdir()
    file.parent.write_text("notes")


def put_loop_for_object(file):
    file.unlink()
    file.symlink_to(file.name)


@pytest.mark.parametrize("put", [put_folder_for_object, put_file_for_folder, put_loop_for_object])
def test_what_stands_in_an_objects_way_is_replaced_and_stops_no_other_lookup(rank, location, put):
    worker = rank(**FULL_ATTENTION)
    worker.save(prompt(512))
    put(objects(location)[1])
    assert worker.load(prompt(600)) == 256
    assert worker.save(prompt(512))
    assert worker.load(prompt(600)) == 512


def test_an_object_on_a_bad_sector_is_replaced(rank, monkeypatch):
    def fail(*_):
        raise OSError(errno.EIO, "Input/output error")

    worker = rank(**FULL_ATTENTION)
    worker.save(prompt(200))
    with monkeypatch.context() as patch:
        patch.setattr(directory._File, "readinto", fail)
        assert worker.load(prompt(300)) == 0
    assert worker.misses == {"damaged": 1}
    worker.save(prompt(200))
    assert worker.store.stats().written_objects == 2


def test_another_prompts_rows_under_an_objects_header_are_refused(engine, location):
    store, kv = engine()
    store.save(prompt(100, salt="a"), PAGES).result()
    (first,) = objects(location)
    kv[:, :, 2:] += 1
    store.save(prompt(100, salt="b"), PAGES).result()
    (second,) = set(objects(location)) - {first}
    first.write_bytes(first.read_bytes()[:4096] + second.read_bytes()[4096:])
    assert store.load(prompt(100, salt="a"), Hit(100, 100), PAGES).result() == 0


def test_a_link_that_another_user_made_is_not_taken_for_the_store(location, tmp_path):
    location.mkdir()
    (link := location / "kvferry-v1").symlink_to(tmp_path)
    try:
        os.lchown(link, 1, 1)
    except OSError:
        pytest.skip("needs root")
    with pytest.raises(KVFerryError, match="belongs to the user with id 1"):
        directory.Directory(location, 1 << 20)


def test_a_read_only_store_is_read_and_only_its_saves_fail(rank, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_to_read(path, flags, *mode, honest=os.open):
        return refuse() if flags & (os.O_WRONLY | os.O_RDWR) else honest(path, flags, *mode)

    writer = rank(**FULL_ATTENTION)
    writer.save(prompt(300))
    writer.store.close()
    with monkeypatch.context() as patch:
        for name in ("mkdir", "utime", "unlink", "rename"):
            patch.setattr(os, name, refuse)
        patch.setattr(os, "open", open_to_read)
        reader = rank(**FULL_ATTENTION)
        assert [reader.save(prompt(length)) for length in (300, 400)] == [True, False]
        assert reader.load(prompt(500)) == 300


def test_jobs_that_cross_evictions_and_cancels_give_right_kv_or_none(rank):
    """`load` checks every byte that it is told was loaded."""
    workers = [rank(**FULL_ATTENTION, size_bytes=1 << 20, timeout_s=60) for _ in range(3)]

    def work(number):
        worker, rng = workers[number], random.Random(number)
        for _ in range(30):
            asked = prompt(rng.choice([300, 600, 800]), salt=rng.choice("ab"))
            job = worker.start_save(asked)
            threading.Event().wait(rng.choice([0, 0.001, 0.01]))
            job.cancel()
            worker.reset()  # a save that still read its pages would store these bytes
            worker.load(asked)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(work, range(3)))
    assert sum(each.store.stats().hits for each in workers)
    assert all(set(each.misses) <= {"absent"} for each in workers)


@pytest.mark.parametrize("ending", ["cancel", "close"])
def test_a_load_that_has_ended_writes_nothing_more(rank, monkeypatch, ending):
    worker = rank(**FULL_ATTENTION)
    worker.save(prompt(800))
    honest, has_begun, resume = directory._File.readinto, threading.Event(), threading.Event()

    def read_slowly(file, buffer):
        if len(buffer) > 4096:
            has_begun.set()
            resume.wait(60)
        return honest(file, buffer)

    monkeypatch.setattr(directory._File, "readinto", read_slowly)
    worker.reset()
    job = worker.store.load(prompt(800), Hit(800, 800), worker.allocate(800))
    assert has_begun.wait(60)
    job.cancel() if ending == "cancel" else worker.store.close()
    assert job.done()
    resume.set()
    worker.store._readers.shutdown()
    assert (job.result(), worker.is_untouched) == (0, True)


def test_reports_do_not_pile_up_threads_while_the_medium_hangs(monkeypatch):
    calls, resume = [], threading.Event()
    monkeypatch.setattr(stats, "_REPORT_DELAY_S", 0.001)
    medium = SimpleNamespace(write=lambda *args: calls.append(args) or resume.wait(60))
    counters = stats.Counters(medium, "model")
    for _ in range(20):
        counters.add(hits=1)
        resume.wait(0.01)
    num_waiting = len(calls)
    resume.set()
    counters.close(60)
    assert num_waiting <= 1
    eventually(lambda: calls and b'"hits":20' in calls[-1][2][0])


def test_a_disk_that_is_smaller_than_the_quota_keeps_the_newest_objects(location, monkeypatch):
    def statvfs(_):
        used_bytes = sum(entry.size_bytes for entry in medium.walk())
        return SimpleNamespace(f_frsize=1, f_blocks=800_000, f_bavail=800_000 - used_bytes)

    medium = directory.Directory(location, 1 << 30)
    monkeypatch.setattr(os, "statvfs", statvfs)
    for number in range(20):
        medium.write(f"ab/{number}", 100_000, [bytes(100_000)], number)
    assert sorted(entry.used_at_ns for entry in medium.walk()) == list(range(14, 20))
