"""Key files of every kind, and keys that a program passes itself."""

import array
import os
import threading
import time
import warnings
from pathlib import Path

import pytest

from kvferry.errors import KVFerryError
from kvferry.transport import key as key_module
from kvferry.transport.key import MIN_KEY_BYTES, load_key, use_key

KEY = b"k" * MIN_KEY_BYTES


@pytest.mark.parametrize(("mode", "num_warnings"), [(0o600, 0), (0o400, 0), (0o640, 1), (0o604, 1)])
def test_a_key_file_that_others_can_read_works_with_a_warning(tmp_path, caplog, mode, num_warnings):
    (file := tmp_path / "key").write_bytes(KEY)
    file.chmod(mode)
    assert load_key(file) == KEY
    assert caplog.text.count(f"chmod 600 {file}") == num_warnings
    assert KEY.decode() not in caplog.text


def test_a_folder_is_refused_by_name(tmp_path):
    with pytest.raises(KVFerryError, match="Is a directory"):
        load_key(tmp_path)


def test_a_pipe_with_no_writer_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(key_module, "_WRITER_WAIT_S", 0.01)
    os.mkfifo(pipe := tmp_path / "key", 0o600)
    with pytest.raises(KVFerryError, match="nothing wrote a key"):
        load_key(pipe)


def test_a_pipes_writer_may_start_after_its_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(key_module, "_WRITER_WAIT_S", 60)
    os.mkfifo(pipe := tmp_path / "key", 0o600)
    writer = threading.Timer(0.2, pipe.write_bytes, [KEY])
    writer.daemon = True
    writer.start()
    assert load_key(pipe) == KEY


def test_process_substitution_may_be_as_slow_as_it_likes(monkeypatch, caplog):
    monkeypatch.setattr(key_module, "_WRITER_WAIT_S", 0.01)
    read_end, write_end = os.pipe()

    def write():
        with open(write_end, "wb", buffering=0) as stream:
            for part in (KEY[:4], KEY[4:]):
                time.sleep(0.1)
                stream.write(part)

    threading.Thread(target=write).start()
    with open(read_end, "rb"):
        assert load_key(f"/dev/fd/{read_end}") == KEY
    assert not caplog.text


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, lambda key: array.array("I", key)])
def test_a_key_may_be_anything_like_bytes(kind):
    with warnings.catch_warnings(action="error"):
        key = use_key(kind(KEY))
    assert (type(key), key) == (bytes, KEY)


def test_no_key_means_the_users_own():
    with warnings.catch_warnings(action="error"):
        assert use_key(None) == load_key()


@pytest.mark.parametrize("empty", [b"", bytearray(), ""])
def test_an_empty_key_means_the_users_own_with_a_warning(empty):
    with pytest.warns(UserWarning, match="empty"):
        assert use_key(empty) == load_key()


def test_a_short_key_works_with_a_warning():
    with pytest.warns(UserWarning, match=f"15 bytes .* at least {MIN_KEY_BYTES}"):
        assert use_key(KEY[1:]) == KEY[1:]


@pytest.mark.parametrize("key", [KEY.decode(), Path("key"), 32, list(KEY)])
def test_a_key_of_another_type_is_refused_without_being_shown(key):
    with pytest.raises(TypeError, match=f"must be bytes, not {type(key).__name__}") as refusal:
        use_key(key)
    assert KEY.decode() not in str(refusal.value)
