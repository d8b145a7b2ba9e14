"""Whatever lies in a store, a load gives the right KV or a counted miss, and touches no more."""

import multiprocessing
import os
import signal
import struct
import time
import tracemalloc
from collections import Counter

import msgspec
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from kvferry.memory import KVMemory
from kvferry.store import Hit, KVStore, inspection
from kvferry.store.directory import Directory
from kvferry.store.names import Name
from kvferry.store.stats import Report, StoreStats
from tests.fuzz import damaged
from tests.remote import eventually
from tests.store import specification as spec
from tests.store.ranks import StoreRank, objects, prompt

START, END, PAGES = 10, 40, [[4, 1, 3]]
PLANES = [spec.plane_id(role, 0, head) for role in "kv" for head in range(2)]
HONEST = PLANES, 8, [(0, END)]


class Target:
    """A store with one object of 40 tokens, and pages that want the last 30 of them."""

    def __init__(self, store, kv, folder):
        self._store, self._kv, self.medium = store, kv, Directory(folder, 1 << 30)
        assert store.save(prompt(END), PAGES).result()
        (self.file,) = objects(folder)
        self.path = str(self.file.relative_to(folder / "kvferry-v1"))
        self._expected = torch.full_like(kv, -1)
        for index, plane in enumerate(PLANES):
            for token, row in enumerate(spec.numbered_rows(plane, range(START, END), 2), START):
                where = index // 2, PAGES[0][token // 16], index % 2, token % 16
                self._expected[where] = torch.from_numpy(row)
        self.honest = self.encode([HONEST])
        assert self.accepts(self.honest)

    def encode(self, sections):
        return spec.object_bytes(self.path, "model", sections, spec.numbered_rows)

    def accepts(self, data):
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_bytes(data)
        self._kv.fill_(-1)
        before = Counter(self._store.stats().misses)
        end = self._store.load(prompt(END), Hit(END, END), PAGES, START).result()
        misses = Counter(self._store.stats().misses) - before
        assert (self._kv[self._expected == -1] == -1).all(), "other rows were written"
        if end == END:
            assert torch.equal(self._kv, self._expected)
        else:
            assert (end, misses) == (START, {"damaged": 1}), self._store.stats().last_error
        return end == END


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder, kv = tmp_path_factory.mktemp("store"), torch.zeros(2, 6, 2, 16, 2)
    with KVStore(folder, KVMemory.from_tensors([tuple(kv)]), "model", timeout_s=60) as store:
        yield Target(store, kv.view(torch.int32), folder)


@pytest.fixture
def _little_memory(target):
    tracemalloc.start()
    yield
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 16 << 20


@pytest.mark.usefixtures("_little_memory")
def test_damaged_bytes_are_refused(target):
    for data in damaged(target.honest):
        assert target.accepts(data) == (data == target.honest)


@pytest.mark.usefixtures("_little_memory")
def test_a_damaged_header_with_a_valid_crc_is_refused(target):
    end = 20 + struct.unpack_from("<I", target.honest, 12)[0]
    header, rest = target.honest[20:end], target.honest[end:]
    path_and_id = b"\x93" + msgspec.msgpack.encode([target.path, "model"])[1:]
    headers = [*damaged(header, 100)]
    headers += [path_and_id + each for each in damaged(header.removeprefix(path_and_id), 400)]
    for each in headers:
        if target.accepts(spec.opening(each) + rest):
            assert msgspec.msgpack.decode(each) == msgspec.msgpack.decode(header)


@pytest.mark.usefixtures("_little_memory")
@pytest.mark.parametrize(
    "sections",
    [
        [],
        [(b"", 8, [(0, END)])],
        [(bytes(7), 8, [(0, END)])],
        [(bytes(32), 1 << 19, [(0, 512)])],
        [(bytes(32), 1 << 19, [(0, 1 << 29)])],
        [(bytes(32), 8, [(0, 2**64 - 1)])],
        [(bytes(32), -8, [(END, 0)])],
        [(bytes(8), 4, [(0, 1)])] * 20_000,
        [(bytes(2 << 20), 4, [(0, 1)])],
    ],
    ids=lambda _: "",
)
def test_a_header_that_promises_too_much_or_nothing_is_refused(target, sections):
    header = msgspec.msgpack.encode([target.path, "model", sections])
    assert not target.accepts(spec.opening(header) + target.honest[-8:])


_planes = st.sampled_from([*PLANES, 2, -1, -(2**63), 2**63 - 1, 2**32 << 30])
_ranges = st.lists(
    st.tuples(*[st.sampled_from([0, 5, START, 11, 16, 39, END, 64])] * 2), max_size=3
)
_sections = st.tuples(
    st.permutations(PLANES) | st.lists(_planes, max_size=8),
    st.sampled_from([8, 8, 8, 4, 16, 0]),
    st.sampled_from([[(0, END)], [(5, 64)], [(0, 5), (START, END)]]) | _ranges,
)


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.lists(_sections, max_size=3))
@example([(PLANES[:1] * 4, 8, [(0, END)])])
@example([(PLANES, 8, [(0, 30), (20, END)])])
@example([(PLANES * 2, 8, [(START, END)]), HONEST])
def test_a_well_sealed_object_with_odd_planes_and_ranges_gives_right_kv_or_none(target, sections):
    data = target.encode(sections)
    if target.accepts(data):
        assert not target.accepts(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])


def test_damaged_names_are_foreign_or_mean_what_they_say(target):
    for data in damaged(target.path.encode(), 3000):
        path = data.decode(errors="surrogateescape")
        if name := Name.parse(path):
            assert name.path == path
            assert 0 <= name.rank < name.num_ranks


def test_damaged_reports_and_objects_stop_no_command(target, tmp_path):
    stats = StoreStats(hits=1, misses={"absent": 2}, last_error="an error")
    reports = [*damaged(msgspec.json.encode(Report("model", stats)), 200)]
    for odd in (b"-1", b"1e400", b"9" * 4000, b"[" * 100_000, b" " * (2 << 20) + b"1"):
        reports.append(b'{"model_id": "m", "stats": {"hits": %s, "x": %s}}' % (odd, odd))
    medium = Directory(tmp_path, 1 << 30)
    for number, data in enumerate(reports):
        medium.write(f"reports/{number:032}", len(data), [data], 0)
    info = inspection.read_info(medium)
    assert 0 <= info.hits < 10 * info.reports
    assert inspection.prune(medium, None)["damaged"] == len(reports) - info.reports
    for data in damaged(target.honest, 50, seed=1):
        medium.write(target.path, len(data), [data], 0)
        assert inspection.read_info(medium).objects == 1
        assert inspection.prune(medium, None)["damaged"] == (data != target.honest)


def save_for_ever(location):
    worker = StoreRank(location, size_bytes=1 << 30)
    for turn in range(100_000):
        worker.save(prompt(1000, salt=str(turn)))


def test_a_process_that_is_killed_while_it_saves_leaves_only_whole_objects(rank, location):
    def is_stopped_in_a_write():
        os.kill(writer.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, writer.pid, os.WSTOPPED)
        if len(objects(location)) > 10 and any(location.glob("*/unfinished/*")):
            return True
        os.kill(writer.pid, signal.SIGCONT)
        return False

    writer = multiprocessing.get_context("spawn").Process(target=save_for_ever, args=[location])
    writer.start()
    try:
        deadline_s = time.monotonic() + 200
        while not is_stopped_in_a_write():
            assert time.monotonic() < deadline_s
            time.sleep(0.02)
    finally:
        writer.kill()
        writer.join()
    assert not list(inspection.find_problems(Directory(location, 1 << 30), Counter()))
    worker = rank(timeout_s=60)
    eventually(lambda: not any(location.glob("*/unfinished/*")))
    assert worker.load(prompt(1001, salt="0")) == 1000
    for turn in range(len(objects(location)) // 5 + 1):
        assert worker.save(prompt(1000, salt=str(turn)))
    assert worker.load(prompt(1001, salt=str(turn))) == 1000
