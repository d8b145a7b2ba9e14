"""A real S3 server, SeaweedFS, for `make test-s3`."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time

import pytest

from kvferry.store.bucket import Bucket

BUCKET, KEY_ID, SECRET = "kvferry", "test-key-id", "test-secret"
WEED = os.environ.get("KVFERRY_TEST_WEED")
"""The path of SeaweedFS's program."""
needs_server = pytest.mark.skipif(not WEED, reason="needs an S3 server: run `make test-s3`")

_PORT = 8333


def use_endpoint(patch, port=_PORT):
    """Replace the user's own AWS settings, so that no test can reach a real account."""
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        patch.delenv(name)
    patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    patch.setenv("AWS_ACCESS_KEY_ID", KEY_ID)
    patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    patch.setenv("NO_PROXY", "127.0.0.1")


class S3Server:
    def __init__(self, folder):
        assert [name for _, name in socket.if_nameindex()] == ["lo"], (
            "SeaweedFS takes fixed ports, so it needs a network of its own: run `make test-s3`"
        )
        # With no "Admin", a write to a missing bucket fails, as on AWS, and does not make one.
        identity = {
            "name": "test",
            "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}],
            "actions": ["Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        options = {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 512,
            "volume.max": 32,
            "filer.localSocket": folder / "filer.sock",
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.localSocket": folder / "s3.sock",
            "s3.port": _PORT,
        }
        self._log = folder / "log"
        with self._log.open("wb") as log:
            command = [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]
            self._process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def make_bucket(self):
        deadline_s = time.monotonic() + 90
        while not _is_listening(_PORT):
            assert self._process.poll() is None, self._log.read_text()
            assert time.monotonic() < deadline_s, self._log.read_text()
            time.sleep(0.1)
        command = [WEED, "shell", "-master=127.0.0.1:9333"]
        run = {"capture_output": True, "text": True, "timeout": 60, "check": True}
        subprocess.run(command, input=f"s3.bucket.create -name {BUCKET}", **run)
        # For its first 15 s it takes one write, and holds up or fails the next.
        with pytest.MonkeyPatch.context() as patch:
            use_endpoint(patch)
            with contextlib.closing(Bucket(f"s3://{BUCKET}/first", 10)) as bucket:
                for _ in range(3):
                    bucket.write("x", 1, [b"x"], 0)

    @contextlib.contextmanager
    def stopped(self):
        """Its kernel still accepts connections, and nothing answers on them."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def close(self):
        self._process.kill()
        self._process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
