from types import SimpleNamespace

import msgspec
import pytest
import typer
from typer.testing import CliRunner

from kvferry.cli import serve
from kvferry.cli.flags import HELP
from kvferry.cli.serve import Address, Members
from kvferry.cli.settings import with_settings
from kvferry.errors import KVFerryError
from kvferry.serve.config import WorkerConfig
from kvferry.serve.router.config import RouterConfig

FILE = """\
# One of each kind of value
model: org/café
port: 8123
decode: [http://a, http://b]
cache-size: 1.5 GiB
lease_s: 12.5
checksum: no
reuse: off
api-key: 0123
max-model-len:
"""
EXPECTED = (
    Address(port=8123),
    Members(decode=["http://a", "http://b"]),
    WorkerConfig(
        model="org/café",
        cache_size=3 * 2**29,
        lease_s=12.5,
        checksum=False,
        reuse="off",
        api_key="0123",
    ),
    RouterConfig(api_key="0123"),
)


@pytest.fixture
def read(tmp_path):
    def read(content, *flags, env=None):
        seen, app = [], typer.Typer()

        @app.command()
        @with_settings()
        def command(a: Address, b: Members, c: WorkerConfig, d: RouterConfig) -> None:
            seen.extend((a, b, c, d))

        path = tmp_path / "settings.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        CliRunner().invoke(app, ["--config", str(path), *flags], env=env, catch_exceptions=False)
        return tuple(seen)

    return read


@pytest.mark.parametrize(
    "content",
    [FILE, FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.encode("utf-16"), "---\n" + FILE],
    ids=["plain", "windows", "utf-16", "document-marker"],
)
def test_a_file_means_what_was_typed(read, content):
    assert read(content) == EXPECTED


def test_flags_and_the_environment_win_over_the_file(read):
    flags = ("other", "--port=1", "--checksum", "--decode=http://c")
    address, members, worker, _ = read(FILE, *flags, env={"KVFERRY_API_KEY": "secret"})
    assert (address.port, members.decode) == (1, ["http://c"])
    assert (worker.model, worker.checksum, worker.api_key) == ("other", True, "secret")
    assert worker.lease_s == 12.5


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max-bach-size: 4", "line 11: 'max-bach-size' is not a setting.*mean max-batch-size"),
        ("cache_size: 1GiB", "line 11: 'cache_size' is set twice"),
        ("threads: 1,024", "line 11: 'threads' cannot be '1,024': write a whole number"),
        ("handoff-timeout-s: nan", "cannot be 'nan': write a number, above 0"),
        ("transport: rdma", "choose from auto, local, nixl, tcp"),
        ("host-cache-size: 1,5 GB", "line 11: 'host-cache-size': '1,5 GB' is not a size"),
        ("cache: {size: 1}", "settings are not nested"),
        ("host: [a, b]", "'host' cannot be"),
        ("\tthreads: 1", "line 11: not valid YAML"),
        ("threads:\N{NO-BREAK SPACE}1\nhost: a", "no-break spaces"),
        ("cache-tokens: 64", "not both"),
        ("host: " + "[" * 5000, "nested too deeply"),
        ("#" * 2**20, "larger than 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(read, line, message):
    with pytest.raises(KVFerryError, match=message):
        read(FILE + line)


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "--decode is missing"), ("- a", "must hold lines like"), (b"model: caf\xe9\n", "UTF-8")],
)
def test_a_file_of_another_kind_is_refused(read, content, message):
    with pytest.raises(KVFerryError, match=message):
        read(content)


def test_a_bad_flag_is_named(read):
    with pytest.raises(KVFerryError, match=r"--port cannot be '70000'.* at most 65535"):
        read(FILE, "--port=70000")


@pytest.mark.parametrize("flag", ["--api-key", "--host", "--key-file"])
def test_an_unset_shell_variable_is_not_taken_for_a_value(read, flag):
    with pytest.raises(KVFerryError, match=f"{flag} is empty"):
        read(FILE, flag, "")


def test_an_empty_key_in_the_environment_is_refused_unless_another_is_given(read):
    env = {"KVFERRY_API_KEY": ""}
    assert read(FILE, env=env) == EXPECTED
    with pytest.raises(KVFerryError, match="KVFERRY_API_KEY is empty"):
        read(FILE.replace("api-key: 0123", ""), env=env)


@pytest.mark.parametrize(
    ("host", "key", "is_open"), [("::1", None, False), ("0.0.0.0", "k", False), ("::", None, True)]
)
def test_an_open_server_warns_unless_it_is_on_loopback(host, key, is_open, monkeypatch, caplog):
    bound = SimpleNamespace(getsockname=lambda: (host, 8000))
    monkeypatch.setattr("kvferry.serve.api.listen", lambda *_: bound)
    serve._listen(Address(host), key)
    assert ("no --api-key" in caplog.text) == is_open


@pytest.mark.parametrize("struct", [WorkerConfig, RouterConfig])
def test_every_setting_has_help(struct):
    assert {field.name for field in msgspec.structs.fields(struct)} <= HELP.keys()
