"""`kvferry store`, on a directory and, in `make test-s3`, on a bucket."""

import json
import os
import subprocess
import sys
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from kvferry.cli import app
from kvferry.errors import KVFerryError
from kvferry.store.format import read_exactly
from kvferry.store.location import open_medium
from kvferry.store.names import Name
from tests.store.ranks import FULL_ATTENTION, prompt

SCARY = "[red]x[/nope]\x1b[2J\x9b\n"


@pytest.fixture
def command(location):
    def run(action, *options, exit_code=0):
        arguments = ["store", action, str(location), *options]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        return json.loads(result.stdout) if "--json" in options else result.stdout

    return run


@pytest.fixture
def medium(location):
    with closing(open_medium(str(location), None, 10)) as medium:
        yield medium


@pytest.fixture
def directory(location):
    if isinstance(location, str):
        pytest.skip("only a directory has this")
    return location / "kvferry-v1"


def fill(rank, length=600, salt=None, **options):
    worker = rank(**FULL_ATTENTION, timeout_s=10, **options)
    worker.load(prompt(length + 1, salt=salt))
    assert worker.save(prompt(length, salt=salt))
    worker.store.close()


def stored(medium):
    names = filter(None, (Name.parse(entry.path) for entry in medium.walk()))
    return sorted(names, key=lambda name: name.end)


def put(medium, path, data, used_at_ns=None):
    medium.write(path, len(data), [data], used_at_ns or time.time_ns())


def get(medium, path):
    with medium.open(path) as reader:
        read_exactly(reader, memoryview(data := bytearray(reader.size_bytes)))
    return data


def test_info_counts_by_model_and_says_why_hits_are_zero(rank, command):
    fill(rank, model_id="base")
    fill(rank, 300, model_id="tuned")
    fill(rank, 200, salt="a", model_id="base")
    info = command("info", "--json")
    assert {m["model_id"]: m["objects"] for m in info["models"].values()} == {"base": 4, "tuned": 2}
    assert info["size_bytes"] == sum(each["size_bytes"] for each in info["models"].values())
    assert (info["reports"], info["hits"], info["written_objects"]) == (3, 0, 6)
    assert (info["misses"]["absent"], info["misses"]["other_weights"]) == (2, 1)
    assert time.time() - 600 < info["oldest_use_s"] <= info["newest_use_s"] <= time.time()
    assert "stored only for other weights" in command("info")
    fill(rank, model_id="base")
    assert "1, with 600 tokens" in command("info")


def test_verify_names_what_prune_then_deletes_and_both_leave_the_rest(rank, medium, command):
    fill(rank, 1100, num_pages=80)
    assert "Read 5 objects" in command("verify")
    good, *bad = (name.path for name in stored(medium)[:4])
    data = get(medium, bad[0])
    data[-100] ^= 1
    for path, contents in zip(bad, [data, b"", get(medium, good)], strict=True):
        put(medium, path, contents)
    put(medium, "ab/notes.txt", b"notes")
    before = sorted(medium.walk())
    found = command("verify", "--json", exit_code=1)
    problems = {each["path"]: each["kind"] for each in found["problems"]}
    assert problems == dict.fromkeys(bad, "damaged") | {"ab/notes.txt": "foreign"}
    assert all(path in command("verify", exit_code=1) for path in problems)
    assert command("info", "--json")["foreign_files"] == 1
    assert sorted(medium.walk()) == before, "looking is not a use"
    assert "3 damaged, 1 foreign, 0 abandoned, 0 old reports, 0 evicted" in command("prune")
    assert sorted(medium.walk()) == [each for each in before if each.path not in problems]
    assert command("verify", "--json")["problems"] == []


def test_prune_evicts_the_oldest_down_to_a_size(rank, medium, command):
    fill(rank, 512, salt="old")
    time.sleep(1.1)  # S3's times are whole seconds
    fill(rank, 512, salt="new")
    size_bytes = command("info", "--json")["size_bytes"] * 3 // 4
    assert command("prune", f"--store-size={size_bytes}", "--json")["deleted"]["evicted"] >= 2
    assert sum(entry.size_bytes for entry in medium.walk()) <= size_bytes
    reader = rank(**FULL_ATTENTION)
    assert [reader.load(prompt(600, salt=salt)) for salt in ("old", "new")] == [0, 512]


def test_an_object_that_is_evicted_during_verify_is_not_damaged(rank, medium, command, monkeypatch):
    fill(rank)
    entries = list(medium.walk())
    medium.delete(stored(medium)[0].path)
    monkeypatch.setattr(type(medium), "walk", lambda _: iter(entries))
    command("verify")


def test_a_live_write_is_left_alone_and_leftovers_are_pruned(directory, medium, command, location):
    def parts():
        yield b"a"
        (directory / "unfinished" / "left").write_bytes(b"x")
        command("verify")
        deleted = command("prune", "--store-size=0", "--json")["deleted"]
        assert (deleted["abandoned"], deleted["old_reports"], deleted["evicted"]) == (1, 1, 0)
        yield b"b"

    (notes := location / "notes.txt").write_text("not in the store's own folder")
    put(medium, "reports/" + "0" * 32, b'{"model_id": "m", "stats": {}}', used_at_ns=1)
    medium.write("ab/x", 2, parts(), 0)
    assert [entry.path for entry in medium.walk()] == ["ab/x"]
    assert notes.exists()


def test_the_quota_still_holds_after_a_foreign_file_is_pruned(directory, location, command):
    medium = open_medium(str(location), 1 << 20, 10)
    paths = [f"ab/c/{'0' * 16}-chunk-{end}-{'0' * 32}-0of1" for end in range(20)]
    report = b'{"model_id": "m", "stats": {}}'.ljust(100_000)
    for number in range(8):
        put(medium, f"reports/{number:032}", report)
    (directory / "video").write_bytes(bytes(800_000))
    command("prune")
    for path in paths:
        put(medium, path, bytes(100_000))
    assert sum(entry.size_bytes for entry in medium.walk()) <= 1 << 20


def test_text_from_files_is_printed_as_text(directory, rank, medium, command):
    fill(rank, model_id=SCARY)
    report = {"model_id": "m", "stats": {"last_error": SCARY}}
    put(medium, "reports/" + "0" * 32, json.dumps(report).encode())
    (directory / (SCARY.replace("/", "") + os.fsdecode(b"\xff"))).touch()
    for action, code in (("info", 0), ("verify", 1)):
        assert "[red]x[" in (text := command(action, exit_code=code))
        assert "nope]\\x1b[2J\\x9b\\n" in text
        assert text.replace("\n", "").isprintable()
    assert command("info", "--json")["last_error"] == SCARY
    assert command("prune", "--json")["deleted"]["foreign"] == 1


@pytest.mark.parametrize("action", ["info", "verify", "prune"])
def test_a_store_that_does_not_exist_is_not_made(location, command, action):
    with pytest.raises(KVFerryError, match="there is no store in"):
        command(action)
    assert not os.path.exists(location)


def test_the_commands_do_not_import_torch(rank, location):
    fill(rank)
    script = "import sys; sys.modules['torch'] = None; from kvferry.cli import main; main()"
    arguments = ["store", "prune", str(location), "--store-size", "1GiB"]
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
