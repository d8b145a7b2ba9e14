"""The store in S3. Most of this needs the server that `make test-s3` starts."""

import multiprocessing
import os
import socket
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest

from kvferry.errors import KVFerryError
from kvferry.store.bucket import Bucket
from kvferry.store.format import read_exactly
from kvferry.store.names import Name
from tests.serve.worker.harness import prompt_of, running, wait_until
from tests.serve.worker.test_store import ask
from tests.store.ranks import FULL_ATTENTION, StoreRank, prompt
from tests.store.s3_server import BUCKET, KEY_ID, SECRET, needs_server, use_endpoint
from tests.tiny_models import save_tiny_model

MIB = 1 << 20


@pytest.fixture
def location(s3_location):
    return s3_location


@pytest.fixture
def medium(location):
    with closing(Bucket(location, 10)) as medium:
        yield medium


@pytest.fixture
def port(monkeypatch):
    """The endpoint is this socket, which refuses connections unless a test makes it listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        use_endpoint(monkeypatch, reserved.getsockname()[1])
        yield reserved


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("model"))


def stored(medium):
    names = filter(None, (Name.parse(entry.path) for entry in medium.walk()))
    return [name.path for name in sorted(names, key=lambda name: name.end)]


def get(medium, path):
    with medium.open(path) as reader:
        read_exactly(reader, memoryview(data := bytearray(reader.size_bytes)))
    return data


def numbered(count):
    """Parts of 1 MiB in one buffer, which is overwritten as a staging buffer is."""
    buffer = bytearray(MIB)
    for number in range(count):
        buffer[:] = bytes([number % 256]) * MIB
        yield memoryview(buffer)


def test_making_a_bucket_contacts_nothing(port):
    port.listen()
    port.settimeout(0.2)
    with closing(Bucket("s3://bucket/prefix", 1)), pytest.raises(TimeoutError):
        port.accept()


@pytest.mark.parametrize(
    ("is_listening", "words"), [(False, "refused the connection"), (True, "did not answer in time")]
)
def test_an_absent_or_silent_server_costs_a_miss_and_a_failed_save(port, is_listening, words):
    if is_listening:
        port.listen()
    # Its clock stands still, so that it is the bucket's own timeouts that end the jobs.
    with closing(StoreRank("s3://bucket/prefix", timeout_s=0.1, clock=lambda: 0)) as worker:
        assert worker.find(prompt(300)) == 0
        assert not worker.save(prompt(300))
        assert worker.misses == {"unavailable": 1}
        error = worker.store.stats().last_error
        assert error == f"a write failed: s3://bucket/prefix: the server {words}"


@pytest.mark.parametrize(
    ("place", "variables", "words"),
    [
        ("s3://", {}, "s3://BUCKET/PREFIX"),
        (f"s3://{KEY_ID}:{SECRET}@bucket", {}, "with no credentials"),
        ("s3://bucket/../other", {}, "cannot use 's3://bucket/../other'"),
        ("s3://bucket", {"AWS_ENDPOINT_URL": "127.0.0.1:9"}, "AWS_ENDPOINT_URL must be like"),
        ("s3://bucket", {"AWS_ENDPOINT_URL_S3": "http://127.0.0.1:99999"}, "AWS_ENDPOINT_URL_S3"),
        ("s3://bucket", {"AWS_ACCESS_KEY_ID": KEY_ID + "\n"}, "no space or line break"),
    ],
)
def test_a_bad_setting_is_refused_by_name(port, monkeypatch, place, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(KVFerryError, match=words) as caught:
        Bucket(place, 1)
    assert KEY_ID not in str(caught.value)


def test_without_obstore_the_extra_is_named(port, monkeypatch):
    monkeypatch.setitem(sys.modules, "obstore.store", None)
    with pytest.raises(KVFerryError, match="the 's3' extra"):
        Bucket("s3://bucket", 1)


@needs_server
def test_the_endpoint_for_s3_alone_comes_first(location, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_ENDPOINT_URL", "https://127.0.0.1:9")
    assert Bucket(location, 10).list(["ab"]) == []


@needs_server
@pytest.mark.parametrize("count", [3, 300])
def test_an_object_comes_back_as_it_was_written_and_takes_bounded_memory(medium, count):
    memory, sizes = psutil.Process().memory_info, []
    parts = (sizes.append(memory().rss) or part for part in numbered(count))
    medium.write("a/b", count * MIB, parts, 0)
    assert max(sizes) - sizes[0] < 120 * MIB
    with medium.open("a/b") as reader:
        assert reader.size_bytes == count * MIB
        for part in numbered(count):
            read_exactly(reader, memoryview(data := bytearray(MIB)))
            assert data == part.obj
        assert reader.readinto(memoryview(data)) == 0
    assert medium.list(["a", "absent"]) == ["a/b"]


@needs_server
@pytest.mark.parametrize("count", [3, 60])
@pytest.mark.parametrize("error", [OSError("ours"), KeyError("ours")])
def test_an_error_from_the_parts_comes_out_as_it_is_and_stores_nothing(medium, count, error):
    def parts():
        yield from numbered(count - 1)
        raise error

    with pytest.raises(type(error)) as caught:
        medium.write("a/b", count * MIB, parts(), 0)
    assert caught.value is error
    assert not medium.touch("a/b", 0)


def write_for_ever(location, has_begun):
    def parts():
        yield from numbered(50)
        has_begun.set()
        time.sleep(60)

    Bucket(location, 10).write("a/b", 60 * MIB, parts(), 0)


@needs_server
def test_a_writer_that_is_killed_leaves_no_object(medium, location):
    spawn = multiprocessing.get_context("spawn")
    writer = spawn.Process(target=write_for_ever, args=(location, has_begun := spawn.Event()))
    writer.start()
    assert has_begun.wait(120)
    writer.kill()
    writer.join()
    assert not list(medium.walk())


@needs_server
@pytest.mark.parametrize("sign", ["list", "open", "delete", "time"])
def test_objects_are_remembered_until_one_is_seen_to_be_gone(medium, location, monkeypatch, sign):
    for path in ("a/x", "b/y"):
        medium.write(path, 1, [b"x"], 0)
        Bucket(location, 10).delete(path)
    assert medium.touch("b/y", 0), "it sends no request"
    if sign == "list":
        medium.list(["a"])
    elif sign == "open":
        with pytest.raises(FileNotFoundError):
            get(medium, "a/x")
    elif sign == "delete":
        medium.delete("a/x")
    else:
        monkeypatch.setattr(medium._seen, "_expires_at_s", time.monotonic())
    assert not medium.touch("b/y", 0)


@needs_server
@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: data[:-99] + bytes([data[-99] ^ 1]) + data[-98:],
        lambda data, _: data[: len(data) // 2],
        lambda *_: b"",
        lambda _, other: other,
    ],
    ids=["row", "truncated", "emptied", "another object"],
)
def test_a_damaged_object_is_a_miss_and_is_replaced(rank, medium, damage):
    worker = rank(**FULL_ATTENTION, timeout_s=10)
    worker.save(prompt(800))
    first, second, *_ = stored(medium)
    data = damage(get(medium, second), get(medium, first))
    medium.write(second, len(data), [data], 0)
    assert worker.load(prompt(900)) == 256
    assert worker.misses == {"damaged": 1}
    assert worker.save(prompt(800))
    assert rank(**FULL_ATTENTION, timeout_s=10).load(prompt(900)) == 800


@needs_server
def test_what_a_lifecycle_rule_deletes_is_written_again(rank, medium):
    worker = rank(**FULL_ATTENTION, timeout_s=10)
    worker.save(prompt(800))
    for path in stored(medium):
        medium.delete(path)
    assert worker.find(prompt(900)) == 0
    assert worker.save(prompt(800))
    assert worker.load(prompt(900)) == 800


@needs_server
def test_a_server_that_stops_in_a_read_gives_an_error(medium, location, s3_server):
    medium.write("a/b", 60 * MIB, numbered(60), 0)
    with Bucket(location, 1).open("a/b") as reader, s3_server.stopped():
        buffer = memoryview(bytearray(60 * MIB))
        with pytest.raises(OSError, match="did not answer in time"):
            read_exactly(reader, buffer)


@needs_server
@pytest.mark.parametrize(
    ("name", "variables", "words"),
    [
        ("missing", {}, "404 NoSuchBucket"),
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, "403 SignatureDoesNotMatch"),
        (BUCKET, {"AWS_ACCESS_KEY_ID": "wrong-key-id"}, "403 InvalidAccessKeyId"),
    ],
)
def test_a_missing_bucket_or_wrong_credentials_fail_no_request(
    model, location, monkeypatch, name, variables, words
):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with running(model, store=f"s3://{name}/prefix", store_timeout_s=10) as worker:
        ask(model, worker, prompt_of(300))
        wait_until(lambda: worker.status.store["failed_saves"])
        assert worker.status.store["misses"]["unavailable"] == 1
    command = [sys.executable, "-m", "kvferry", "store", "info", f"s3://{name}/prefix"]
    (error,) = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert words in error
    assert not any(secret in error for secret in ("-key-id", "-secret"))


@needs_server
def test_a_conversation_survives_a_restart_and_a_stopped_server(model, location, s3_server):
    with running(model, store=location, store_timeout_s=10) as worker:
        answer, _ = ask(model, worker, first := prompt_of(300))
    second = first + answer + prompt_of(20)
    with running(model, store=location, store_timeout_s=1, tokens_per_page=24) as worker:
        with s3_server.stopped():
            for seed in range(3):
                assert ask(model, worker, prompt_of(200, seed))[1] == 0
            assert worker.status.store["misses"]["too_slow"] == 3
            worker.wait_until_clean()
        time.sleep(5)  # the store is left alone for this long after a fault
        assert ask(model, worker, second)[1] == 307


@needs_server
def test_a_process_exits_while_the_server_is_stopped(model, location, s3_server):
    command = [sys.executable, "-m", "kvferry", "generate", model, "--prompt", "word " * 40]
    options = ["--max-tokens", "4", "--store", location, "--store-timeout-s", "0.5"]
    with s3_server.stopped():
        result = subprocess.run([*command, *options], capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
