import pytest

from kvferry.bench.plot import draw_groups, new_figure
from kvferry.bench.report import Report, Row
from kvferry.bench.turns import take_turns


def test_a_report_shows_names_as_they_are(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    name, plot = r"[/bold] $\x$", tmp_path / "times.svg"
    rows = [Row(name, "ours", 0.002, {"size_bytes": 4096})]
    Report("Times", "The method.", rows, gpu="Some GPU").show(plot=plot)
    output = capsys.readouterr().out
    assert "4,096" in output
    for text in (name, "time, ms", "The method.", "gpu: Some GPU"):
        assert text in output
        assert text in plot.read_text()


def test_a_table_has_one_unit_a_column_and_is_never_cut(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    rows = [Row("case", "x" * 300, 0.0005, {"gb_per_s": 2}), Row("case", "slow", 12)]
    Report("Times", "The method.", rows).show()
    assert [line.split() for line in capsys.readouterr().out.splitlines()[3:6]] == [
        ["case", "time,", "ms", "GB/s"],
        ["x" * 300, "0.5", "2"],
        ["slow", "12,000", "-"],
    ]


@pytest.mark.parametrize("largest", [1.1, 1000])
def test_an_axis_starts_at_zero_or_is_marked_as_logarithmic(tmp_path, largest):
    pytest.importorskip("matplotlib")
    with new_figure(tmp_path / "plot.png") as figure:
        draw_groups(axes := figure.add_subplot(), {"case": [("a", 1, ""), ("b", largest, "")]})
    assert (axes.get_xlim()[0] == 0) != ("log scale" in axes.get_xlabel())


def test_the_warm_up_does_not_count_and_a_slow_system_stops_at_its_budget():
    fast, slow = iter([99, 1, 3, 2]), iter([99, 10])
    systems = {"fast": fast.__next__, "slow": slow.__next__}
    rows = take_turns("case", systems, 3, warm_up=True, budget_s=10)
    assert [row.seconds for row in rows] == [2, 10]
