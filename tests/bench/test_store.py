import json

from typer.testing import CliRunner

from kvferry.bench import store
from kvferry.cli import app


def test_the_command_times_loads_and_lookups_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_OBJECT_COUNTS", (110, 300))
    arguments = ["bench", "store", str(tmp_path), "--tokens=256", "--repeats=1", "--json"]
    rows = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)["rows"]
    loads = [row["case"] for row in rows if row["system"] == "kvferry"]
    assert loads == ["256 tokens, cold", "256 tokens, warm"]
    assert sum(row["case"].startswith("lookup") for row in rows) == 4
    assert not list(tmp_path.iterdir())


def test_whole_servers_are_not_timed_on_another_device_than_the_one_asked_for():
    result = CliRunner().invoke(app, ["bench", "store", "--serve", "--device=cpu"])
    assert "--serve needs a GPU" in str(result.exception)
